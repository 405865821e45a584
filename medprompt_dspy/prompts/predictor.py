"""Predictors whose demos are chosen for each call, and how they present a question to any adapter."""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import dspy

from medprompt_dspy.answers.identity import stem_key
from medprompt_dspy.answers.kinds import kind_for
from medprompt_dspy.answers.options import LETTERS, Lettered, options_in, without_labels
from medprompt_dspy.answers.signature import answer_fields, is_multiple_choice, selects_all
from medprompt_dspy.calls.context import ALLOWANCE, DEMOS, Transcript, note
from medprompt_dspy.calls.gateway import through_gateway
from medprompt_dspy.calls.models import is_local, naming_the_extra
from medprompt_dspy.calls.replies import Reply, last_answer
from medprompt_dspy.concurrency import ASYNC, SYNC, Mode, finish
from medprompt_dspy.dspy_compat import traced
from medprompt_dspy.errors import SavedProgramError
from medprompt_dspy.prompts.follow_up import from_prose, local_hints, made_clear, without_second_call
from medprompt_dspy.prompts.forms import form_for
from medprompt_dspy.prompts.plain import PlainAdapter, fits_plain_prompt
from medprompt_dspy.support.limits import require_one_of
from medprompt_dspy.support.pictures import as_images, is_picture_field
from medprompt_dspy.support.programs import copy_of, find
from medprompt_dspy.support.state import reading_saved_program
from medprompt_dspy.support.text import well_formed

_PLAIN = PlainAdapter()
# DSPy's default, less its second call in JSON: our reader takes an answer in any format.
_XML_ONLY = dspy.XMLAdapter(use_native_function_calling=True, use_json_adapter_fallback=False)

_LONGEST_THINKING = 2_000  # Characters.


class PredictorCall(NamedTuple):
    """What one predictor was asked and what it answered, as a transcript holds it."""

    signature: Any
    inputs: dict[str, Any]
    outputs: dspy.Prediction
    replies: list[Reply]


class ScopedPredict(dspy.Predict):
    """A `dspy.Predict` whose demos are chosen per call, and whose saved state holds no model."""

    slot = ""  # Its name inside the KNNDemos that supplies it.
    lm: Any
    signature: Any

    def forward(self, **kwargs: Any) -> dspy.Prediction:
        return finish(self._predict(kwargs, SYNC))

    async def aforward(self, **kwargs: Any) -> dspy.Prediction:
        return await self._predict(kwargs, ASYNC)

    def choice_adapter(self) -> dspy.Adapter:
        """The adapter for multiple choice, when the user has configured none."""
        return _XML_ONLY

    async def _predict(self, inputs: dict[str, Any], mode: Mode) -> dspy.Prediction:
        """Prompt with the nearest demos, dropping the farthest until the prompt fits."""
        signature = dspy.ensure_signature(inputs.pop("signature", self.signature))
        if isinstance(self, Reasoner) and not ALLOWANCE.get().may_reason:
            signature = _without_reasoning(signature)
        lm, config = inputs.pop("lm", self.lm) or dspy.settings.lm, inputs.pop("config", {})
        learned = _other_than(inputs, inputs.pop("demos", self.demos))
        supply, nearest = DEMOS.get(), list[dict[str, Any]]()
        try:
            while True:
                nearest = supply.demos_for(self.slot) if supply else []
                try:
                    return await self._prompt(signature, learned + nearest, inputs, lm, config, mode)
                except dspy.ContextWindowExceededError as error:
                    if supply and supply.drop_farthest(self.slot, len(nearest)):
                        continue
                    if nearest:
                        error.add_note("Not even one demo fits: use a model with a longer context, or pass k=0.")
                    raise
        finally:
            if supply:
                supply.note_sent(self.slot, len(nearest))

    async def _prompt(
        self, signature: Any, demos: list[Any], inputs: dict[str, Any], lm: Any, config: dict[str, Any], mode: Mode
    ) -> dspy.Prediction:
        signature = _with_pictures(signature, [inputs, *demos])
        lettered = is_multiple_choice(signature) and options_in(inputs) is not None
        prose_will_do = lettered and answer_fields(signature) == ["answer"]
        adapter = dspy.settings.adapter
        if prose_will_do:
            adapter = without_second_call(adapter) if adapter else self.choice_adapter()
        if lettered and is_local(lm):
            config = config | local_hints(lm, adapter, signature, inputs)
        elif is_local(lm) and (form := form_for(adapter or _XML_ONLY, signature)):
            config = config | {"form": form}
        shown, transcript = _presented(signature, inputs), Transcript()
        call = dict(shown, signature=signature, lm=lm, config=config)
        call["demos"] = [_presented(signature, demo) for demo in demos]
        with naming_the_extra(lm), dspy.context(adapter=adapter, **through_gateway(), **transcript.listening()):
            try:
                prediction = super().forward(**call) if mode is SYNC else await super().aforward(**call)
            except dspy.AdapterParseError:
                reply = last_answer(transcript.replies)
                outputs = await from_prose(signature, inputs, reply, mode) if prose_will_do else {}
                if not outputs:
                    raise
                prediction = traced(self, outputs, signature, shown)
            reply = last_answer(transcript.replies)
            if lettered and reply:
                prediction.answer = await made_clear(prediction.answer, signature, inputs, reply, mode)
        if reply and "reasoning" in signature.output_fields:
            # On a reasoning model, DSPy itself fills the field with all of the thinking, or leaves it out.
            written = prediction.get("reasoning")
            if written is None or str(written).strip() in ("", reply.thinking):
                prediction.reasoning = typed_like(written, _as_rationale(reply.thinking))
        for name, value in prediction.items():
            # An adapter can decode an escape into half an emoji.
            prediction[name] = well_formed(value)
        note(PredictorCall(signature, inputs, prediction, transcript.replies))
        return prediction

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        without_model = copy.copy(self)
        without_model.lm = None
        state = super(ScopedPredict, without_model).dump_state(json_mode)
        return {**state, "field_names": list(self.signature.fields)}

    def load_state(self, state: dict[str, Any], *, allow_unsafe_lm_state: bool = False) -> ScopedPredict:
        lm, names = self.lm, list(self.signature.fields)
        with reading_saved_program():
            if state["field_names"] != names:
                raise SavedProgramError(f"The saved predictor has the fields {state['field_names']}, not {names}.")
            known = ("demos", "traces", "train", "signature", "fields")
            super().load_state({**{name: state[name] for name in known if name in state}, "lm": None})
        self.lm = lm
        return self


class Reasoner(ScopedPredict):
    """Medprompt's own predictor: it reasons first, and puts multiple choice in the plain prompt.

    `dspy.ChainOfThought` would drop the demos' rationales on reasoning models.
    """

    def __init__(self, signature: str | type[dspy.Signature], *, reasoning: bool = True) -> None:
        super().__init__(signature)
        self.reasoning = reasoning

    @property
    def reasoning(self) -> bool:
        return "reasoning" in self.signature.output_fields

    @reasoning.setter
    def reasoning(self, wanted: bool) -> None:
        require_one_of("reasoning", wanted, (True, False))
        if wanted and not self.reasoning:
            self.signature = self.signature.prepend("reasoning", dspy.OutputField(desc="step by step"), type_=str)
        elif self.reasoning and not wanted:
            self.signature = self.signature.delete("reasoning")

    def choice_adapter(self) -> dspy.Adapter:
        return _PLAIN if fits_plain_prompt(self.signature) else _XML_ONLY

    def load_state(self, state: dict[str, Any], *, allow_unsafe_lm_state: bool = False) -> ScopedPredict:
        with reading_saved_program():
            self.reasoning = "reasoning" in state["field_names"]
        return super().load_state(state)


def adopt[M: dspy.Module](module: M) -> M:
    """A copy of `module` whose predictors take their demos from an enclosing `KNNDemos`."""
    adopted = copy_of(module)
    for predictor in find(adopted, dspy.Predict).values():
        predictor.__class__ = _scoped(predictor.__class__)
    return adopted


def shows_options(inputs: Mapping[str, Any], options: list[str]) -> bool:
    """Whether a predictor's inputs hold just these options in this order, so that its letters are theirs."""
    if any(isinstance(value, list | tuple) and list(value) == options for value in inputs.values()):
        return True
    lines = str(Lettered(options))
    return any(isinstance(value, str) and lines in value for value in inputs.values())


def typed_like(reasoning: Any, text: str) -> Any:
    """`dspy.ChainOfThought` gives its reasoning a type of its own."""
    return dspy.Reasoning(content=text) if isinstance(reasoning, dspy.Reasoning) else text


@cache
def _scoped(kind: type) -> type:
    if issubclass(kind, ScopedPredict):
        return kind
    if kind is dspy.Predict:
        return ScopedPredict
    return type(kind)(kind.__name__, (kind, ScopedPredict), {"__module__": kind.__module__})  # type: ignore[misc]


@lru_cache(maxsize=64)
def _without_reasoning(signature: type[dspy.Signature]) -> type[dspy.Signature]:
    return signature.delete("reasoning")


def _with_pictures(signature: Any, questions: Sequence[Mapping[str, Any]]) -> type[dspy.Signature]:
    """With an input for any picture that it has none for, so that no picture is ever dropped."""
    fields = signature.fields
    for values in questions:
        for name, value in values.items():
            if name not in fields and is_picture_field(name, value):
                signature = _with_picture_input(signature, name, isinstance(value, list | tuple))
                fields = signature.fields
    return signature


@lru_cache(maxsize=64)
def _with_picture_input(signature: type[dspy.Signature], name: str, several: bool) -> type[dspy.Signature]:
    field = dspy.InputField(default=[] if several else None)
    return signature.prepend(name, field, type_=list[dspy.Image] if several else dspy.Image | None)


def _other_than(inputs: dict[str, Any], demos: list[Any]) -> list[Any]:
    """An optimizer's demos, less the question being asked."""
    if not demos:
        return demos
    asked = stem_key(inputs)
    return [demo for demo in demos if stem_key({name: demo.get(name) for name in inputs}) != asked]


def _presented(signature: type[dspy.Signature], values: Mapping[str, Any]) -> dict[str, Any]:
    """Inputs or a demo, so that every adapter shows options as lettered lines, and pictures as pictures."""
    shown, fields = dict(values.items()), signature.input_fields
    for name, field in fields.items():
        if name != "options" and field.annotation is not str and is_picture_field(name, shown.get(name)):
            shown[name] = as_images(shown[name])
    if "context" in fields and shown.get("context") is None and fields["context"].default == "":
        shown["context"] = ""
    if "options" in fields and (options := options_in(shown)) is not None:
        lettered = Lettered(without_labels(options))
        shown["options"] = str(lettered) if fields["options"].annotation is str else lettered
        if "answer" in shown and (shown["answer"] not in LETTERS[: len(options)] or selects_all(signature)):
            with suppress(ValueError):
                shown["answer"] = kind_for(signature, {"options": options}).key(shown["answer"])
    return shown


def _as_rationale(thinking: str) -> str:
    """Long thinking keeps its end, where it concludes, from the start of a sentence."""
    if len(thinking) <= _LONGEST_THINKING:
        return thinking
    end = thinking[-_LONGEST_THINKING:]
    return re.split(r"(?<=[.!?])\s+|(?<=[。\n])", end, maxsplit=1)[-1].strip() or end

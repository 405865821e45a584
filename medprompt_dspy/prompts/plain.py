"""The paper's prompt: one user and one assistant turn a demo, free reasoning, then the answer."""

import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any

import dspy
from dspy import lm15
from dspy.adapters import Prompt
from dspy.streaming import StreamResponse

from medprompt_dspy.answers.identity import as_text
from medprompt_dspy.answers.kinds import kind_for, same_value
from medprompt_dspy.answers.labels import allowed_values
from medprompt_dspy.answers.options import Lettered
from medprompt_dspy.answers.reading import CUE, rationale, without_thinking
from medprompt_dspy.answers.signature import answer_fields, is_multiple_choice, selects_all
from medprompt_dspy.concurrency import ASYNC, SYNC, Mode, finish
from medprompt_dspy.dspy_compat import EngineChunk, build_request, candidate_calls, parse_value, response_text
from medprompt_dspy.support.pictures import is_picture_field, picture_numbers, pictures_in

_LONGEST_TYPED_VALUE = 400
_PLAIN_TYPES = (str, int, float, bool, list[str], str | None, dspy.Image, dspy.Image | None, list[dspy.Image])


class PlainAdapter(dspy.Adapter):
    """Prompts with no template for the model to echo, for signatures with one output besides `reasoning`.

    `Medprompt` uses it for multiple choice unless another adapter is configured. Configure it to get the same saving
    on labels and numbers, or to use a very small model.

    Example:
        >>> dspy.configure(adapter=mp.PlainAdapter())
    """

    def __call__(self, lm: Any, lm_kwargs: Any, signature: Any, demos: Any, inputs: Any) -> list[dict[str, Any]]:
        return finish(self._ask(SYNC, lm, lm_kwargs, signature, demos, inputs))

    async def acall(self, lm: Any, lm_kwargs: Any, signature: Any, demos: Any, inputs: Any) -> list[dict[str, Any]]:
        return await self._ask(ASYNC, lm, lm_kwargs, signature, demos, inputs)

    async def _ask(self, mode: Mode, lm: Any, lm_kwargs: Any, signature: Any, demos: Any, inputs: Any) -> list[Any]:
        request = build_request(lm, self.format(signature, demos, inputs), lm_kwargs)
        read, completions = partial(read_outputs, signature, inputs), []
        for candidate, options in candidate_calls(lm, lm_kwargs, request):
            listened_to = dspy.settings.send_stream and dspy.settings.stream_listeners
            with dspy.context(send_stream=_FieldStream(read)) if listened_to else nullcontext():
                response = await mode.call(lm, candidate, **options)
            reply = response_text(response) or ""
            if outputs := read(reply, response.finish_reason == "length"):
                completions.append(outputs)
            elif not completions:
                raise _unreadable(signature, reply)
        return completions

    def format(self, signature: type[dspy.Signature], demos: list[Any], inputs: dict[str, Any]) -> Prompt:
        if not fits_plain_prompt(signature):
            raise ValueError(
                "PlainAdapter needs inputs that are text, numbers or pictures, and one output besides `reasoning`."
            )
        names, (answer,) = list(signature.input_fields), answer_fields(signature)
        reasons, lettered = "reasoning" in signature.output_fields, is_multiple_choice(signature)
        kind = kind_for(signature, inputs)
        messages: list[lm15.Message] = []
        for demo in demos:
            if answer in demo:
                value = kind.shown(demo[answer])
                reply = f"{demo.get('reasoning') or ''}\n{CUE} {value}.".lstrip() if reasons else value
                text, pictures = _turn(names, demo)
                asked, replied = _exchange(text, reply or "-")
                messages += [_asking(text, pictures) if pictures else asked, replied]
        messages.append(_asking(*_turn(names, inputs)))
        return Prompt(system=_instructions(signature, answer, reasons, lettered), messages=tuple(messages))

    def parse(self, signature: type[dspy.Signature], completion: str) -> dict[str, Any]:
        reply = without_thinking(completion).strip()
        reasoning, value = "", reply
        statements = (re.fullmatch(rf"(?is)(.*)\b{cue}\b:?\s*(.*)", reply) for cue in (CUE, "the answer is"))
        if statement := next(filter(None, statements), None):
            reasoning, value = statement[1].rstrip(), statement[2]
            if ("answer is" in reasoning.lower().rpartition("\n")[2]) and CUE.lower() not in reply.lower():
                # Two statements on a line, as in "The answer is 5. I hope the answer is helpful."
                raise _unreadable(signature, completion)
        elif "reasoning" in signature.output_fields:
            raise _unreadable(signature, completion)
        value = re.sub(r"\$?\\boxed\{(.{0,200})\}\$?", r"\1", value.partition("\n")[0]).strip().rstrip(".").strip("*` ")
        annotation = signature.output_fields[answer_fields(signature)[0]].annotation
        # DSPy's parser of typed values can take minutes, or all the stack, on a long line.
        if not value or (annotation is not str and len(value.partition(". ")[0]) > _LONGEST_TYPED_VALUE):
            raise _unreadable(signature, completion)
        if annotation in (int, float):
            value = re.sub(
                r"\$|,(?=\d{3}\b)|(?<=\d)(?:\.| (?!thousand|[mb]illion))[^\d]*$", "", value[:_LONGEST_TYPED_VALUE]
            )
        elif annotation is not str:
            value = value.partition(". ")[0]
        try:
            alike = [allowed for allowed in allowed_values(annotation) if same_value(allowed, value)]
            known = value if value in alike or not alike else alike[0]
            return outputs_of(signature, reasoning, parse_value(known, annotation))
        except ValueError as error:
            raise _unreadable(signature, completion) from error


def fits_plain_prompt(signature: type[dspy.Signature]) -> bool:
    inputs_are_text = all(field.annotation in _PLAIN_TYPES for field in signature.input_fields.values())
    return inputs_are_text and len(answer_fields(signature)) == 1


def read_outputs(signature: Any, inputs: Mapping[str, Any], reply: str, truncated: bool = False) -> dict[str, Any]:
    """A predictor's outputs, from a reply in prose. Empty if it states no single answer."""
    if is_multiple_choice(signature):
        answer = kind_for(signature, inputs).read(reply, truncated=truncated)
        return {} if answer is None else outputs_of(signature, rationale(reply, inputs["options"]), answer)
    with suppress(dspy.AdapterParseError):
        # The last line of a reply that was cut off may be half a value.
        return PlainAdapter().parse(signature, reply.rpartition("\n")[0] if truncated else reply)
    return {}


def outputs_of(signature: type[dspy.Signature], reasoning: str, answer: Any) -> dict[str, Any]:
    return {name: reasoning if name == "reasoning" else answer for name in signature.output_fields}


def _instructions(signature: type[dspy.Signature], answer: str, reasons: bool, lettered: bool) -> str:
    if lettered:
        what = "the letters of those options, separated by commas" if selects_all(signature) else "the option's letter"
        form = "[X]"
    else:
        field = signature.output_fields[answer]
        described, allowed = field.json_schema_extra["desc"], allowed_values(field.annotation)
        what, form = f"the {answer.replace('_', ' ')}", "X"
        if not described.startswith("${"):
            what += f" ({described})"
        if allowed:
            what += f", one of: {', '.join(map(str, allowed))}"
        what += {bool: ", true or false", int: ", a whole number", float: ", a number"}.get(field.annotation, "")
    if reasons:
        return f'{signature.instructions}\nReason step by step, then end with "{CUE} {form}." where X is {what}.'
    return f"{signature.instructions}\nReply only with {'[X], where X is ' if lettered else ''}{what}."


def _turn(names: list[str], values: Mapping[str, Any]) -> tuple[str, list[str]]:
    """A question's text, and its pictures."""
    lines, pictures = [], [name for name in names if name != "options" and is_picture_field(name, values.get(name))]
    names = [name for name in names if name not in pictures]
    for name in names:
        value = values.get(name)
        if name == "options" and value:
            lines.append(str(value if isinstance(value, str) else Lettered(value)))
        elif text := as_text(value):
            lines.append(text if len(names) == 1 else f"{name.replace('_', ' ').capitalize()}: {text}")
    return "\n".join(lines) or "-", pictures_in([values[name] for name in pictures])


@lru_cache(maxsize=1_024)
def _exchange(asked: str, replied: str) -> tuple[lm15.Message, lm15.Message]:
    """Every ballot of a question repeats its demos, and building a message costs more than looking it up."""
    return lm15.Message.user(asked), lm15.Message.assistant(replied)


def _asking(text: str, pictures: list[str]) -> lm15.Message:
    """The pictures go first, where they are part of the prefix that a question's ballots share."""
    parts = []
    for address, number in zip_longest(pictures, picture_numbers(text, len(pictures))):
        if number is not None:
            parts.append(lm15.TextPart(f"Image {number}:"))
        parts += dspy.Image(address).format()
    return lm15.Message.user([*parts, lm15.TextPart(text)])


def _unreadable(signature: type[dspy.Signature], reply: str) -> Exception:
    return dspy.AdapterParseError("PlainAdapter", signature, reply, "The reply states no single answer.")


class _FieldStream:
    """Stands in for the stream: the reasoning goes out as it comes, and the answer once the reply is whole."""

    def __init__(self, read: Callable[[str], dict[str, Any]]) -> None:
        self._stream, self._read = dspy.settings.send_stream, read
        self._listeners = [
            listener for listener in dspy.settings.stream_listeners if listener.predict is dspy.settings.caller_predict
        ]
        self._reply = self._sent = ""

    async def send(self, chunk: Any) -> None:
        if not isinstance(chunk, EngineChunk):
            await self._stream.send(chunk)
            return
        self._reply += chunk.choices[0].delta.content or ""
        is_last = chunk.choices[0].finish_reason is not None
        reasoning = self._reply.partition(CUE)[0]
        # Text that may be the start of the closing answer is held back.
        held = 0 if is_last else next(size for size in range(len(CUE), -1, -1) if reasoning.endswith(CUE[:size]))
        reasoning = reasoning[: len(reasoning) - held].strip()
        fields = (self._read(self._reply) if is_last else {}) | {"reasoning": reasoning[len(self._sent) :]}
        self._sent = max(self._sent, reasoning, key=len)
        for listener in self._listeners:
            text = as_text(fields.get(listener.signature_field_name))
            if text or is_last:
                await self._stream.send(
                    StreamResponse(listener.predict_name, listener.signature_field_name, text, is_last)
                )

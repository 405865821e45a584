"""Getting an answer from any multiple-choice reply. If it states none, one short turn asks for the letter."""

import copy
import re
from dataclasses import replace
from typing import Any

import dspy
from dspy import lm15

from medprompt_dspy.answers.kinds import SEVERAL, AnswerKind, SeveralOptions, kind_for, stem_of
from medprompt_dspy.answers.reading import rationale
from medprompt_dspy.answers.signature import selects_all
from medprompt_dspy.calls.batch import Deferred
from medprompt_dspy.calls.context import ATTEMPT, ROLLOUT
from medprompt_dspy.calls.models import facts_of, route_of
from medprompt_dspy.calls.replies import Reply
from medprompt_dspy.concurrency import Mode
from medprompt_dspy.dspy_compat import response_text
from medprompt_dspy.prompts.plain import PlainAdapter, outputs_of, read_outputs

_ASK_FOR_ONE = (
    "Which option is your final answer? Reply only with its letter in square brackets, "
    "or with [none] if you chose none."
)
_ASK_FOR_SEVERAL = (
    "Which options are your final answer? Reply only with their letters in one pair of square brackets, "
    "or with [none] if you chose none."
)
_MAX_TOKENS = 32
_OPENS_WITH_LETTERS = re.compile(r"\W{0,3}?(\[[A-Z, ]{1,100}\])[^\[]*")


async def from_prose(signature: Any, inputs: dict[str, Any], reply: Reply | None, mode: Mode) -> dict[str, Any]:
    """A reply that ignores an adapter's template may still state its answer, or the model may when it is asked."""
    if not (reply and _said_in(reply)):
        return {}
    if outputs := read_outputs(signature, inputs, reply.text, reply.truncated):
        return outputs
    answer = await _ask_for_the_letter(reply, kind_for(signature, inputs), mode)
    return outputs_of(signature, rationale(reply.text, inputs["options"]), answer) if answer else {}


async def made_clear(answer: Any, signature: Any, inputs: dict[str, Any], reply: Reply, mode: Mode) -> Any:
    """The answer, or the model's letter if it names no option. One typed as a number is the program's to interpret."""
    kind = kind_for(signature, inputs)
    if not isinstance(answer, str | SEVERAL | None) or kind.read(answer) is not None:
        return answer
    return await _ask_for_the_letter(reply, kind, mode) or answer


def without_second_call(adapter: Any) -> dspy.Adapter:
    """DSPy's adapters pay for the whole reply again in JSON if it ignores their template. We read any format."""
    if getattr(adapter, "use_json_adapter_fallback", False):
        adapter = copy.copy(adapter)
        adapter.use_json_adapter_fallback = False
    return adapter


def local_hints(lm: Any, adapter: Any, signature: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """What a local model needs to know of the question, so that it can always end on a valid letter."""
    options, several = list(inputs["options"]), selects_all(signature)
    if isinstance(adapter, PlainAdapter) and "reasoning" not in signature.output_fields and not several:
        return {"direct": {"letters": len(options)}}
    if not lm.engine.force_answer:
        return {}
    asked: dict[str, Any] = {"options": options, "question": stem_of(inputs)}
    if several:
        asked["several"] = True
    return {"force_answer": asked}


def _said_in(reply: Reply) -> str:
    """What the model can be asked about: its reply, or its finished thinking if that is all there is."""
    if reply.text.strip():
        return reply.text
    return "" if reply.truncated else reply.thinking


async def _ask_for_the_letter(reply: Reply, kind: AnswerKind, mode: Mode) -> Any:
    """The answer, or None if the model declines or is unclear again."""
    if reply.truncated and ATTEMPT.get():
        return None  # Half a rationale is no demo.
    request, config = reply.request, reply.request.config
    # A model that thinks first needs its room again.
    thinks = reply.has_thought or facts_of(route_of(reply.lm, reply.client)).thinks(config)
    limit = config.max_tokens if thinks else min(config.max_tokens or _MAX_TOKENS, _MAX_TOKENS)
    turns = (
        lm15.Message.assistant(_said_in(reply) or reply.text),
        lm15.Message.user(_ASK_FOR_SEVERAL if isinstance(kind, SeveralOptions) else _ASK_FOR_ONE),
    )
    request = replace(
        request, messages=(*request.messages, *turns), config=replace(config, max_tokens=limit, response_format=None)
    )
    try:
        with dspy.context(
            send_stream=None, **ROLLOUT.to(ROLLOUT.get()._replace(follows_up=True, repeats_prompt=False))
        ):
            response = await mode.call(reply.lm, request, **reply.client)
    except Deferred as deferred:
        deferred.is_retry = True
        raise
    except dspy.ContextWindowExceededError:
        return None
    text, truncated = response_text(response) or "", response.finish_reason == "length"
    opening = _OPENS_WITH_LETTERS.fullmatch(text.strip()) if truncated else None
    return kind.read(opening[1]) if opening else kind.read(text, truncated=truncated)

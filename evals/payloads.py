"""A simulated reply in each provider's wire format, after their API references."""

import json
import math
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evals.loopback import Call


class Cut(str):
    """A reply that hit the token limit."""


def payload(call: Call, reply: str) -> dict[str, Any]:
    (fresh, cached, output), cut = call.tokens, isinstance(reply, Cut)
    read = {"cached_tokens": cached, "cache_write_tokens": call.written}
    thought = {"reasoning_tokens": len(call.thinking) // 4}
    if call.path.endswith("/responses"):
        summary = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": call.thinking}]}]
        text = {"type": "output_text", "text": reply, "logprobs": _logprobs(call)}
        usage = {"input_tokens": fresh + cached, "input_tokens_details": read}
        return {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [*summary * bool(call.thinking), {"type": "message", "role": "assistant", "content": [text]}],
            "usage": usage | {"output_tokens": output, "output_tokens_details": thought},
        }
    if call.path.endswith("/messages"):
        usage = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": call.written}
        return {
            "content": [{"type": "text", "text": reply}],
            "stop_reason": "end_turn",
            "usage": usage | {"input_tokens": fresh - call.written, "output_tokens": output},
        }
    message = {"role": "assistant", "content": reply, "reasoning_content": call.thinking or None}
    choice = {
        "message": message,
        "logprobs": {"content": _logprobs(call)},
        "finish_reason": "length" if cut else "stop",
    }
    usage = {"prompt_tokens": fresh + cached, "prompt_tokens_details": read}
    return {"choices": [choice], "usage": usage | {"completion_tokens": output, "completion_tokens_details": thought}}


def _logprobs(call: Call) -> list[dict[str, Any]]:
    if not (call.body.get("logprobs") or "top_logprobs" in call.body):
        return []
    return [
        {
            "token": token,
            "logprob": math.log(likeliest.get(token, 1)),
            "top_logprobs": [{"token": each, "logprob": math.log(chance)} for each, chance in likeliest.items()],
        }
        for token, likeliest in call.logprobs or ()
    ]


def events(call: Call, whole: dict[str, Any], reply: str) -> bytes:
    """The reply as OpenAI's server-sent events, a word at a time."""
    words = re.findall(r"\s*\S+", reply)
    if call.path.endswith("/responses"):
        sent = [{"type": "response.created", "response": {"id": whole["id"], "model": whole["model"]}}]
        sent += [{"type": "response.output_text.delta", "output_index": 0, "delta": word} for word in words]
        sent.append({"type": "response.completed", "response": whole})
    else:
        sent = [{"model": whole["model"], "choices": [{"delta": {"content": word}}]} for word in words]
        sent.append({**whole, "choices": [{"delta": {}, "finish_reason": whole["choices"][0]["finish_reason"]}]})
    return "".join([*(f"data: {json.dumps(event)}\n\n" for event in sent), "data: [DONE]\n\n"]).encode()

"""What a provider's error or reply means. Status and code decide before wording, and this file alone decides."""

import re
from enum import Enum, auto

import dspy
from dspy import lm15

from medprompt_dspy.dspy_compat import response_text
from medprompt_dspy.dspy_compat.hooks import error_body
from medprompt_dspy.errors import RefusedError
from medprompt_dspy.support.text import shorten


class Fault(Enum):
    WAIT = auto()  # The server wants fewer calls a minute.
    CROWDED = auto()  # The server wants fewer calls at once.
    TRY_AGAIN = auto()
    OVERFLOW = auto()  # The prompt is too long.
    REFUSED = auto()  # A content filter won't take this question.
    FAILED = auto()  # This call won't work, though others may.
    HOPELESS = auto()  # No call will work.


_REFUSAL_CODE = re.compile(
    r"_policy|policyviolation|content_filter|invalid_prompt|promptfeedback|safety|recitation|prohibited|blocklist|spii"
)
_SETTING_CODES = ("unsupported_parameter", "unsupported_value", "unknown_parameter")
_HOPELESS_TYPES = (
    dspy.LMAuthError,
    dspy.LMBillingError,
    dspy.LMConfigurationError,
    dspy.LMUnsupportedModelError,
    dspy.LMUnsupportedFeatureError,
    ImportError,
)
# Many servers report each of these as a plain bad request.
_WORDING = {
    Fault.OVERFLOW: r"context (?:length|size|window)|maximum (?:model |input )?length|(?:prompt|input) is too long",
    Fault.REFUSED: r"content.?(?:filter|policy|management)|usage polic|safety (?:system|reasons)|flagged",
    Fault.HOPELESS: r"credit balance|usage limits|api.?key|invalid model|model .{0,80}(?:not found|not exist|n't exist)"
    r"|(?:unsupported|unknown|unrecognized) (?:param|value|name|request arg)|not supported (?:with|for|on|by) "
    r"|does not support|is deprecated for|extra inputs are not|max_tokens: \d+ > "
    r"|thinking.?(?:level|budget|type|mode)|reasoning.?effort|reasoning is mandatory",
}
_RETRY_DELAY = re.compile(r'"retrydelay"\s*:\s*"([\d.]+)s"')


def rejects_logprobs(error: object) -> bool:
    is_refusal = isinstance(error, dspy.LMError) and (getattr(error, "status", None) or 400) in (400, 403, 422)
    return is_refusal and "logprob" in _all_text(error)  # type: ignore[arg-type]


def fault_of(error: object) -> Fault | None:
    """None for anything that isn't a provider's error. A hosted embedder's are those of the `openai` client."""
    status = getattr(error, "status", None) if isinstance(error, dspy.LMError) else getattr(error, "status_code", None)
    if not isinstance(error, Exception) or not (status or isinstance(error, dspy.LMError | ImportError)):
        return None
    code, text = str(getattr(error, "provider_code", None) or "").lower(), _all_text(error)
    if isinstance(error, RefusedError) or _REFUSAL_CODE.search(code) or (status == 403 and '"reasons"' in text):
        return Fault.REFUSED
    if rejects_logprobs(error):
        return Fault.FAILED
    if isinstance(error, dspy.LMBillingError) or code in _SETTING_CODES:
        return Fault.HOPELESS
    if status in (429, 529) or (isinstance(error, dspy.LMRateLimitError) and status != 413):
        # Waiting doesn't help one request that is over a minute's allowance, or a day's allowance that is used up.
        if "request too large" in text:
            return Fault.OVERFLOW
        return Fault.HOPELESS if re.search(r"perday|limit: 0\b", text) else Fault.WAIT
    if status in (401, 402, 403, 404) or isinstance(error, _HOPELESS_TYPES):
        return Fault.HOPELESS
    if (dspy.is_retryable_lm_error(error) or (status or 0) >= 500) and status != 413:
        return Fault.CROWDED if "context size has been exceeded" in text else Fault.TRY_AGAIN
    if status == 413 or isinstance(error, dspy.ContextWindowExceededError):
        return Fault.OVERFLOW
    return next((fault for fault, pattern in _WORDING.items() if re.search(pattern, text)), Fault.FAILED)


def error_in(response: lm15.Response) -> dspy.LMError | None:
    """The error that a reply with status 200 amounts to, if any."""
    text = response_text(response) or ""
    if response.finish_reason == "content_filter" or any(part.type == "refusal" for part in response.message.parts):
        return RefusedError(f"The provider refused this question. {shorten(text, 200)}".strip(), model=response.model)
    data = response.provider_data or {}
    ending = (data.get("choices") or [{}])[0].get("finish_reason") or data.get("status") or response.finish_reason
    if ending in ("error", "abort", "failed", "cancelled"):
        return dspy.LMServerError(f"The server ended its reply with {ending!r}.", model=response.model)
    has_more = any(part.type not in ("text", "thinking") for part in response.message.parts)
    # Thinking is paid for, and asking again would most likely buy the same.
    if not (text.strip() or has_more or has_thought(response) or response.finish_reason == "length"):
        return dspy.LMServerError("The server sent an empty reply.", model=response.model)
    return None


def has_thought(response: lm15.Response) -> bool:
    return bool(response.usage.reasoning_tokens) or any(part.type == "thinking" for part in response.message.parts)


def restated(error: dspy.LMError, fault: Fault | None = None) -> dspy.LMError:
    """The error as the type that says what it means, with any message and delay that DSPy left in its body."""
    fault, body = fault or fault_of(error), error_body(error)
    kinds = {Fault.WAIT: dspy.LMRateLimitError, Fault.OVERFLOW: dspy.ContextWindowExceededError}
    kind = RefusedError if fault is Fault.REFUSED else kinds.get(fault or Fault.FAILED, type(error))
    if delay := _RETRY_DELAY.search(body.lower()):
        error.retry_after = float(delay[1])
    lost_message = bool(body) and '"error"' not in body.replace('"object": "error"', "").replace(':"error"', "")
    if isinstance(error, kind) and not lost_message:
        return error
    # DSPy follows the provider's own words with advice for the meaning that it took.
    message = shorten(body, 500) if lost_message else error.message.partition("\n")[0]
    details = {name: getattr(error, name) for name in ("model", "provider", "provider_code", "status", "retry_after")}
    other = kind(message=message, **details)
    other.__cause__ = error.__cause__
    return other


def _all_text(error: Exception) -> str:
    return (error_body(error) or str(getattr(error, "message", None) or error))[:20_000].lower()

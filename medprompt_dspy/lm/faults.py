"""Kinds of provider error. Many servers report each as a plain bad request, so the message counts too."""

import re

import dspy

_OVERFLOW = re.compile(r"context (?:length|size|window)|maximum (?:model )?length|prompt is too long", re.IGNORECASE)
_FILTERED = re.compile(r"content.?(?:filter|policy|management)|usage polic|invalid_prompt|safety", re.IGNORECASE)
_NO_ACCESS = re.compile(
    r"credit balance|api.?key|invalid model|model .{0,80}(?:not found|does not exist|doesn't exist)", re.IGNORECASE
)
_HOPELESS = (
    dspy.LMAuthError,
    dspy.LMBillingError,
    dspy.LMConfigurationError,
    dspy.LMUnsupportedModelError,
    dspy.LMUnsupportedFeatureError,
    ImportError,
)


def _says(pattern: re.Pattern[str], error: object) -> bool:
    return isinstance(error, dspy.LMInvalidRequestError) and bool(
        pattern.search(f"{error.provider_code} {error.message}")
    )


def is_overflow(error: object) -> bool:
    return isinstance(error, dspy.ContextWindowExceededError) or _says(_OVERFLOW, error)


def is_refusal(error: object) -> bool:
    """The provider won't take this one prompt, however often it is sent."""
    return is_overflow(error) or _says(_FILTERED, error)


def is_hopeless(error: object) -> bool:
    """No other call will fare better: a bad key, no credit or an unknown model."""
    not_found = isinstance(error, dspy.LMError) and error.status == 404
    # A hosted embedder's errors are those of the `openai` client.
    no_embedder = getattr(error, "status_code", None) in (401, 403, 404)
    return isinstance(error, _HOPELESS) or not_found or no_embedder or _says(_NO_ACCESS, error)

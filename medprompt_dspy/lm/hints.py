"""What a request tells its provider besides the prompt: what to cache, and not to store it."""

import re
from dataclasses import replace
from hashlib import sha256
from typing import Any

from dspy import lm15

from medprompt_dspy.lm.dspy_internals import openai_model_has_cache_options
from medprompt_dspy.lm.route import Route
from medprompt_dspy.lm.usage import message_text

SHORTEST_CACHED_TOKENS = 1_024
SHORTEST_CACHED_BYTES = 3 * SHORTEST_CACHED_TOKENS  # Dense text runs to three bytes a token.

_OPENAI_MODEL = re.compile(r"(?:ft:)?(?:gpt-\d|chatgpt-|o\d)")


def with_hints(request: lm15.Request, route: Route, *, reuses_prefix: bool) -> lm15.Request:
    """Add the provider's own hints, where the user has set none."""
    # Servers that only imitate OpenAI's chat API may refuse its fields.
    is_openai = route.speaks_openai and bool(route.endpoint is None or _OPENAI_MODEL.match(route.model))
    hints: dict[str, Any] = {}
    if request.config.store is None and (is_openai or route.provider == "openai"):
        hints["store"] = False
    last_demo = len(request.messages) - 2
    if reuses_prefix and last_demo >= 0 and request.config.cache is None:
        if is_openai:
            key = sha256("".join(map(message_text, request.messages[:-1])).encode()).hexdigest()[:32]
            # A mark can sit only on a user's turn, and older models refuse it.
            mark = max(last_demo - 1, 0) if openai_model_has_cache_options(route.model) else None
            hints["cache"] = lm15.CacheConfig(key=key, prefix_until_index=mark)
        elif route.provider == "anthropic":
            hints["cache"] = lm15.CacheConfig(prefix_until_index=last_demo)
    return replace(request, config=replace(request.config, **hints)) if hints else request

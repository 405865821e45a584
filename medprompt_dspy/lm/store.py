"""The store of replies, kept in DSPy's cache under keys of our own.

DSPy's keys leave out the server and tell sync from async. Ours do neither, and a batch job can fill them.
"""

from dataclasses import astuple
from typing import Any

import dspy
from dspy import lm15

from medprompt_dspy.lm.dspy_internals import request_to_dict, response_from_dict, response_to_dict
from medprompt_dspy.lm.route import Route
from medprompt_dspy.lm.usage import Reply, Usage
from medprompt_dspy.support.digests import digest


def reply_key(route: Route, request: lm15.Request, rollout: Any) -> str:
    return digest(route.provider, (route.endpoint or "").rstrip("/"), request_to_dict(request), rollout)


def uses_store(lm: dspy.BaseLM) -> bool:
    enabled = dspy.cache.enable_disk_cache or dspy.cache.enable_memory_cache
    return bool(enabled and lm.cache and getattr(lm, "_cache_responses", True))


def fetch(key: str) -> Reply | None:
    stored = dspy.cache.get({"medprompt_reply": key})
    return stored and Reply(response_from_dict(stored["response"]), Usage(*stored["usage"]))


def keep(key: str, reply: Reply) -> None:
    response = response_to_dict(reply.response, include_provider_data=reply.forced)
    dspy.cache.put({"medprompt_reply": key}, {"response": response, "usage": astuple(reply.usage)})


def is_on_disk(key: str) -> bool:
    """DSPy passes over a failed write in silence."""
    return dspy.cache.cache_key({"medprompt_reply": key}) in dspy.cache.disk_cache

"""Where a model's requests go, and how to speak of it without giving away a key."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import dspy

from medprompt_dspy.lm.dspy_internals import error_boundary, generation_options, select_backend
from medprompt_dspy.support.digests import digest, jsonable, name_of
from medprompt_dspy.support.text import shorten

_SECRET_NAME = re.compile(r"key|token(?!s)|secret|password|credential|authorization", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]{1,500}@|(?<=[?&]key=)[^&\s]+")
_SHORTEST_SECRET = 8


class Route(NamedTuple):
    provider: str | None  # None where DSPy's own HTTP engine isn't the one that sends.
    model: str
    endpoint: str | None  # None for the provider's own.
    api_key: Any = None

    @property
    def speaks_openai(self) -> bool:
        return self.provider in ("openai", "openai-chat")


def route_of(lm: dspy.BaseLM, options: dict[str, Any] | None = None) -> Route:
    if not isinstance(lm.engine, str):
        engine = lm.engine or lm.async_engine
        return Route(None, lm.model, getattr(engine, "identity", None) or name_of(engine))
    with error_boundary(lm.model):
        backend = select_backend(lm, options)
    endpoint = backend.clients.get("api_base") or backend.clients.get("base_url")
    if not backend.native:
        return Route(None, lm.model, endpoint)
    return Route(backend.resolution.provider, backend.resolution.model, endpoint, backend.clients.get("api_key"))


def is_local(lm: dspy.BaseLM | None) -> bool:
    return getattr(getattr(lm, "engine", None), "runs_in_process", False)


def describe_model(lm: dspy.BaseLM | None) -> dict[str, Any]:
    """What decides a model's answers, fit to be written down."""
    if lm is None:
        return {"name": None, "options": {}}
    options = _without_secrets(jsonable(generation_options(lm)))
    options.pop("prompt_cache", None)
    if lm.kwargs.get("rollout_id") is not None:
        options["rollout_id"] = jsonable(lm.kwargs["rollout_id"])
    return {"name": lm.model, "options": options | (lm.engine.settings if is_local(lm) else {})}


def describe_server(lm: dspy.BaseLM | None) -> str | None:
    """The host, and a hash of the rest, since an address can hold a key anywhere."""
    if lm is None or not isinstance(lm.engine, str) or not (endpoint := route_of(lm).endpoint):
        return None
    return f"{urlsplit(endpoint).netloc.rpartition('@')[2]}#{digest(endpoint.rstrip('/'))[:8]}"


def _without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_secrets(item) for name, item in value.items() if not _SECRET_NAME.search(name)}


def explain(error: BaseException, *lms: dspy.BaseLM | None) -> str:
    """An error in one line, less any key, which providers sometimes echo."""
    text = " ".join([str(error), *getattr(error, "__notes__", ())])
    named = [*os.environ.items()]
    for lm in filter(None, lms):
        headers = {**(lm.kwargs.get("headers") or {}), **(lm.kwargs.get("extra_headers") or {})}
        named += [*lm.kwargs.items(), *headers.items()]
    for name, value in named:
        if isinstance(value, str) and len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value.removeprefix("Bearer "), "[key]")
    return shorten(_URL_CREDENTIALS.sub("", text), 1_000)

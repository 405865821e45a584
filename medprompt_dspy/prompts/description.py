"""The one account of what decides a program's answers, short of running it.

It is whole for a program made of our modules and DSPy's predictors. What a user's own code does shows only in the
requests that it sends, which `calls/archive.py` checks.
"""

import inspect
from contextlib import suppress
from typing import Any

import dspy

from medprompt_dspy.calls.models import describe_model, describe_server
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.programs import Wrapper, find
from medprompt_dspy.support.state import State


def describe(program: dspy.Module) -> dict[str, Any]:
    predictors, adapter = find(program, dspy.Predict).values(), dspy.settings.adapter
    prompts = [
        (list(each.signature.fields), each.signature.dump_state(), [dict(demo.items()) for demo in each.demos])
        for each in predictors
    ]
    description: dict[str, Any] = {
        "program": type(program).__name__,
        "models": describe_models(program),
        "prompts": {
            "instructions": [predictor.signature.instructions for predictor in predictors],
            "adapter": adapter and type(adapter).__name__,
            "hash": digest(prompts, [predictor.config for predictor in predictors]),
        },
        "reasoning": any("reasoning" in each.signature.output_fields for each in predictors) if predictors else None,
        "demos": [],
        "voting": [],
    }
    for part in find(program, dspy.Module).values():
        for state in vars(part).values():
            if isinstance(state, State):
                description[state.section].append(state.describe())
    return description


def describe_models(program: dspy.Module, *, to_hash: bool = False) -> list[dict[str, Any]]:
    return [describe_model(lm, to_hash=to_hash) | {"server": describe_server(lm)} for lm in models_of(program)]


def models_of(program: dspy.Module) -> list[dspy.BaseLM | None]:
    panels: dict[int, Any] = {}
    for part in find(program, Wrapper).values():
        if models := getattr(part, "models", None):
            panels |= {id(each): models for each in find(part, dspy.Predict).values()}
    own = (
        [each.lm] if each.lm else panels.get(id(each), [dspy.settings.lm])
        for each in find(program, dspy.Predict).values()
    )
    return [lm for models in own for lm in models] or [dspy.settings.lm]


def runs_own_code(program: dspy.Module, *functions: Any) -> bool:
    """DSPy's other modules count too: their settings, tools and rewards are in no description."""
    modules = find(program, dspy.Module).values()
    parts = [*map(type, modules), dspy.settings.adapter, *functions]
    return any(_home(part) not in ("medprompt_dspy", "dspy") for part in parts if part) or any(
        _home(type(each)) == "dspy" and not isinstance(each, dspy.Predict | dspy.ChainOfThought) for each in modules
    )


def is_described(program: dspy.Module, *functions: Any) -> bool:
    """Whether the description misses nothing. It holds no field's type, and only the name of a vote's `equal`."""
    equals = (getattr(part, "equal", None) for part in find(program, Wrapper).values())
    fields = (pair for each in find(program, dspy.Predict).values() for pair in each.signature.fields.items())
    has_plain_fields = all(name == "reasoning" or field.annotation in (str, list[str]) for name, field in fields)
    return has_plain_fields and not runs_own_code(program, *functions, *equals)


def describe_code(program: dspy.Module) -> dict[str, str]:
    """The modules that aren't ours or predictors, by their source and simple attributes, as format 1 hashed them."""
    described = {}
    for name, part in find(program, dspy.Module).items():
        if not isinstance(part, dspy.Predict | Wrapper):
            simple = {key: each for key, each in vars(part).items() if isinstance(each, str | int | float)}
            public = {key: each for key, each in simple.items() if key[0] != "_"}
            described[name] = f"{_version(type(part))}:{digest(public)[:8]}"
    return described


def _version(kind: type) -> str:
    if _home(kind) in ("medprompt_dspy", "dspy"):
        return kind.__qualname__
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(kind)
    return f"{kind.__qualname__}#{digest(source, {}, [])[:8]}"


def _home(code: Any) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]

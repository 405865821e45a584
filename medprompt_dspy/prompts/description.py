"""The one account of what decides a program's answers, short of running it.

It is whole for a program made of our modules and DSPy's predictors. What a user's own code does shows only in the
requests that it sends, which the `Archive` of stored replies checks.
"""

import inspect
from contextlib import suppress
from typing import Any

import dspy

from medprompt_dspy.calls.models import describe_model, describe_server, describe_switch
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.programs import Wrapper, find
from medprompt_dspy.support.state import State

_KNOWN_PACKAGES = ("medprompt_dspy", "dspy")


def describe(program: dspy.Module) -> dict[str, Any]:
    predictors, adapter = _predictors(program), dspy.settings.adapter
    prompts = [_prompt_of(predictor) for predictor in predictors]
    reasons = any("reasoning" in predictor.signature.output_fields for predictor in predictors)
    description: dict[str, Any] = {
        "program": type(program).__name__,
        "models": describe_models(program),
        "prompts": {
            "instructions": [predictor.signature.instructions for predictor in predictors],
            "adapter": adapter and type(adapter).__name__,
            "hash": digest(prompts, [predictor.config for predictor in predictors]),
        },
        "reasoning": reasons if predictors else None,
        "demos": [],
        "voting": [],
    }
    for part in find(program, dspy.Module).values():
        for state in vars(part).values():
            if isinstance(state, State):
                description[state.section].append(state.describe())
    return description


def describe_models(program: dspy.Module, *, to_hash: bool = False) -> list[dict[str, Any]]:
    return [
        describe_model(lm, to_hash=to_hash) | describe_switch(lm) | {"server": describe_server(lm)}
        for lm in models_of(program)
    ]


def models_of(program: dspy.Module) -> list[dspy.BaseLM | None]:
    panels: dict[int, Any] = {}
    for part in find(program, Wrapper).values():
        if models := getattr(part, "models", None):
            panels |= {id(predictor): models for predictor in _predictors(part)}
    own = (
        [predictor.lm] if predictor.lm else panels.get(id(predictor), [dspy.settings.lm])
        for predictor in _predictors(program)
    )
    return [lm for models in own for lm in models] or [dspy.settings.lm]


def runs_own_code(program: dspy.Module, *functions: Any) -> bool:
    """DSPy's other modules count too: their settings, tools and rewards are in no description."""
    modules = find(program, dspy.Module).values()
    parts = [*map(type, modules), dspy.settings.adapter, *functions]
    if any(_home(part) not in _KNOWN_PACKAGES for part in parts if part):
        return True
    others = (module for module in modules if not isinstance(module, dspy.Predict | dspy.ChainOfThought))
    return any(_home(type(module)) == "dspy" for module in others)


def is_described(program: dspy.Module, *functions: Any) -> bool:
    """Whether the description misses nothing. It holds no field's type, and only the name of a vote's `equal`."""
    equals = (getattr(part, "equal", None) for part in find(program, Wrapper).values())
    fields = (pair for predictor in _predictors(program) for pair in predictor.signature.fields.items())
    has_plain_fields = all(name == "reasoning" or field.annotation in (str, list[str]) for name, field in fields)
    return has_plain_fields and not runs_own_code(program, *functions, *equals)


def describe_code(program: dspy.Module) -> dict[str, str]:
    """The modules that aren't ours or predictors, by their source and simple attributes, as format 1 hashed them."""
    described = {}
    for name, part in find(program, dspy.Module).items():
        if not isinstance(part, dspy.Predict | Wrapper):
            simple = {key: value for key, value in vars(part).items() if isinstance(value, str | int | float)}
            public = {key: value for key, value in simple.items() if key[0] != "_"}
            described[name] = f"{_version(type(part))}:{digest(public)[:8]}"
    return described


def _predictors(program: dspy.Module) -> list[dspy.Predict]:
    return list(find(program, dspy.Predict).values())


def _prompt_of(predictor: dspy.Predict) -> tuple[Any, ...]:
    demos = [dict(demo.items()) for demo in predictor.demos]
    return list(predictor.signature.fields), predictor.signature.dump_state(), demos


def _version(kind: type) -> str:
    if _home(kind) in _KNOWN_PACKAGES:
        return kind.__qualname__
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(kind)
    return f"{kind.__qualname__}#{digest(source, {}, [])[:8]}"


def _home(code: Any) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]

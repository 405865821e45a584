"""What users may name is exported, and we name nothing of DSPy's that isn't."""

import ast
import inspect
import sys
from collections import defaultdict
from typing import get_args, get_origin

import dspy

import medprompt_dspy as mp
from tests.conftest import ROOT

# DSPy and our own modules use these, and the docs name none.
PLUMBING = {"embedding", "how_judged", "load_state", "look_up", "own_predictors", "plan", "sections", "view"}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("medprompt_dspy")


def types_in(hint, module):
    if isinstance(hint, str):
        # A name that is imported only for the type checker is another library's.
        if hint.partition(".")[0] not in ("pd", "Figure"):
            yield from types_in(eval(hint, vars(sys.modules[module])), module)
        return
    if isinstance(kind := get_origin(hint) or hint, type):
        yield kind
    for each in hint if isinstance(hint, list) else get_args(hint):
        if not isinstance(each, str):
            yield from types_in(each, module)


def hints_of(public):
    """What a function returns, or what a class's fields, settings, properties and methods give."""
    if inspect.isfunction(public):
        yield public.__name__, public.__annotations__["return"], public.__module__
        return
    for base in filter(is_ours, public.__mro__):
        for name, hint in inspect.get_annotations(base).items():
            yield name, hint, base.__module__
        for name, member in vars(base).items():
            parts = (getattr(member, part, None) for part in ("fget", "func", "__func__"))
            if inspect.isfunction(function := next(filter(None, parts), member)):
                yield name, function.__annotations__.get("return"), function.__module__
            yield name, list(get_args(getattr(member, "__orig_class__", None))), base.__module__


def test_every_type_that_a_public_name_gives_is_exported():
    exported, missing = {getattr(mp, name) for name in mp.__all__}, defaultdict(list)
    for public in exported:
        for name, hint, module in hints_of(public):
            for kind in () if name.startswith("_") or name in PLUMBING else types_in(hint, module):
                if is_ours(kind) and kind not in exported:
                    missing[kind].append(f"{public.__name__}.{name}")
    assert not missing


def test_only_dspy_compat_names_what_dspy_keeps_private():
    owners = (dspy.Example(), dspy.Prediction(), dspy.Predict("a -> b"), dspy.LM("openai/a"), dspy.Embedder("a"))
    private = {name for each in (*owners, dspy.cache, dspy.XMLAdapter()) for name in dir(each) if name[0] == "_"}
    private = {name for name in private if not name.endswith("_")}
    for file in (ROOT / "medprompt_dspy").rglob("*.py"):
        for node in () if file.parent.name == "dspy_compat" else ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("dspy."):
                assert node.module in ("dspy.adapters", "dspy.streaming", "dspy.teleprompt", "dspy.utils"), file
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                assert node.attr not in private, file
            elif isinstance(node, ast.Constant):
                assert node.value not in private, file

"""Resuming a run's folder of format 1, which kept no replies."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import dspy

from medprompt_dspy.answers.identity import stem_key
from medprompt_dspy.calls.models import without_secrets
from medprompt_dspy.calls.prices import priced
from medprompt_dspy.metric import Metric
from medprompt_dspy.prompts.description import is_described, models_of
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.runs.records import Record, source_columns
from medprompt_dspy.runs.samples import Item
from medprompt_dspy.support.pictures import pictures_in
from medprompt_dspy.support.programs import find


def migrated(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """The settings as they are written now. Their hashes of the user's code go, since that is run again instead."""
    stored.pop("code", None)
    stored["reasoning"] = wanted["reasoning"]
    for model in stored["models"]:
        model["options"] = without_secrets(model["options"])
    for part in (stored, *stored["voting"]):
        part |= {name: re.sub("#.*", "", part[name]) for name in ("metric", "ablation", "equal") if part.get(name)}
    for old, new in zip(stored["demos"], wanted["demos"], strict=False):
        if not old["k"]:
            old["embedder"] = new["embedder"]
        if new["compiled_with"].get("own_code"):
            old["pool_hash"] = new["pool_hash"]
            old["compiled_with"] |= {name: new["compiled_with"][name] for name in ("hash", "own_code")}
    return stored


def standing(finished: Iterable[tuple[Record, Item]], program: dspy.Module, metric: Metric) -> Iterator[Record]:
    """The records of format 1 that need not be asked again, because the settings say all that decided them."""
    pools = [knn.pool for knn in find(program, KNNDemos).values()]
    if not is_described(program, metric) or any(pool.recipe.get("own_code") for pool in pools):
        return
    entries = {entry.id: entry for pool in pools for entry in pool.entries}
    model = ", ".join(dict.fromkeys(lm.model for lm in models_of(program) if lm))
    for record, item in finished:
        if record.had_every_reply is None and not _may_rest_on_an_empty_reply(record):
            shown = [entries[demo["id"]].inputs for demo in record.demos]
            saw_a_sibling = any(stem_key(inputs) in item.hidden for inputs in shown if item.hidden)
            # A picture's bytes were embedded as if they were text, so the question may have other demos now.
            embedded_a_picture = shown and any(map(pictures_in, record.inputs.values()))
            if not (saw_a_sibling or embedded_a_picture):
                yield replace(record, usage=priced(model, record.usage), **source_columns(item))


def _may_rest_on_an_empty_reply(record: Record) -> bool:
    """That was scored as no answer, and is a fault of the server's now."""
    if not record.ballots:
        return record.unanswered
    return any(not (ballot.reply.strip() or ballot.truncated) for ballot in record.ballots)

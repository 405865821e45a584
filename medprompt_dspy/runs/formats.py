"""Folders that earlier releases wrote. They are read as today's, and are converted once when they are written to.

Formats 1 and 2 have no manifest. Format 1 also kept no replies, and had fewer settings and figures.
"""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from medprompt_dspy.answers.identity import stem_key
from medprompt_dspy.calls.models import without_secrets
from medprompt_dspy.calls.prices import priced
from medprompt_dspy.prompts.description import is_described, models_of
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.runs.jobs import Job
from medprompt_dspy.runs.records import RECORD, Record, read_lines, source_columns
from medprompt_dspy.runs.samples import Item
from medprompt_dspy.support.files import write_whole
from medprompt_dspy.support.outputs import FolderKind, OutputFolder, keep_copy
from medprompt_dspy.support.pictures import pictures_in
from medprompt_dspy.support.programs import find, users_work_in

_READ_BACK = ("settings.json", "records.jsonl", "replies.jsonl", "demos.json", "shown.json", "summary.json")
_PUBLISHED = {
    "run": ["report.html"],
    "ablation": ["report.html"],
    "tuning": ["report.html", "tuning.json", "program.json"],
    "grid": ["report.html", "table.csv", "table.md", "table.tex", "chart.svg", "chart.png"],
}
_COMPARISON_PAGE = b'<p class="kind">Comparison</p>'


def stored_settings(folder: Path) -> dict[str, Any] | None:
    """The contents of `settings.json`, or None if there is none of ours."""
    try:
        stored = json.loads((folder / "settings.json").read_bytes())
    except OSError, ValueError:
        return None
    is_ours = isinstance(stored, dict) and stored.keys() == {"format", "settings"}
    return stored if is_ours and isinstance(stored["settings"], dict) and "data_hash" in stored["settings"] else None


def kind_without_manifest(folder: Path) -> FolderKind | None:
    if stored := stored_settings(folder):
        return "ablation" if "ablation" in stored["settings"] else "tuning" if "tuning" in stored["settings"] else "run"
    has_runs = any(stored_settings(file.parent) for file in folder.glob("*/*/*/settings.json"))
    # A grid that was interrupted has no page yet, but does have its lock.
    if has_runs and (_has_comparison(folder) or (folder / ".lock").exists()):
        return "grid"
    return "comparison" if _has_comparison(folder) else None


def settings_as_today(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Format 1's hashes of the user's code go, since that code is run again instead."""
    settings = stored["settings"]
    if stored["format"] > 1:
        return settings
    settings.pop("code", None)
    settings["reasoning"] = wanted["reasoning"]
    for model in settings["models"]:
        model["options"] = without_secrets(model["options"])
    for part in (settings, *settings["voting"]):
        part |= {name: re.sub("#.*", "", part[name]) for name in ("metric", "ablation", "equal") if part.get(name)}
    for old, new in zip(settings["demos"], wanted["demos"], strict=False):
        if not old["k"]:
            old["embedder"] = new["embedder"]
        if new["compiled_with"].get("own_code"):
            old["pool_hash"] = new["pool_hash"]
            old["compiled_with"] |= {name: new["compiled_with"][name] for name in ("hash", "own_code")}
    return settings


def summary_as_today(summary: dict[str, Any]) -> dict[str, Any]:
    return {"left_out": [], "data": "", "pool": "", "date": None} | summary


def shown_in(written_demos: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """What stands in for `shown.json`. Format 1 kept whole only the demos that a run wrote itself."""
    entries = (pair for pool in written_demos.values() for pair in pool.items())
    return {"questions": [], "demos": {key: entry["demos"] for key, entry in entries if entry["demos"]}}


def convert(folder: OutputFolder, kind: FolderKind, job: Job | None) -> None:
    """List what an earlier release wrote as ours. Nothing says whether its outputs were edited, so copies are kept."""
    stored, records = stored_settings(folder.path), folder.path / "records.jsonl"
    if stored and stored["format"] == 1 and records.exists() and not records.with_suffix(".format1.jsonl").exists():
        shutil.copy(records, records.with_suffix(".format1.jsonl"))
    read_back = [name for name in _READ_BACK if (folder.path / name).is_file()] if stored else []
    outputs = _PUBLISHED["grid" if kind == "comparison" else kind] if stored or _has_comparison(folder.path) else []
    folder.published = [name for name in outputs if (folder.path / name).is_file()]
    if "program.json" in folder.published and users_work_in((folder.path / "program.json").read_bytes()) - {"tuning"}:
        folder.published.remove("program.json")
    folder.files = dict.fromkeys(read_back + folder.published)
    for name in folder.files:
        is_rewritten = name == "summary.json" or (name == records.name and stored and stored["format"] > 1)
        if (name in folder.published or is_rewritten) and (folder.path / name).stat().st_size:
            keep_copy(folder.path / name)
    if job and stored and records.exists():
        _convert_records(records, job)
    folder.claim(kind)
    for name in list(folder.files):
        folder.seal(name)


def _has_comparison(folder: Path) -> bool:
    page = folder / "report.html"
    return page.is_file() and _COMPARISON_PAGE in page.read_bytes()


def _convert_records(file: Path, job: Job) -> None:
    """A record of format 1 has no replies to answer from again. It stays if the settings say all that decided it."""
    pools = [knn.pool for knn in find(job.program, KNNDemos).values()]
    may_stay = is_described(job.program, job.metric) and not any(pool.recipe.get("own_code") for pool in pools)
    pooled = {entry.id: entry.inputs for pool in pools for entry in pool.entries}
    model = ", ".join(dict.fromkeys(lm.model for lm in models_of(job.program) if lm))
    items, lines = {item.id: item for item in job.sample.items}, []
    for line, record in read_lines(file, lambda line: (line, RECORD.validate_json(line))):
        if record.had_every_reply is not None:
            lines.append(line)
        elif may_stay and (item := items.get(record.id)) and not _would_differ_today(record, item, pooled):
            lines.append(RECORD.dump_json(replace(record, usage=priced(model, record.usage), **source_columns(item))))
    write_whole(file, b"".join(line + b"\n" for line in lines))


def _would_differ_today(record: Record, item: Item, pooled: Mapping[str, dict[str, Any]]) -> bool:
    shown = [pooled[demo["id"]] for demo in record.demos]
    saw_a_sibling = any(stem_key(inputs) in item.hidden for inputs in shown)
    # A picture's bytes were embedded as if they were text, so the question may have other demos now.
    embedded_a_picture = bool(shown) and any(map(pictures_in, record.inputs.values()))
    # An empty reply was scored as no answer, and is a fault of the server's now.
    had_an_empty_reply = any(not (ballot.reply.strip() or ballot.truncated) for ballot in record.ballots)
    return saw_a_sibling or embedded_a_picture or had_an_empty_reply or (record.unanswered and not record.ballots)

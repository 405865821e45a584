"""The pool: every training question, its vector, and what came of trying it."""

import base64
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import dspy
import numpy as np
from pydantic import TypeAdapter, ValidationError

from medprompt_dspy.answers.identity import as_text, copy_key, headline
from medprompt_dspy.answers.kinds import kind_for, kind_in, kind_of, same_value
from medprompt_dspy.answers.labels import allowed_values
from medprompt_dspy.answers.options import Lettered, check_question, options_in
from medprompt_dspy.answers.orders import Order
from medprompt_dspy.answers.reading import rationale
from medprompt_dspy.answers.signature import inputs_of
from medprompt_dspy.calls.prices import Usage, total
from medprompt_dspy.errors import located
from medprompt_dspy.support.digests import digest, jsonable
from medprompt_dspy.support.pictures import is_picture_field, packed, pictures_in, unpacked
from medprompt_dspy.support.programs import question_in
from medprompt_dspy.support.text import one_line, shorten

if TYPE_CHECKING:
    import pandas as pd

Status = Literal["kept", "wrong", "unreadable", "refused", "failed", "untried", "removed"]
_ROWS_A_BLOCK = 4096


@dataclass(frozen=True, slots=True)
class Entry:
    id: str
    inputs: dict[str, Any]
    labels: dict[str, Any]
    status: Status = "untried"
    demos: dict[str, dict[str, Any]] = field(default_factory=dict)  # By predictor, as the model saw and wrote them.
    usage: Usage = Usage()  # noqa: RUF009  (frozen)
    forced: bool = False
    source: Literal["model", "column", "edited", "user"] = "model"  # Of the rationale. A user's is a whole example.
    reply: str = ""  # Of a question that gave no demo: the last reply, and the order that it was shown.
    order: Order | None = None

    def in_order(self, order: Order | None) -> dict[str, Any]:
        """The inputs and labels, with the options in this order."""
        values = {**self.inputs, **self.labels}
        if order and (options := options_in(values)) and len(order) == len(options) and "answer" in values:
            places, key = tuple(map(order.index, range(len(order)))), values["answer"]
            values |= {"options": [options[i] for i in order], "answer": kind_of(values, key).mapped(key, places)}
        return values


def entry_of(example: dspy.Example, program: dspy.Module, label_names: Collection[str | None]) -> Entry:
    """Only inputs and labels enter an entry, so no model and no saved file sees an example's other columns."""
    inputs = question_in(program, inputs_of(example))
    check_question(inputs)
    labels = {name: example[name] for name in example if name in label_names and name not in inputs}
    if options_in(inputs):
        label = label_of(example, "answer")
        labels["answer"] = kind_in(program, inputs, label).key(label)
    return Entry(copy_key(inputs), jsonable(inputs), jsonable(labels))


def as_demo(signature: type[dspy.Signature], values: dict[str, Any]) -> dict[str, Any]:
    pictures = [name for name, value in values.items() if is_picture_field(name, value)]
    return {name: values[name] for name in (*signature.fields, *pictures) if name in values}


def given(
    entry: Entry, slot: str, signature: type[dspy.Signature], reasoning: Any, order: Order | None = None
) -> Entry:
    """The entry with the example itself as its demo. It stays as it is if it needs a rationale and has none."""
    demo = as_demo(signature, entry.in_order(order))
    if demo.keys().isdisjoint(entry.labels):
        raise ValueError(f"The training example {shorten(headline(entry.inputs))!r} has no label.")
    with located(f"The training example {shorten(headline(entry.inputs))!r}"):
        _require_allowed(signature, entry)
    if "reasoning" not in signature.output_fields:
        return replace(entry, status="kept", demos={slot: demo})
    if not (isinstance(reasoning, str) and (reasoning := rationale(reasoning, options_in(demo) or ()))):
        return entry
    return replace(entry, status="kept", demos={slot: {**demo, "reasoning": reasoning}}, source="column")


def _require_allowed(signature: type[dspy.Signature], entry: Entry) -> None:
    """A demo with a label that no reply may give would teach the model to give it."""
    if options_in(entry.inputs) and "answer" in entry.labels:
        kind_for(signature, entry.inputs).key(entry.labels["answer"])
        return
    for name in signature.output_fields.keys() & entry.labels.keys():
        annotation, label = signature.output_fields[name].annotation, entry.labels[name]
        allowed = [*allowed_values(annotation), *getattr(annotation, "__members__", ())]
        if allowed and not any(same_value(value, label) for value in allowed):
            raise ValueError(f"its {name} {label!r} is none of {shorten(allowed_values(annotation), 200)}.")


def label_of(example: dspy.Example, field: str) -> Any:
    if field not in example and "options" in example:
        field = "answer"
    if field not in example:
        advice = "" if field == "answer" else " To vote on another output, pass field=."
        raise ValueError(f"An example has no label {field!r} to check against, only {list(example)}.{advice}")
    return example[field]


ENTRIES = TypeAdapter(tuple[Entry, ...])


@dataclass(frozen=True)
class CompileReport:
    """What became of the training questions.

    Attributes:
        repeated, conflicting: The copies of another question, and those whose copies' keys disagree.
        given, unreasoned, forced: Of those kept, how many have your rationale, have none, or had their answer forced.
    """

    kept: int
    wrong: int
    unreadable: int
    repeated: int
    conflicting: tuple[str, ...]
    refused: int
    failed: int
    untried: int
    removed: int
    forced: int
    given: int
    unreasoned: int
    usage: Usage

    def __str__(self) -> str:
        text = f"{self.kept:,} kept, {self.wrong:,} wrong, {self.unreadable:,} unreadable, {self.repeated:,} repeated"
        others = {
            "left out because their copies' keys conflict": len(self.conflicting),
            "refused by the provider as too long or by its filter": self.refused,
            "whose calls kept failing": self.failed,
            "not needed so far": self.untried,
            "removed": self.removed,
            "of those kept had their answer forced": self.forced,
            "of those kept have a rationale of yours": self.given,
            "of those kept hold no reasoning, because the model gave none": self.unreasoned,
        }
        return text + "".join(f", {count:,} {what}" for what, count in others.items() if count)


@dataclass(frozen=True, eq=False, repr=False)
class Pool:
    """Never changed in place, so copies of a program share one. Its length is the number of usable demos."""

    entries: tuple[Entry, ...] = ()
    vectors: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    embedder: dict[str, Any] = field(default_factory=dict)
    embedded_fields: list[str] | None = None
    recipe: dict[str, Any] = field(default_factory=dict)  # How the demos were written; information, never a route.
    on_demand: bool = False
    repeated: int = 0
    conflicting: tuple[str, ...] = ()
    # Never saved: the writer, which tries more entries, holds models, and the examples hold their other columns.
    writer: Callable[..., Any] | None = None
    examples: dict[str, Any] = field(default_factory=dict)  # By entry.
    max_cost: float | None = None  # The teleprompter's own cap, for the work that it left to a run.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)} | {
            "writer": None,
            "examples": {},
        }

    def __len__(self) -> int:
        return self._counts["kept"]

    def __repr__(self) -> str:
        return f"Pool({self.report})"

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(entry.status for entry in self.entries)

    @property
    def is_embedded(self) -> bool:
        """A pool that is stocked for a run is embedded only under that run's budget."""
        return len(self.vectors) == len(self.entries)

    @property
    def has_edits(self) -> bool:
        return any(entry.source in ("user", "edited") or entry.status == "removed" for entry in self.entries)

    @property
    def has_untried(self) -> bool:
        return bool(self._counts["untried"])

    @cached_property
    def slots(self) -> frozenset[str]:
        """The predictors that have any demo."""
        return frozenset(slot for entry in self.entries for slot in entry.demos)

    @cached_property
    def has_reasoning(self) -> bool:
        """Whether it was compiled to reason. A few demos of the user's don't decide that."""
        kept = [entry for entry in self.entries if entry.demos]
        compiled = [entry for entry in kept if entry.source in ("model", "column")] or kept
        return self.has_untried or any("reasoning" in demo for entry in compiled for demo in entry.demos.values())

    @cached_property
    def report(self) -> CompileReport:
        return CompileReport(
            **{status: self._counts[status] for status in get_args(Status)},
            repeated=self.repeated,
            conflicting=self.conflicting,
            forced=sum(entry.forced for entry in self.entries if entry.status == "kept"),
            given=sum(entry.source != "model" for entry in self.entries if entry.status == "kept"),
            unreasoned=sum(any(demo.get("reasoning") == "" for demo in entry.demos.values()) for entry in self.entries),
            usage=total(entry.usage for entry in self.entries if entry.usage.calls),
        )

    @cached_property
    def fingerprint(self) -> str:
        """Changes with what the pool would show. Extending an on-demand pool doesn't change that."""
        contents = [
            (
                entry.id,
                entry.labels,
                entry.status == "removed",
                None if self.on_demand and entry.source == "model" else entry.demos,
            )
            for entry in self.entries
        ]
        recipe = self.recipe if self.on_demand else None
        # Rounded, since another machine computes slightly different vectors.
        probe = [round(value, 2) + 0.0 for value in self.embedder.get("probe") or ()]
        return digest(contents, recipe, probe or self.embedder.get("name"), self.embedded_fields)

    def updated(self, tried: Mapping[str, Entry]) -> Self:
        """With these outcomes for entries that were untried."""
        entries = (tried.get(entry.id, entry) if entry.status == "untried" else entry for entry in self.entries)
        return replace(self, entries=tuple(entries)) if tried else self

    def still_holds(self, entry: Entry) -> bool:
        """Whether an earlier outcome of this recipe may be taken as it is. The user's own code is run again."""
        return not self.recipe.get("own_code") or entry.status not in ("kept", "wrong", "unreadable")

    def tried(self) -> dict[str, Entry]:
        return {entry.id: entry for entry in self.entries if entry.status != "untried"}

    def left_out(self) -> list[str]:
        """The questions that the provider refused or kept failing on, each with which it was."""
        return [
            f"{entry.status}: {shorten(headline(entry.inputs))}"
            for entry in self.entries
            if entry.status in ("refused", "failed")
        ]

    def entry(self, id: str) -> Entry:
        if id not in self._rows:
            raise ValueError(f"The pool has no demo with the id {id!r}: see the ids in pool.to_pandas().")
        return self.entries[self._rows[id]]

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {entry.id: row for row, entry in enumerate(self.entries)}

    def including(self, entries: list[Entry], vectors: np.ndarray) -> Self:
        """With these entries, each in the place of any with its id, or else at the end."""
        merged = {entry.id: (entry, vector) for entry, vector in zip(self.entries, self.vectors, strict=True)}
        merged |= {entry.id: (entry, vector) for entry, vector in zip(entries, vectors, strict=True)}
        if not merged:
            return self
        return replace(
            self,
            entries=tuple(entry for entry, _ in merged.values()),
            vectors=np.stack([vector for _, vector in merged.values()]),
        )

    def without(self, *ids: str) -> Self:
        gone = {self.entry(id).id for id in ids}
        entries = (replace(entry, status="removed", demos={}) if entry.id in gone else entry for entry in self.entries)
        return replace(self, entries=tuple(entries))

    def to_pandas(self, *, everything: bool = False) -> "pd.DataFrame":
        """One row a demo. With `everything`, the questions that gave none are listed too, with their replies."""
        import pandas as pd

        rows: list[dict[str, Any]] = []
        for entry in self.entries:
            shown = entry.demos or ({"": {**entry.in_order(entry.order), "reply": entry.reply}} if everything else {})
            for slot, demo in shown.items():
                cells = {
                    name: as_text(value or None) if is_picture_field(name, value) else value
                    for name, value in demo.items()
                }
                options = {"options": str(Lettered(demo["options"]))} if isinstance(demo.get("options"), list) else {}
                rows.append({**cells, **options, "id": entry.id, "status": entry.status, "predictor": slot})
        table = pd.DataFrame(rows, columns=None if rows else ["id", "status"]).set_index("id")
        idle = [name for name in table if all(row.get(name) in ("", None) for row in rows)]
        if len(self.slots) < 2:
            idle.append("predictor")
        if not everything:
            idle.append("status")
        return table.drop(columns=idle, errors="ignore")

    def _repr_html_(self) -> str:
        table = self.to_pandas().map(one_line).to_html(max_rows=10, classes="tex2jax_ignore mathjax_ignore")
        return f"<p>{self.report}</p>{table}"

    def dump(self) -> dict[str, Any]:
        vectors = np.ascontiguousarray(self.vectors, dtype="<f4")
        blocks = (vectors[start : start + _ROWS_A_BLOCK] for start in range(0, len(vectors), _ROWS_A_BLOCK))
        entries, pictures = ENTRIES.dump_python(self.entries, mode="json", exclude_defaults=True), dict[str, str]()
        has_pictures = any(
            pictures_in(value) for entry in self.entries for name, value in entry.inputs.items() if name != "options"
        )
        return {
            "embedder": self.embedder,
            "embedded_fields": self.embedded_fields,
            "recipe": self.recipe,
            "on_demand": self.on_demand,
            "repeated": self.repeated,
            "conflicting": list(self.conflicting),
            "entries": packed(entries, pictures) if has_pictures else entries,
            "pictures": pictures,
            "dimensions": vectors.shape[1],
            "checksum": zlib.crc32(vectors.data),
            "vectors": [base64.b64encode(block.tobytes()).decode() for block in blocks],
        }

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        try:
            entries = ENTRIES.validate_python(
                unpacked(saved["entries"], saved["pictures"]) if saved.get("pictures") else saved["entries"]
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(f"entry {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from error
        raw = bytearray()
        for block in saved["vectors"]:
            raw += base64.b64decode(block)
        if len(raw) != len(entries) * saved["dimensions"] * 4 or zlib.crc32(raw) != saved["checksum"]:
            raise ValueError("its vectors don't match its demos or their checksum.")
        return cls(
            entries,
            np.frombuffer(raw, "<f4").reshape(len(entries), saved["dimensions"]),
            conflicting=tuple(saved["conflicting"]),
            **{name: saved[name] for name in ("embedder", "embedded_fields", "recipe", "on_demand", "repeated")},
        )

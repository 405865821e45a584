"""`KNNDemos`: the nearest demos for each input."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import dspy
from pydantic import Field, InstanceOf

from medprompt_dspy.answers.identity import as_text, headline, search_text, stem_key
from medprompt_dspy.answers.options import check_question
from medprompt_dspy.answers.signature import answer_fields
from medprompt_dspy.calls.context import ALLOWANCE, DEMOS, HIDDEN, LOOKUPS, Transcript
from medprompt_dspy.concurrency import ASYNC
from medprompt_dspy.dspy_compat import with_fields
from medprompt_dspy.errors import EmbedderError, PoolError
from medprompt_dspy.prompts.predictor import Reasoner, ScopedPredict, adopt
from medprompt_dspy.retrieval.embedding import EmbedderLike, Embedding
from medprompt_dspy.retrieval.lookup import Lookup, Sent, Walk, demos_sent, walk
from medprompt_dspy.retrieval.pool import Pool, entry_of, given
from medprompt_dspy.support.limits import MAX_K
from medprompt_dspy.support.programs import Wrapper, find, question_in
from medprompt_dspy.support.state import Setting, State
from medprompt_dspy.support.text import shorten


class Retrieval(State):
    section = "demos"

    k: int = Field(ge=0, le=MAX_K)
    fields: list[str] | None = Field(min_length=1, strict=False)
    embedding: Embedding
    pool: InstanceOf[Pool] = Field(default_factory=Pool)

    def describe(self) -> dict[str, Any]:
        pool = self.pool if self.pool.is_embedded else replace(self.pool, embedder=self.embedding.identity())
        return {
            "k": self.k,
            "fields": self.fields,
            "embedder": self.embedding.name,
            "pool_questions": len(self.pool.entries),
            "pool_hash": pool.fingerprint,
            "compiled_with": self.pool.recipe,
        }

    def dump(self) -> dict[str, Any]:
        return {"k": self.k, "fields": self.fields, "pool": self.pool.dump()}

    def restore(self, saved: dict[str, Any]) -> None:
        self.k, self.fields, self.pool = saved["k"], saved["fields"], Pool.restore(saved["pool"])
        if self.pool.entries:
            self.embedding.require_same_as(self.pool.embedder)


class KNNDemos(Wrapper):
    """Give each predictor inside `module` its k nearest demos for this input.

    `BootstrapVerifiedCoT` fills the pool. `module` is copied, never changed.

    Args:
        module: A predictor or any DSPy program.
        k: Demos a predictor. Zero needs no pool.
        embedder: A `dspy.Embedder`, a hosted name such as "openai/text-embedding-3-small", "local/NAME" for a
            sentence model from the hub, or a callable from a list of texts to an array.
            The default runs locally, with no key.
        fields: The inputs that are embedded; by default, all.

    Example:
        >>> student = mp.KNNDemos(dspy.ChainOfThought("text -> intent"), k=3)
        >>> program = mp.BootstrapVerifiedCoT().compile(student, trainset=train)
        >>> program(text="My card hasn't come").demos
    """

    k = Setting[int]("retrieval.k")
    fields = Setting[list[str] | None]("retrieval.fields")
    pool = Setting[Pool]("retrieval.pool")
    embedding = Setting[Embedding]("retrieval.embedding")

    def __init__(
        self, module: dspy.Module, *, k: int = 5, embedder: EmbedderLike = None, fields: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        names = [fields] if isinstance(fields, str) else None if fields is None else list(fields)
        self.retrieval = Retrieval(k=k, fields=names, embedding=Embedding(embedder))
        self.module = adopt(module)
        for name, predictor in self.own_predictors().items():
            predictor.slot = name

    def forward(self, *positional: Any, **inputs: Any) -> Any:
        lookup, transcript = self.look_up(question_in(self, inputs, positional)), Transcript()
        with dspy.context(**DEMOS.to(lookup), **transcript.listening()):
            return _with_demos(self.module(**inputs), transcript.of(Sent))

    async def aforward(self, *positional: Any, **inputs: Any) -> Any:
        lookup, transcript = await ASYNC.run(self.look_up, question_in(self, inputs, positional)), Transcript()
        with dspy.context(**DEMOS.to(lookup), **transcript.listening()):
            return _with_demos(await ASYNC.call(self.module, **inputs), transcript.of(Sent))

    def __repr__(self) -> str:
        return f"KNNDemos(k={self.k}, pool={len(self.pool):,} demos, {self.module!r})"

    @property
    def embedder(self) -> EmbedderLike:
        return self.embedding.embedder

    @embedder.setter
    def embedder(self, embedder: EmbedderLike) -> None:
        self.embedding = Embedding(embedder)

    def neighbours(self, **inputs: Any) -> list[dspy.Example]:
        """The demos that these inputs would get, nearest last, with no model call. Untried ones have a `status`."""
        found = self._walk(question_in(self, inputs), self.k)
        every = (neighbour.example for some in (*found.demos.values(), found.untried) for neighbour in some)
        return sorted(every, key=lambda demo: demo.similarity)

    def own_predictors(self) -> dict[str, ScopedPredict]:
        """The predictors that this supplies: those not inside another `KNNDemos`."""
        inner = find(self.module, KNNDemos).values()
        taken = {id(predictor) for knn in inner for predictor in find(knn, ScopedPredict).values()}
        return {name: own for name, own in find(self.module, ScopedPredict).items() if id(own) not in taken}

    def remove_demos(self, *ids: str) -> None:
        """Take demos out of the pool, by the ids in `pool.to_pandas()`. Compiling this program again keeps them out."""
        self.pool = self.pool.without(*ids)

    def add_demos(self, examples: Iterable[dspy.Example], *, rationales: str = "reasoning") -> None:
        """Add worked examples as they are, at no call. Compiling this program again keeps them.

        Args:
            examples: Labelled examples. One that is in the pool already takes its place.
            rationales: The field that holds each one's reasoning, if the program reasons.
        """
        (slot, signature), entries, sources = self.lone_predictor(), {}, {}
        for example in examples:
            entry = entry_of(example, self, answer_fields(signature))
            entries[entry.id] = replace(given(entry, slot, signature, example.get(rationales)), source="user")
            sources[entry.id] = example
            if not entries[entry.id].demos:
                raise ValueError(f"The example {shorten(headline(entry.inputs))!r} has no {rationales!r}.")
        if self.pool.entries:
            self.embedding.require_same_as(self.pool.embedder)
        pool = self.pool if self.pool.entries else Pool(embedder=self.embedding.identity(), embedded_fields=self.fields)
        vectors = self.embedding([self.search_text(entry.inputs) for entry in entries.values()])
        self.pool = replace(pool.including(list(entries.values()), vectors), examples=pool.examples | sources)

    def edit_demo(self, id: str, *, reasoning: str) -> None:
        """Give a question your own rationale, written for the options as `pool.to_pandas()` shows them."""
        (slot, signature), entry = self.lone_predictor(), self.pool.entry(id)
        if "reasoning" not in signature.output_fields:
            raise ValueError("edit_demo needs a program that reasons.")
        mine = given(replace(entry, demos={}), slot, signature, reasoning, entry.order).demos.get(slot)
        if not mine:
            raise ValueError(f"edit_demo needs reasoning, and {reasoning!r} has none. It can't change the answer.")
        demo = {**mine, **entry.demos.get(slot, {}), "reasoning": mine["reasoning"]}
        source: Any = "user" if entry.source == "user" else "edited"
        edited = replace(entry, status="kept", demos={slot: demo}, source=source, forced=False, reply="")
        self.pool = self.pool.including([edited], self.pool.vectors[[self.pool.entries.index(entry)]])

    def lone_predictor(self) -> tuple[str, type[dspy.Signature]]:
        """The name and signature of its one predictor."""
        if len(self.own_predictors()) != 1:
            raise ValueError("Your own demos need a KNNDemos around a single predictor, as in mp.Medprompt.")
        ((slot, predictor),) = self.own_predictors().items()
        return slot, predictor.signature

    def search_text(self, inputs: dict[str, Any]) -> str:
        fields = self.fields
        if missing := [name for name in fields or () if name not in inputs and name != "context"]:
            raise ValueError(f"fields names {missing[0]!r}, but the inputs are {sorted(inputs)}.")
        return search_text(inputs, fields) or "-"

    def pool_texts(self) -> list[str]:
        """Only a demo must have every embedded field: a run that went wrong may never have reached this part."""
        blanks = dict.fromkeys(self.fields or (), "-") if any(self.pool.slots) else {}
        return [self.search_text(entry.inputs if entry.demos else blanks | entry.inputs) for entry in self.pool.entries]

    def look_up(self, inputs: dict[str, Any]) -> Lookup:
        """This input's demos. The ballots of one question share one look-up."""
        check_question(inputs)
        shared, k = LOOKUPS.get(), min(self.k, ALLOWANCE.get().most_demos)
        if shared is None or not k:
            return self._search(inputs, k)
        mine: Future[Lookup] = Future()
        texts = (frozenset(value) if name == "options" else as_text(value) for name, value in inputs.items())
        first = shared.setdefault((id(self), k, *inputs, *texts), mine)
        if first is mine:
            try:
                mine.set_result(self._search(inputs, k))
            except BaseException as error:
                mine.set_exception(error)
        return first.result()

    def require_pool(self) -> None:
        pool = self.pool
        if self.k and not pool and not pool.has_untried:
            raise PoolError(
                "The pool is empty: compile the program with BootstrapVerifiedCoT, load a saved one, or pass k=0."
            )
        if self.k and pool.embedded_fields != self.fields:
            raise EmbedderError(f"The pool embedded the fields {pool.embedded_fields or 'all'}: compile again.")
        if self.k and isinstance(self.module, Reasoner) and self.module.reasoning and not pool.has_reasoning:
            raise PoolError("The pool was compiled with reasoning=False, so its demos hold none: compile again.")
        if self.k and pool.is_embedded:
            self.embedding.require_same_as(pool.embedder)

    def _walk(self, inputs: dict[str, Any], k: int) -> Walk:
        if not k:
            return Walk({}, [], [])
        self.require_pool()
        query = self.embedding([self.search_text(inputs)])[0]
        return walk(self.pool, query, k, {stem_key(inputs), *HIDDEN.get()})

    def _search(self, inputs: dict[str, Any], k: int) -> Lookup:
        found = self._walk(inputs, k)
        if found.untried:
            raise PoolError(
                "The pool was compiled for other inputs or a smaller k, and an untried question is nearer than its "
                "demos. Extend it: compile this program again with these inputs in for_inputs, or use mp.evaluate."
            )
        if k and not any(found.demos.values()):
            raise PoolError("The pool holds no demo but this question itself: compile on more questions, or pass k=0.")
        return Lookup(self, inputs, k, found)


def pools_in(program: dspy.Module) -> list[Pool]:
    """The pools that the program draws demos from."""
    return [knn.pool for knn in find(program, KNNDemos).values() if knn.k]


def _with_demos(prediction: Any, sent: list[Sent]) -> Any:
    if not isinstance(prediction, dspy.Prediction) or prediction.get("demos"):
        return prediction
    # The trace holds the original, and optimizers make demos of every field in it.
    return with_fields(prediction, demos=demos_sent(sent))

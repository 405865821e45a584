import dspy
import numpy as np
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault
from medprompt_dspy.errors import EmbedderError, PoolError
from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.retrieval.lookup import ranked
from tests.conftest import KEY
from tests.simulated import ASKED, bank, compiled, knows, medprompt, question, words


def test_the_nearest_demo_comes_last_and_demos_shows_what_was_sent(server):
    server.model = knows
    demos = compiled()(**ASKED).demos
    assert [demo.similarity for demo in demos] == sorted(demo.similarity for demo in demos)
    assert all("heart" in demo.question for demo in demos[-3:])
    assert all(demo.question in turn for demo, turn in zip(demos, server.calls[-1].turns[:-1:2], strict=True))


def test_ballots_share_one_order_free_look_up(server):
    seen = []
    program = compiled(medprompt(embedder=lambda texts: (seen.extend(texts), words(texts))[1]))
    seen.clear()
    program(**ASKED)
    program(options=ASKED["options"][::-1], question=ASKED["question"], context="")
    assert len(seen) == 2 and seen[0] == seen[1] and "decoy one 1000" in seen[0]


def test_fields_names_what_is_embedded(server):
    seen = []
    compiled(medprompt(fields=["question"], embedder=lambda texts: (seen.extend(texts), words(texts))[1]), bank(2))
    assert seen[-1] == question(1).question
    with pytest.raises(ValueError, match="fields names 'qeustion'"):
        compiled(medprompt(fields=["qeustion"]))


def test_a_question_is_never_its_own_demo(server):
    server.model = knows
    program, own = compiled(), question(3).question
    disguised = program(question=f"  {own.upper().replace(' ', '  ')}", options=["true x", "y"])
    assert own not in [demo.question for demo in disguised.demos]
    assert own in [demo.question for demo in program(question=own, options=["true x", "y"], context="New").demos]


def test_an_empty_pool_is_an_error_and_k_zero_is_not(server):
    with pytest.raises(PoolError, match=r"compile.*load.*k=0"):
        medprompt()(**ASKED)
    assert not server.calls
    assert medprompt(k=0)(**ASKED).demos == []


@pytest.mark.parametrize("code", ["context_length_exceeded", None])
def test_on_overflow_the_farthest_demos_go_first(server, code):
    server.model = knows
    program = compiled(medprompt(stop_early=False))
    nearest, room = program(**ASKED).demos, 2

    def short_context(call):
        if len(call.turns) > 2 * room + 1:
            raise Fault(400, "the request exceeds the available context size", code)
        return knows(call)

    server.model = short_context
    assert program(**ASKED).demos == nearest[-2:]
    room = 0
    with pytest.raises(dspy.ContextWindowExceededError, match="Not even one demo fits"):
        program(**ASKED)


@pytest.mark.parametrize("rows", [500, 70_000])
def test_ranking_is_exact_and_ties_break_stably(rows):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((50, 64), dtype=np.float32)[rng.integers(50, size=rows)] / 8
    expected = np.argsort(-np.vecdot(vectors, vectors[0]), kind="stable")
    assert [row for row, _ in ranked(vectors, vectors[0])] == expected.tolist()


@pytest.mark.parametrize(
    ("embedder", "cause"),
    [
        (lambda texts: np.ones(len(texts)), "shape"),
        (lambda texts: np.ones((len(texts) + 1, 3)), "shape"),
        (lambda texts: [[1.0] * len(text) for text in texts], "shape"),
        (lambda texts: np.full((len(texts), 3), np.nan), "NaN"),
        (lambda texts: np.zeros((len(texts), 3)), "zeros"),
    ],
)
def test_a_broken_embedder_is_named_before_any_call(server, embedder, cause):
    with pytest.raises(EmbedderError, match=cause):
        compiled(medprompt(embedder=embedder))
    assert not server.calls


def test_hosted_embeddings_are_cached_on_disk_by_text_and_model(server, disk_cache, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    first = Embedding("openai/one")(["x", "y"])
    assert (Embedding("openai/one")(["z", "y"])[1] == first[1]).all()
    Embedding("openai/two")(["y"])
    assert server.embedded == ["x", "y", "z", "y"]


def test_two_callables_with_one_source_do_not_share_vectors():
    def constant(vector):
        return dspy.Embedder(lambda texts: [vector] * len(texts))

    assert [Embedding(constant(each))(["x"]).tolist() for each in ([1, 0], [0, 1])] == [[[1, 0]], [[0, 1]]]


@pytest.mark.real
def test_the_default_embedder_ignores_its_batch_and_reads_to_the_end():
    embed, history = Embedding(None), "A 60-year-old man has had a cough for two weeks. " * 80
    texts = [history + "Which antibiotic is best?", history + "Which nerve is injured?", "Short."]
    together = embed(texts)
    assert all((embed([text])[0] == vector).all() for text, vector in zip(texts, together, strict=True))
    drug = embed(["antibiotic choice"])[0]
    assert together[0] @ drug > together[1] @ drug


@pytest.mark.real
def test_the_default_embedder_finds_the_related_question(server):
    program = compiled(mp.Medprompt(reasoning=False), mp.load_questions("samples", split="train"))
    assert "opioid overdose" in program(**mp.load_questions("samples")[0].inputs()).demos[-1].question


def test_per_call_settings_and_ignored_inputs_are_no_part_of_the_question(server):
    server.model, seen = knows, []
    train = [each.copy(id=number).with_inputs("question", "options", "id") for number, each in enumerate(bank(8))]
    with pytest.warns(UserWarning, match="ignores"):
        program = compiled(medprompt(embedder=lambda texts: (seen.extend(texts), words(texts))[1]), train)
    demos = program(**question(3).inputs(), config={"api_key": KEY}).demos
    assert question(3).question not in [demo.question for demo in demos] and KEY not in "".join(seen)


@pytest.mark.real
def test_text_that_the_default_embedder_cannot_read_is_refused_before_paying(server):
    def asking(text):
        return dspy.Example(question=text, options=["ตับ", "ม้าม"], answer="A").with_inputs("question", "options")

    thai, english = asking("อวัยวะใดสร้างน้ำดี"), asking("Which organ makes bile, at 10 µg a day? 😀")
    with pytest.raises(mp.EmbedderError, match="multilingual"):
        compiled(mp.Medprompt(), [thai, *bank(2)])
    assert not server.calls
    program = compiled(mp.Medprompt(k=1, reasoning=False), [english, *bank(2)])
    with pytest.raises(mp.EmbedderError, match="multilingual"):
        mp.evaluate(program, [*bank(20, 100), thai], num_threads=1, progress=False)
    with pytest.raises(mp.EmbedderError, match="multilingual"):
        program(**thai.inputs())
    assert not server.calls

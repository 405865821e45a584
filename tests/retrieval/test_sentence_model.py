"""`embedder="local/NAME"`. The questions are model-written."""

import pickle
import sys

import dspy
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

import medprompt_dspy as mp
from medprompt_dspy.errors import EmbedderError
from medprompt_dspy.retrieval import embedders
from medprompt_dspy.retrieval.embedding import Embedding

MULTILINGUAL = "local/sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ASKED_TWICE = [
    ("¿Qué órgano produce la bilis?", "¿Dónde se fabrica el líquido que emulsiona las grasas?"),
    ("¿Cuál es el hueso más largo del cuerpo?", "¿Qué pieza del esqueleto tiene mayor longitud?"),
    ("¿Qué hormona baja el azúcar en la sangre?", "¿Qué se inyecta a un diabético con la glucosa alta?"),
    ("¿Qué insecto transmite el paludismo?", "¿La picadura de qué mosquito contagia la malaria?"),
    ("¿Cuántas semanas dura un embarazo?", "¿Cuál es la duración normal de la gestación?"),
    ("¿Qué prueba confirma un infarto de miocardio?", "¿Cómo se diagnostica un ataque al corazón?"),
]


def save_small(folder, seed=0):
    """A model with random weights that pools its first token and reads 12 tokens."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "肝", "骨"]
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(pieces), initializer_range=0.5, **sizes)
    transformers.BertModel(config).save_pretrained("bert")
    transformers.BertTokenizer(vocab={piece: token for token, piece in enumerate(pieces)}).save_pretrained("bert")
    model = SentenceTransformer(modules=[Transformer("bert", max_seq_length=12), Pooling(16, "cls")])
    model.save(folder, create_model_card=False)
    return model


def test_a_folder_is_pooled_as_its_files_say_and_is_never_hosted():
    expected = save_small("small").encode(["a b", "c"], normalize_embeddings=True)
    for embedder in ("local/small", dspy.Embedder("local/small")):
        embedding = pickle.loads(pickle.dumps(Embedding(embedder)))
        assert not embedding.is_hosted and embedding(["a b", "c"]) == pytest.approx(expected, abs=1e-5)
    assert [Embedding(each).is_hosted for each in (None, len, dspy.Embedder(len), "openai/x")] == [0, 0, 0, 1]


@pytest.mark.parametrize(("start", "ends"), [("a b " * 30, "ac"), ("肝" * 60, "肝骨")])
def test_the_end_of_a_long_text_counts(start, ends):
    save_small("small")
    first, second = Embedding("local/small")([start + end for end in ends])
    assert np.abs(first - second).max() > 1e-3


def test_vectors_are_cached_until_the_folder_is_trained_again(disk_cache, monkeypatch):
    save_small("small")
    before = Embedding("local/small")
    vectors, identity = before(["a b"]), before.identity()
    with monkeypatch.context() as patch:
        patch.delattr(embedders, "_load")
        assert (Embedding("local/small")(["a b"]) == vectors).all()
    save_small("small", seed=1)
    assert not np.allclose(Embedding("local/small")(["a b"]), vectors)
    with pytest.raises(EmbedderError, match="vectors differ"):
        Embedding("local/small").require_same_as(identity)


def test_a_folder_without_a_model_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    with pytest.raises(EmbedderError, match="can't be loaded"):
        Embedding(f"local/{tmp_path}")(["a"])
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ImportError, match="`local` extra"):
        mp.Medprompt(embedder=MULTILINGUAL)


@pytest.mark.real
def test_a_multilingual_model_matches_more_spanish_paraphrases_than_the_default():
    def matched(embedder):
        pool, asked = map(Embedding(embedder), zip(*ASKED_TWICE, strict=True))
        return int(((asked @ pool.T).argmax(axis=1) == np.arange(len(pool))).sum())

    assert matched(MULTILINGUAL) >= max(len(ASKED_TWICE) - 1, matched(None) + 1)

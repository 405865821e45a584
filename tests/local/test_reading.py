"""The readers and the scheduler against plain forward passes."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import medprompt_dspy as mp
from medprompt_dspy.local import precision
from medprompt_dspy.local.batches import Batches
from medprompt_dspy.local.scheduler import Read, Scheduler
from medprompt_dspy.local.trees import Forest, can_grow_trees
from tests.local.test_engine import Small, direct, next_after, scores

CPU = torch.device("cpu")
KINDS = {
    "llama": {},
    "window": {"config": transformers.MistralConfig, "sliding_window": 8},
    "mixed windows": {
        "config": transformers.Gemma3TextConfig,
        "sliding_window": 8,
        "head_dim": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "layers without positions": {"config": transformers.SmolLM3Config, "no_rope_layers": [1, 0], "pad_token_id": 0},
    "convolution": {"config": transformers.Lfm2Config, "layer_types": ["conv", "full_attention"]},
}


def reader_of(small, max_bytes=2**30):
    network = transformers.AutoModelForCausalLM.from_pretrained(small.folder)
    return Forest(network, max_bytes) if can_grow_trees(network) else Batches(network)


def related_prompts(count):
    """Of many lengths, some beyond one pass, and with long, short and no common starts."""
    rng = random.Random(0)
    stems = [[rng.randrange(1, 200) for _ in range(length)] for length in (1, 30, 300, 600)]
    return [rng.choice(stems) + [rng.randrange(1, 4) for _ in range(rng.choice([0, 3, 200]))] for _ in range(count)]


def continued(prompt, steps):
    rows = []
    for step in range(steps):
        rows += yield [prompt + [7] * step]
    return torch.stack(rows)


@pytest.mark.parametrize(("kind", "max_bytes"), [*((kind, 2**30) for kind in KINDS), ("llama", 0)])
def test_whatever_is_read_together_has_the_scores_of_a_plain_pass(tmp_path, kind, max_bytes):
    small, prompts = Small(tmp_path, **KINDS[kind]), related_prompts(20)
    reader = reader_of(small, max_bytes)
    assert isinstance(reader, Batches) == (kind == "convolution")
    scheduler, lengths = Scheduler(reader), [1 + number % 4 for number in range(len(prompts))]
    with ThreadPoolExecutor(12) as threads:
        found = list(threads.map(scheduler.run, map(continued, prompts, lengths, strict=True)))
    for prompt, steps, (rows, _) in zip(prompts, lengths, found, strict=True):
        with torch.inference_mode():
            plain = small.network(torch.tensor([prompt + [7] * (steps - 1)])).logits[0, -steps:].log_softmax(-1)
        torch.testing.assert_close(rows, plain, atol=2e-3, rtol=0)


@torch.inference_mode()
def test_a_shared_start_is_held_once_and_memory_is_kept_to_its_limit(tmp_path):
    forest, stem = reader_of(Small(tmp_path)), [5] * 300
    reads = forest.read([[*stem, last] for last in range(5)])
    assert [read.known for read in reads] == [0, 300, 300, 300, 300] and [tree.size for tree in forest.trees] == [305]
    forest.max_bytes = 1_000 * forest.trees[0].bytes_a_slot
    for first in range(10, 20):
        forest.read([[first] * 300])
    storages = [held.untyped_storage() for tree in forest.trees for pair in tree.layers.values() for held in pair]
    blocks = {storage.data_ptr(): storage.nbytes() for storage in storages}
    assert len(blocks) == len(forest.trees) and forest.max_bytes / 2 < sum(blocks.values()) <= forest.max_bytes
    assert [forest.read([[first] * 300])[0].known for first in (19, 10)] == [299, 0]


class Counting:
    def __init__(self):
        self.passes, self.started, self.go_on = [], threading.Event(), threading.Event()

    def read(self, sequences):
        self.started.set()
        self.go_on.wait()
        if [0] in sequences:
            raise MemoryError("full")
        self.passes.append([tokens[0] for tokens in sequences])
        return [Read(torch.zeros(1), 0) for _ in sequences]

    def forget(self):
        self.passes.clear()


def test_a_reply_joins_the_others_at_once_and_leaves_when_it_ends():
    reader = Counting()
    scheduler = Scheduler(reader)
    with ThreadPoolExecutor(2) as threads:
        threads.submit(scheduler.run, continued([1], 4))
        reader.started.wait()
        threads.submit(scheduler.run, continued([2], 2))
        while not scheduler._arrivals:
            pass
        reader.go_on.set()
    assert reader.passes == [[1], [1, 2], [1, 2], [1]]
    with pytest.raises(MemoryError, match="full"):
        scheduler.run(continued([0], 1))
    scheduler.run(continued([3], 1))
    assert reader.passes == [[3]]


@pytest.mark.parametrize(
    ("has_bfloat16", "asked", "saved", "loaded"),
    [
        (True, None, torch.bfloat16, "bfloat16"),
        (True, None, torch.float32, "float32"),
        (False, None, torch.float32, "float32"),
        (False, "bfloat16", torch.bfloat16, "bfloat16"),
    ],
)
def test_bfloat16_is_the_default_where_the_processor_and_the_weights_have_it(
    monkeypatch, has_bfloat16, asked, saved, loaded
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    assert precision.dtype_for(CPU, asked, saved) == (loaded, False)


def test_float32_on_weights_of_16_bits_loses_nothing(tmp_path):
    small = Small(tmp_path, attention_bias=True, tie_word_embeddings=True)
    small.network.bfloat16().save_pretrained(tmp_path)
    plain, model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"), small.loaded("float32")
    expected = plain(torch.tensor([[1, 2, 3]])).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(next_after(model, [1, 2, 3]), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.network.lm_head.weight, plain.lm_head.weight, atol=1e-7, rtol=0)


def test_the_device_is_the_users_to_choose(tmp_path):
    small = Small(tmp_path)
    assert mp.local_lm(small.folder, device="cpu", max_tokens=2)("Hello.")
    with pytest.raises(Exception, match=r"no device 'abacus'.*cpu"):
        mp.local_lm(small.folder, device="abacus", cache=False)("Hello.")
    assert scores(small.ask("Pick.", extensions=direct(2)).logprobs[1]).keys() == {"A", "B"}

"""Loading and running a model leaves the host's process as it was."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import torch
import transformers

from medprompt_dspy.local.loading import quiet_loading
from medprompt_dspy.retrieval.embedding import Embedding
from tests.local.test_engine import Small
from tests.retrieval.test_sentence_model import save_small


def hosts_settings():
    return {
        "environment": dict(os.environ),
        "bars": (transformers.logging.is_progress_bar_enabled(), huggingface_hub.utils.are_progress_bars_disabled()),
        "verbosity": transformers.logging.get_verbosity(),
        "random": (random.getstate(), torch.get_rng_state().tolist()),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
    }


def chat_model(folder):
    small = Small(folder)
    return lambda: small.ask("Hello.", max_tokens=3, temperature=1.0)


def sentence_model(folder):
    save_small(str(folder))
    return lambda: Embedding(f"local/{folder}")(["a b"])


@pytest.mark.parametrize("saved", [chat_model, sentence_model])
def test_a_model_loads_quietly_and_changes_none_of_the_hosts_settings(saved, tmp_path, capsys):
    use = saved(tmp_path / "model")
    transformers.logging.enable_progress_bar()
    before = hosts_settings()
    capsys.readouterr()
    use()
    assert hosts_settings() == before
    assert "%|" not in capsys.readouterr().err
    list(transformers.logging.tqdm(range(2), desc="The host's bar"))
    assert "The host's bar" in capsys.readouterr().err


def test_the_hosts_hook_draws_other_threads_bars_meanwhile_and_is_back_after_a_failure():
    def hosts_hook(factory, args, options):
        return "the host's bar"

    earlier = transformers.logging.set_tqdm_hook(hosts_hook)
    try:
        with pytest.raises(OSError, match="no weights"), quiet_loading(), ThreadPoolExecutor(1) as threads:
            assert threads.submit(transformers.logging.tqdm).result() == "the host's bar"
            raise OSError("no weights")
    finally:
        restored = transformers.logging.set_tqdm_hook(earlier)
    assert restored is hosts_hook

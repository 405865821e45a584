"""Prefix reuse on a real llama.cpp server, running SmolLM2-135M."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import click
import dspy
import gguf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

import medprompt_dspy as mp
from evals import recorded


def write_gguf(target: Path) -> None:
    folder = Path(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    )
    config, tokenizer, chat = (
        json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        weights = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates adjacent pairs, where transformers rotates halves.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@click.command(help=__doc__)
@recorded.data_dir
@click.option("--server", default="llama-server", help="The program to start.")
def main(data_dir: Path, server: str) -> None:
    train, test = (mp.load_questions("medqa", split=split, data_dir=data_dir) for split in ("train", "test"))
    program = mp.BootstrapVerifiedCoT(progress=False).compile(mp.Medprompt(reasoning=False), trainset=train)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(Path(folder, "model.gguf"))
        line = [server, "-m", f"{folder}/model.gguf", "--port", str(port), "-c", "3072", "-np", "1", "-fa", "on"]
        with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                for _ in range(120):
                    time.sleep(0.5)
                    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                        break
                lm = dspy.LM(
                    "hosted_vllm/tiny", api_base=f"http://127.0.0.1:{port}/v1", max_tokens=8, temperature=0, cache=False
                )
                with dspy.context(lm=lm):
                    cost = mp.evaluate(program, test, limit=5, num_threads=1, progress=False).cost
                    print(f"{cost}: {cost.cached_tokens / (cost.cached_tokens + cost.fresh_tokens):.0%} reused")
                    program.k = 20
                    print(f"Of 20 demos, {len(program(**test[0].inputs()).demos)} fit its context")
            finally:
                process.kill()


if __name__ == "__main__":
    main()

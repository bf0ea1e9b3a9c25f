"""Today's models at their published sizes, and every type of weight: sections of speed.py."""

import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from common import GPT2, SMOLLM2, SMOLLM3, apart, output, table, tilegrad
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, Qwen3Config

OUR_TYPES = ["f32", "bf16", "q8", "q4k", "q4", "fp4"]
FILE_TYPES = ["F16", "Q6_K", "Q5_K_M", "Q5_1", "Q5_0", "Q4_K_M", "Q4_1"]


@contextmanager
def random_qwen3() -> Iterator[Path]:
    """A folder with Qwen3-0.6B's shapes. The tokenizer is SmolLM3's, which has fewer tokens and more merges."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = Qwen3Config.from_dict(sizes | {"num_hidden_layers": 28, "tie_word_embeddings": True})
    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for name in ["tokenizer.json", "tokenizer_config.json"]:
            shutil.copy(hf_hub_download(SMOLLM3, name), folder)
        yield Path(folder)


def quantised_by_llama_cpp(model: Path | str, kind: str, work: Path) -> Path:
    exact, file = work / "exact.gguf", work / f"{kind}.gguf"
    tilegrad("export --format gguf --overwrite --model", model, "--out", exact)
    output("llama-quantize", exact, file, kind)
    return file


def qwen3(rounds: int) -> str:
    def launch(file: Path) -> float:
        start = time.perf_counter()
        tilegrad("generate --max-tokens 1 --prompt Hello --device cpu --model", file)
        return time.perf_counter() - start

    with random_qwen3() as folder:
        bench, turns = "bench train --lora-rank 8 --batch-size 4 --seq-len 256 --steps 1 --device cpu --model", []
        for _ in range(rounds):
            ours, theirs = tilegrad(bench, folder)[0], apart("step", str(folder), 4, 256, 1, "lora")
            seconds, share = ours["step_ms"] / 1e3, ours["gflops"] / ours["peak_gflops"]
            turns.append([seconds, share, ours["peak_rss_mib"], theirs["seconds"], theirs["mib"]])
            turns[-1].append(theirs["seconds"] / seconds)
        seconds, share, mib, their_seconds, their_mib, ratio = map(statistics.median, zip(*turns, strict=True))
        file = quantised_by_llama_cpp(folder, "Q4_K_M", folder)
        wait, megabytes = statistics.median(launch(file) for _ in range(7)), file.stat().st_size / 1e6
    rows = [
        ["A step of rank-8 LoRA, 4 × 256, in f32", f"{seconds:.1f} s, {mib:.0f} MiB: {share:.0%} of the peak"],
        ["The same in PEFT", f"{their_seconds:.1f} s, {their_mib:.0f} MiB: {ratio:.2f}× as long"],
        [f"From launch to one token and the exit, on a cached Q4_K_M file of {megabytes:.0f} MB", f"{wait:.2f} s"],
    ]
    return table(["Qwen3-0.6B's shapes", "Measured"], rows)


def bits_of(file: Path) -> float:
    """The mean over its tensors."""
    report = json.loads(output("llama-bench", "-m", file, *"-p 0 -n 1 -r 1 -o json".split()))[0]
    return 8 * report["model_size"] / report["model_n_params"]


def weight_types(rounds: int) -> str:
    names = [f"`--weights {kind}`" for kind in OUR_TYPES] + [f"llama.cpp's {kind}" for kind in FILE_TYPES]
    rows = [[name] for name in names]
    for model in [SMOLLM2, GPT2]:
        with tempfile.TemporaryDirectory() as name:
            work, text = Path(name), Path(name) / "text.txt"
            text.write_bytes((Path(os.environ["TILEGRAD_TEST_DATA"]) / "text/tinyshakespeare.txt").read_bytes()[:14000])
            files = [work / f"our-{kind}.gguf" for kind in OUR_TYPES]
            for kind, file in zip(OUR_TYPES, files, strict=True):
                tilegrad(f"export --model {model} --format gguf --weights {kind} --out", file)
            files += [quantised_by_llama_cpp(model, kind, work) for kind in FILE_TYPES]
            bench = "bench generate --tokens 32 --device cpu --model"
            turns = [[tilegrad(bench, file)[0]["tokens_per_second"] for file in files] for _ in range(rounds)]
            for row, file, rates in zip(rows, files, zip(*turns, strict=True), strict=True):
                perplexity = tilegrad("eval --seq-len 512 --device cpu --model", file, "--data", text)[0]["perplexity"]
                row += [f"{bits_of(file):.2f}", f"{perplexity:.2f}", f"{statistics.median(rates):.0f}"]
    columns = ["Perplexity", "Tokens/s"]
    return table(["Weights", "SmolLM2-135M: bits", *columns, "GPT-2 124M: bits", *columns], rows)

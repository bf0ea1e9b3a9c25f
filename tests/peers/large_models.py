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
from common import SMOLLM2, SMOLLM3, apart, output, table, tilegrad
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


def exported(model: Path | str, weights: str, work: Path) -> Path:
    file = work / f"our-{weights}.gguf"
    tilegrad(f"export --format gguf --overwrite --weights {weights} --model", model, "--out", file)
    return file


def quantised_by_llama_cpp(model: Path | str, kind: str, work: Path, exact_in: str = "f32") -> Path:
    file = work / f"{kind}.gguf"
    output("llama-quantize", exported(model, exact_in, work), file, kind)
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


def perplexity(file: Path, text_bytes: int) -> float:
    shakespeare, text = Path(os.environ["TILEGRAD_TEST_DATA"]) / "text/tinyshakespeare.txt", file.with_name("text.txt")
    text.write_bytes(shakespeare.read_bytes()[:text_bytes])
    return tilegrad("eval --seq-len 512 --device cpu --model", file, "--data", text)[0]["perplexity"]


def weight_types(rounds: int) -> str:
    with tempfile.TemporaryDirectory() as work:
        files = {f"`--weights {kind}`": exported(SMOLLM2, kind, Path(work)) for kind in OUR_TYPES}
        files |= {f"llama.cpp's {kind}": quantised_by_llama_cpp(SMOLLM2, kind, Path(work)) for kind in FILE_TYPES}
        bench = "bench generate --tokens 32 --device cpu --model"
        turns = [[tilegrad(bench, file)[0]["tokens_per_second"] for file in files.values()] for _ in range(rounds)]
        rows = [
            [name, f"{bits_of(file):.2f}", f"{perplexity(file, 14_000):.2f}", f"{statistics.median(rates):.0f}"]
            for (name, file), rates in zip(files.items(), zip(*turns, strict=True), strict=True)
        ]
    return table(["SmolLM2-135M", "Bits", "Perplexity", "Tokens/s"], rows)


def k_types() -> str:
    with tempfile.TemporaryDirectory() as work:
        theirs = quantised_by_llama_cpp(SMOLLM3, "Q4_K_M", Path(work), exact_in="bf16")
        files = {"`--weights q4k`": exported(SMOLLM3, "q4k", Path(work)), "llama.cpp's Q4_K_M": theirs}
        rows = [[name, f"{bits_of(file):.2f}", f"{perplexity(file, 7_000):.2f}"] for name, file in files.items()]
    return table(["SmolLM3-3B", "Bits", "Perplexity"], rows)

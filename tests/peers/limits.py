"""The figures that need no peer, or a small one: memory, scaling, start-up, tokenising and WebAssembly."""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import BINARY, HERE, SMOLLM2, SMOLLM3, output, table, tilegrad

QUIET_RUN = "--data tales --val-fraction 0 --sample-every 0 --device cpu --steps 1"


def seconds_and_mib(arguments: str) -> tuple[float, int]:
    """By GNU time: a direct child of this process would inherit its peak."""
    with tempfile.NamedTemporaryFile("r") as report:
        output("time", "--output", report.name, "--format", "%e %M", BINARY, *arguments.split())
        seconds, kib = report.read().split()
    return float(seconds), int(kib) // 1024


def memory() -> str:
    large = f"{SMOLLM3} --lora-rank 8 --weights q4k --batch-size 1 --seq-len 512 --recompute"
    runs = {
        "GPT-2, 8 × 1024, `--recompute`": "gpt2 --batch-size 8 --seq-len 1024 --recompute",
        "SmolLM2, LoRA rank 8 on a `q4` base, 4 × 64": f"{SMOLLM2} --lora-rank 8 --weights q4",
        "SmolLM3-3B, LoRA rank 8 on a `q4k` base, 1 × 512, `--recompute`": large,
    }
    rows = [[name, seconds_and_mib(f"train {QUIET_RUN} --model {flags}")[1]] for name, flags in runs.items()]
    # Each with the workspace that a training step gives it.
    for tokens, width, vocabulary, workspace in [(16384, 256, 128256, 64), (2048, 640, 262144, 96)]:
        sizes = f"--tokens {tokens} --width {width} --vocab {vocabulary} --workspace {workspace}"
        loss = tilegrad(f"bench loss {sizes} --device cpu")[0]
        beyond = loss["peak_rss_mib"] - loss["inputs_and_gradients_mib"]
        rows.append([f"The loss, {tokens:,} × {width} × {vocabulary:,}, beyond its inputs and gradients", beyond])
    return table(["Work", "Peak MiB"], rows)


def seconds_to_plan() -> float:
    start, command = time.perf_counter(), [BINARY, *f"train --model gpt2 {QUIET_RUN} --json".split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout is not None
        step = next(event for event in map(json.loads, process.stdout) if event["event"] == "step")
        taken = time.perf_counter() - start - step["step_ms"] / 1e3
        process.kill()
    return taken


def scaling() -> str:
    def step(flags: str) -> dict:
        return tilegrad(f"bench train --device cpu --steps 3 {flags}")[0]

    gain = statistics.median(step("--threads 1")["step_ms"] / step("--threads 2")["step_ms"] for _ in range(3))
    wide, usual = step("--threads 16 --profile"), step("--profile")
    narrow = sum(kernel["narrow_ms"] for kernel in wide["profile"]) / wide["step_ms"]
    rows = [
        ["Two threads over one", f"{gain:.2f}×"],
        ["With `--threads 16`, the time with fewer than 16 pieces on offer", f"{narrow:.2%}"],
        ["The time between kernels, on one thread", f"{usual['between_kernels_ms'] / usual['step_ms']:.2%}"],
        ["Launch to the first step's start", f"{statistics.median(seconds_to_plan() for _ in range(3)):.2f} s"],
    ]
    return table(["GPT-2 124M, 4 × 64", "Measured"], rows)


def tokenising(text_file: Path) -> str:
    from tokenizers import Tokenizer

    text = text_file.read_text()
    pieces = [text[start : start + 65536] for start in range(0, len(text), 65536)] * (10**7 // len(text) + 1)
    tokenizer, start = Tokenizer.from_pretrained("openai-community/gpt2"), time.perf_counter()
    tokenizer.encode_batch_fast(pieces)
    theirs = sum(len(piece.encode()) for piece in pieces) / 1e6 / (time.perf_counter() - start)
    with tempfile.TemporaryDirectory() as work:
        with open(f"{work}/all.txt", "w") as file:
            while file.tell() < 10**9:
                file.write(text)
            size = file.tell()
        taken, mib = seconds_and_mib(f"tokenize --model gpt2 --data {work}/all.txt --out {work}/tokens.bin")
    row = [f"{size / 1e6 / taken:.1f}", f"{theirs:.1f}", mib]
    return table(["tilegrad, MB/s", "Python's `tokenizers`", "Our peak MiB on 1 GB"], [row])


def wasm() -> str:
    script = """
        const module = new WebAssembly.Module(require("fs").readFileSync(process.argv[1]));
        const { multiply } = new WebAssembly.Instance(module).exports;
        const times = [0, 1, 2, 3, 4].map(() => {
          const start = performance.now();
          if (multiply(256, 768, 768, 5) !== 96) throw new Error("wrong sum");
          return performance.now() - start;
        });
        console.log((5 * 2e-6 * 256 * 768 * 768) / times.sort((a, b) => a - b)[2]);"""
    rates = []
    for sign in "+-":
        target = HERE / f"crates/target/simd{sign}"
        build = f"cargo build --release --lib --target wasm32-unknown-unknown --target-dir {target}".split()
        output(
            "env", f"RUSTFLAGS=-Ctarget-feature={sign}simd128", *build, "--manifest-path", HERE / "crates/Cargo.toml"
        )
        module = target / "wasm32-unknown-unknown/release/wasm_matmul.wasm"
        rates.append(float(output("node", "--no-liftoff", "-e", script, module)))
    row = [f"{rates[0]:.1f}", f"{rates[1]:.1f}", f"{rates[0] / rates[1]:.1f}×"]
    return table(["WASM SIMD, GFLOP/s", "Scalar WASM", "Ratio"], [row])

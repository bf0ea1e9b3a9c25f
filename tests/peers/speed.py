"""Times tilegrad and its peers in turn, and rewrites the tables of docs/performance.md and the README's chart.

    cargo build --release --bins --examples
    python tests/peers/speed.py [--rounds N] [--no-compile] [--mnist DIR] [--text FILE] [SECTION...]

The sections are steps, loss, matmul, generation, bfs, mnist, fine_tuning, main_job, answering, many_at_once,
chat_turns, memory, scaling, tokenising, reading and wasm. Some read `chat/` in TILEGRAD_TEST_DATA. Run nothing else
meanwhile.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import answering
import fine_tuning
import limits
import peers
import reading
from common import BINARY, HERE, ROOT, SMOLLM2, json_lines, output, table, tilegrad

GPT2 = "openai-community/gpt2"
CORES = os.cpu_count() or 1


def apart(function: str, *arguments: object) -> dict[str, Any]:
    return json_lines(sys.executable, HERE / "peers.py", function, json.dumps(arguments))[0]


def median_of(results: list[dict[str, Any]], field: str) -> dict[str, Any]:
    return sorted(results, key=lambda result: result[field])[len(results) // 2]


def has_bf16() -> bool:
    return not tilegrad("train --model tiny --data tales --precision bf16 --device cpu --dry-run")[0]["notes"]


def chart(bars: list[tuple[str, float]]) -> None:
    scale, parts = 380 / max(1.0, *(ratio for _, ratio in bars)), []
    for index, (name, ratio) in enumerate(bars):
        y = 30 + 26 * index
        parts.append(f'<text x="250" y="{y + 14}" text-anchor="end">{name}</text>')
        parts.append(f'<rect x="260" y="{y}" width="{ratio * scale:.0f}" height="18" rx="3" fill="#3b82f6"/>')
        parts.append(f'<text x="{266 + ratio * scale:.0f}" y="{y + 14}">{ratio:.2f}×</text>')
    height, level = 36 + 26 * len(bars), f"{260 + scale:.0f}"
    parts.append(f'<path d="M{level} 22V{height}" stroke="#f08c1a" stroke-width="2"/>')
    parts.append(f'<text x="{level}" y="15" text-anchor="middle">PyTorch</text>')
    style = 'font-family="sans-serif" font-size="13" fill="#7c8a9e"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" {style}>'
    (ROOT / "docs/speed.svg").write_text("\n".join([start, *parts, "</svg>\n"]))


def steps(arguments: argparse.Namespace) -> str:
    cases = [
        ("GPT-2 124M, 4 × 64", GPT2, 4, 64, 5, ""),
        ("GPT-2 124M, 1 × 1024", GPT2, 1, 1024, 1, ""),
        ("SmolLM2-135M, 4 × 64", SMOLLM2, 4, 64, 3, ""),
        ("SmolLM2-135M, LoRA rank 8", SMOLLM2, 4, 64, 3, "lora"),
        ("nanoGPT's CPU model, 12 × 64", "tiny", 12, 64, 30, ""),
    ]
    cases += [(f"{case[0]}, bf16", *case[1:5], "bf16") for case in cases[:2] if has_bf16()]
    rows, bars = [], []
    for name, model, batch_size, seq_len, count, mode in cases:
        flags = {"": "", "lora": "--lora-rank 8", "bf16": "--precision bf16"}[mode]
        sizes = f"--batch-size {batch_size} --seq-len {seq_len} --steps {count}"
        command = f"bench train --device cpu --model {model} {sizes} {flags}"
        modes = ["eager"] if arguments.no_compile or model != GPT2 else ["eager", "compiled"]
        our_runs, their_runs = [], []
        for _ in range(arguments.rounds):
            our_runs.append(tilegrad(command)[0])
            runs = [apart("step", model, batch_size, seq_len, count, f"{how} {mode}") | {"how": how} for how in modes]
            their_runs.append(min(runs, key=lambda run: run["seconds"]))
            modes = [their_runs[-1]["how"]]  # the first round picks the faster
        ours, theirs = median_of(our_runs, "step_ms"), median_of(their_runs, "seconds")
        ratio, share = theirs["seconds"] * 1e3 / ours["step_ms"], ours["gflops"] / ours["peak_gflops"]
        times = [f"{ours['step_ms']:.0f} ms", f"{share:.0%}", f"{theirs['seconds'] * 1e3:.0f} ms, {theirs['how']}"]
        rows.append([name, *times, f"{ratio:.2f}×", ours["peak_rss_mib"], theirs["mib"]])
        bars.append((name, ratio))
    chart(bars)
    return table(["Step", "tilegrad", "Of peak", "PyTorch", "Ratio", "Our MiB", "Their MiB"], rows)


def loss(_: argparse.Namespace) -> str:
    ours = tilegrad("bench loss --tokens 4096 --width 1024 --vocab 128256 --device cpu")[0]
    theirs, held = apart("loss", 4096, 1024, 128256), ours["inputs_and_gradients_mib"]
    row = [f"{ours['seconds']:.1f} s", f"{theirs['seconds']:.1f} s", f"{theirs['seconds'] / ours['seconds']:.2f}×"]
    header = [
        "Tokens × width × vocabulary",
        "tilegrad",
        "PyTorch",
        "Ratio",
        "Our MiB beyond inputs and gradients",
        "Theirs",
    ]
    return table(header, [["4,096 × 1,024 × 128,256", *row, ours["peak_rss_mib"] - held, theirs["mib"] - held]])


def matmul(_: argparse.Namespace) -> str:
    output("cargo", "build", "--release", "--bins", "--manifest-path", HERE / "crates/Cargo.toml")
    shapes = re.findall(r'"(\d+x\d+x\d+)"', (ROOT / "src/bench/matmul.rs").read_text())
    names, bf16, parts = ["OpenBLAS", "oneDNN", "MKL", "gemm", "matrixmultiply"], has_bf16(), []
    for threads in sorted({1, CORES}):
        os.environ["MATMUL_NUM_THREADS"] = str(threads)
        rows, ratios = [], []
        for shape in shapes:
            command = f"bench matmul {shape} --device cpu --threads {threads} --millis 150"
            ours, theirs = tilegrad(command)[0], peers.matmul(shape, threads, bf16)
            fused = tilegrad(f"{command} --bias-relu --layout nt")[0]["gflops"] / theirs["fused"]
            theirs |= json_lines(HERE / "crates/target/release/matmul-crates", threads, shape)[0]
            ratios.append([ours["gflops"] / max(theirs[name] for name in names[:3]), fused])
            if bf16:
                ratios[-1].append(tilegrad(f"{command} --precision bf16")[0]["gflops"] / theirs["bf16"])
            speeds = [f"{ours['gflops']:.0f}", f"{ours['gflops'] / ours['peak_gflops']:.0%}"]
            rows.append([shape, *speeds, *(f"{theirs[name]:.0f}" for name in names), *(f"{r:.2f}" for r in ratios[-1])])
        means = [f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*ratios, strict=True)]
        rows.append(["Geometric mean", *[""] * 7, *means])
        header = [
            f"{threads} thread{'s' * (threads > 1)}",
            "tilegrad",
            "Of peak",
            *names,
            "Over the best BLAS",
            "Fused, over oneDNN",
        ]
        parts.append(table(header + ["bf16, over oneDNN"] * bf16, rows))
    return "\n\n".join(parts)


def generation(_: argparse.Namespace) -> str:
    rows = []
    with tempfile.TemporaryDirectory() as work:
        for name, model, weights in [
            ("GPT-2", GPT2, "f32"),
            ("GPT-2", GPT2, "q8"),
            ("GPT-2", GPT2, "q4"),
            ("SmolLM2", SMOLLM2, "q8"),
            ("SmolLM2", SMOLLM2, "q4"),
        ]:
            file = Path(work) / "model.gguf"
            tilegrad(f"export --model {model} --format gguf --weights {weights} --overwrite --out", file)
            ours = tilegrad(f"bench generate --model {model} --weights {weights} --tokens 32 --device cpu")[0]
            theirs = json.loads(output("llama-bench", "-m", file, *f"-p 0 -n 32 -r 3 -t {CORES} -o json".split()))[0][
                "avg_ts"
            ]
            rate, allowed = ours["tokens_per_second"], ours["allowed_tokens_per_second"]
            rows.append(
                [f"{name}, {weights}", f"{rate:.1f}", f"{rate / allowed:.0%}", f"{theirs:.1f}", f"{rate / theirs:.2f}×"]
            )
    return table(["Model", "tilegrad, tokens/s", "Of what memory allows", "llama.cpp", "Ratio"], rows)


def bfs(_: argparse.Namespace) -> str:
    rows = []
    with tempfile.TemporaryDirectory() as work:
        for graph in [
            "uniform:100000:5000000",
            "kronecker:20:16",
            "uniform:1048576:16777216 --undirected",
            "grid:1000:1000",
        ]:
            ours = tilegrad(f"bench bfs {graph} --device cpu --dump {work}/arcs")[0]
            theirs = 1e3 * peers.bfs(f"{work}/arcs", ours["vertices"], ours["sources"])
            times = [f"{ms:.2f}" for ms in [ours["search_ms"], ours["serial_ms"], theirs]]
            rows.append([f"`{graph}`", *times, f"{theirs / ours['search_ms']:.1f}×"])
    return table(["Graph", "tilegrad, ms", "Our serial search", "SciPy", "Over SciPy"], rows)


def mnist(arguments: argparse.Namespace) -> str:
    rows = []
    for batch_size, epochs in [(1, 3), (32, 10)]:
        example = Path(BINARY).parent / "examples/mnist"
        lines = json_lines(example, "--data", arguments.mnist, "--batch-size", batch_size, "--epochs", epochs, "--json")
        ours, theirs = median_of(lines, "seconds")["seconds"], apart("mnist", batch_size)["seconds"]
        accuracy = f"{lines[-1]['accuracy']:.1%} after {epochs} epochs"
        rows.append([batch_size, f"{ours:.3f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}×", accuracy])
    return table(["Batch", "tilegrad, an epoch", "PyTorch", "Ratio", "Test accuracy"], rows)


def main() -> None:
    sections: dict[str, Callable[[argparse.Namespace], str]] = {
        section.__name__: section for section in [steps, loss, matmul, generation, bfs, mnist]
    }
    sections |= {
        "fine_tuning": lambda arguments: fine_tuning.fine_tuning(arguments.rounds),
        "main_job": lambda _: fine_tuning.main_job(),
        "answering": lambda arguments: answering.answering(arguments.rounds),
        "many_at_once": lambda arguments: answering.many_at_once(arguments.rounds),
        "chat_turns": lambda arguments: answering.chat_turns(arguments.rounds),
        "memory": lambda _: limits.memory(),
        "scaling": lambda _: limits.scaling(),
        "tokenising": lambda arguments: limits.tokenising(arguments.text),
        "reading": lambda arguments: reading.growth(arguments.text),
        "wasm": lambda _: limits.wasm(),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side, where there are several")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--mnist", help="the folder of MNIST's files; without it that section is left alone")
    parser.add_argument("--text", type=Path, default=ROOT / "src/data/tales.txt", help="what to tokenise, repeated")
    arguments = parser.parse_args()
    page = ROOT / "docs/performance.md"
    for name in arguments.sections or [name for name in sections if name != "mnist" or arguments.mnist]:
        text = sections[name](arguments)
        print(text, end="\n\n", flush=True)
        before, _, rest = page.read_text().partition(f"<!-- {name} -->\n")
        page.write_text(f"{before}<!-- {name} -->\n{text}\n{rest[rest.index('<!-- end -->') :]}")


if __name__ == "__main__":
    main()

"""Times tilegrad and its peers in turn, and rewrites the tables and charts of docs/performance.md.

    cargo build --release --bins --examples
    python tests/peers/speed.py [--rounds N] [--processor NAME] [--no-compile] [--mnist DIR] [--text FILE] [SECTION...]

The sections are named by the markers in that page. Some read TILEGRAD_TEST_DATA. Run nothing else meanwhile.
"""

import argparse
import json
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import answering
import fine_tuning
import large_models
import limits
import peers
import preferences
import products
import reading
import recipes
from common import BINARY, CORES, GPT2, ROOT, SMOLLM2, apart, json_lines, output, table, tilegrad


def median_of(results: list[dict[str, Any]], field: str) -> dict[str, Any]:
    return sorted(results, key=lambda result: result[field])[len(results) // 2]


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
    cases += [(f"{case[0]}, bf16", *case[1:5], "bf16") for case in cases[:2] if products.has_bf16()]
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


def llama_rate(file: Path, flags: str) -> float:
    return json.loads(output("llama-bench", "-m", file, *f"{flags} -r 3 -t {CORES} -o json".split()))[0]["avg_ts"]


def generation(arguments: argparse.Namespace) -> str:
    rows = []
    with large_models.random_qwen3() as qwen3, tempfile.TemporaryDirectory() as work:
        cases: list[tuple[str, Path | str, list[str]]] = [
            ("GPT-2", GPT2, ["F32", "Q8_0", "Q4_0", "Q4_K_M"]),
            ("SmolLM2", SMOLLM2, ["Q8_0", "Q4_0", "Q4_K_M"]),
            ("Qwen3-0.6B's shapes", qwen3, ["Q4_K_M"]),
        ]
        for name, model, kind in [(name, model, kind) for name, model, kinds in cases for kind in kinds]:
            file, turns = large_models.quantised_by_llama_cpp(model, kind, Path(work)), []
            for _ in range(arguments.rounds):
                ours = tilegrad("bench generate --tokens 32 --device cpu --model", file)[0]
                rate, theirs = ours["tokens_per_second"], llama_rate(file, "-p 0 -n 32")
                turns.append([rate, rate / ours["allowed_tokens_per_second"], theirs, rate / theirs])
            rate, share, theirs, ratio = map(statistics.median, zip(*turns, strict=True))
            rows.append([f"{name}, {kind}", f"{rate:.1f}", f"{share:.0%}", f"{theirs:.1f}", f"{ratio:.2f}×"])
    return table(["Model", "tilegrad, tokens/s", "Of what memory allows", "llama.cpp", "Ratio"], rows)


def prompts(arguments: argparse.Namespace) -> str:
    rows = []
    with tempfile.TemporaryDirectory() as work:
        for weights, precision in [("f32", "f32"), ("q8", "f32"), ("q8", "int8")]:
            file = large_models.exported(SMOLLM2, weights, Path(work))
            turns, flags = [], f"--weights {weights} --precision {precision}"
            for _ in range(arguments.rounds):
                ours = tilegrad(f"bench generate --model {SMOLLM2} {flags} --tokens 1 --prompt-tokens 512 --device cpu")
                rate, theirs = ours[0]["prompt_tokens_per_second"], llama_rate(file, "-p 512 -n 0")
                turns.append([rate, theirs, rate / theirs])
            rate, theirs, ratio = map(statistics.median, zip(*turns, strict=True))
            rows.append([f"`{flags}`", f"{rate:.0f}", f"{theirs:.0f}", f"{ratio:.2f}×"])
    return table(["SmolLM2, a prompt of 512 tokens", "tilegrad, tokens/s", "llama.cpp", "Ratio"], rows)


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
        section.__name__: section for section in [steps, loss, generation, prompts, bfs, mnist]
    }
    sections |= {
        "matmul": lambda arguments: products.matmul(arguments.rounds, arguments.seed),
        "kernels": lambda arguments: products.kernels(arguments.rounds),
        "int8": lambda arguments: fine_tuning.int8(arguments.rounds),
        "int8_loss": lambda _: fine_tuning.int8_loss(),
        "fine_tuning": lambda arguments: fine_tuning.fine_tuning(arguments.rounds),
        "main_job": lambda _: fine_tuning.main_job(),
        "preferences": lambda arguments: preferences.preferences(arguments.rounds),
        "time_to_loss": lambda arguments: recipes.time_to_loss(arguments.rounds),
        "loss_by_seconds": lambda _: recipes.loss_by_seconds(),
        "other_texts": lambda _: recipes.other_texts(),
        "minutes": lambda _: recipes.minutes(),
        "adamw8": lambda arguments: recipes.adamw8(arguments.rounds),
        "qwen3": lambda arguments: large_models.qwen3(arguments.rounds),
        "weight_types": lambda arguments: large_models.weight_types(arguments.rounds),
        "k_types": lambda _: large_models.k_types(),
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
    parser.add_argument("--processor", help="its name, to be written under each table")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="draws the shapes of products")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--mnist", help="the folder of MNIST's files; without it that section is left alone")
    parser.add_argument("--text", type=Path, default=ROOT / "src/data/tales.txt", help="what to tokenise, repeated")
    arguments = parser.parse_args()
    page = ROOT / "docs/performance.md"
    for name in arguments.sections or [name for name in sections if name != "mnist" or arguments.mnist]:
        text = sections[name](arguments) + (f"\n\n*On {arguments.processor}.*" if arguments.processor else "")
        print(text, end="\n\n", flush=True)
        before, _, rest = page.read_text().partition(f"<!-- {name} -->\n")
        page.write_text(f"{before}<!-- {name} -->\n{text}\n{rest[rest.index('<!-- end -->') :]}")


if __name__ == "__main__":
    main()

"""Matrix products beside the libraries, and the kernels of a step beside the peak: two sections of speed.py."""

import os
import random
import re
import statistics

import peers
from common import BINARY, CORES, HERE, ROOT, json_lines, output, table, tilegrad
from fine_tuning import median, ratio, release_binary

PEERS = ["OpenBLAS", "oneDNN", "MKL", "gemm", "matrixmultiply"]


def has_bf16() -> bool:
    return not tilegrad("train --model tiny --data tales --precision bf16 --device cpu --dry-run")[0]["notes"]


def drawn_shapes(seed: int) -> list[str]:
    """Each side is from 16 to 4,096, evenly in its logarithm."""
    dice = random.Random(seed)
    return ["x".join(str(round(2 ** dice.uniform(4, 12))) for _ in range(3)) for _ in range(20)]


def speeds(shape: str, threads: int, rounds: int, bf16: bool) -> dict[str, float]:
    """The median of each library's turns."""
    os.environ["MATMUL_NUM_THREADS"] = str(threads)
    command, turns = f"bench matmul {shape} --device cpu --threads {threads} --millis 100", []
    ours = {"ours": "", "our fused": "--bias-relu --layout nt"} | ({"our bf16": "--precision bf16"} if bf16 else {})
    for _ in range(rounds):
        turn = {name: tilegrad(f"{command} {flags}")[0]["gflops"] for name, flags in ours.items()}
        crates = json_lines(HERE / "crates/target/release/matmul-crates", threads, shape)[0]
        turns.append(turn | {name: crates[name] for name in PEERS[3:]} | peers.matmul(shape, threads, bf16))
    return {name: median(turns, name) for name in turns[0]}


def matmul(rounds: int, seed: int) -> str:
    output("cargo", "build", "--release", "--bins", "--manifest-path", HERE / "crates/Cargo.toml")
    listed = re.findall(r'"(\d+x\d+x\d+)"', (ROOT / "src/bench/matmul.rs").read_text())
    counts, bf16, parts = sorted({1, CORES}), has_bf16(), []
    for title, shapes in [("The benchmark's shapes", listed), (f"Drawn with seed {seed}", drawn_shapes(seed))]:
        header, means = [title], ["Geometric mean", "Fused, over oneDNN", *["bf16, over oneDNN"] * bf16]
        rows = [[name] for name in shapes + means]
        for threads in counts:
            header += [f"{threads} thread{'s' * (threads > 1)}", "The best peer", "Ratio"]
            ratios = []
            for row, shape in zip(rows, shapes, strict=False):
                found = speeds(shape, threads, rounds, bf16)
                best = max(PEERS, key=found.__getitem__)
                pairs = [("ours", best), ("our fused", "fused"), *[("our bf16", "bf16")] * bf16]
                ratios.append([found[ours] / found[theirs] for ours, theirs in pairs])
                row += [f"{found['ours']:.0f}", f"{found[best]:.0f}, {best}", f"{ratios[-1][0]:.2f}"]
            for row, column in zip(rows[len(shapes) :], zip(*ratios, strict=True), strict=True):
                row += ["", "", f"**{statistics.geometric_mean(column):.2f}**"]
        parts.append(table(header, rows))
    return "\n\n".join(parts)


def kernels(rounds: int) -> str:
    release, bench = release_binary(), "bench train --device cpu --json --steps"
    runs = [json_lines(binary, *f"{bench} 4".split())[0] for _ in range(2 * rounds) for binary in [release, BINARY]]
    old, ours = runs[::2], runs[1::2]
    share = statistics.median(run["gflops"] / run["peak_gflops"] for run in ours)
    rows = [
        ["A step of 4 × 64", f"{median(ours, 'step_ms'):.0f} ms", f"{share:.0%}", f"{ratio(old, ours, 'step_ms'):.2f}×"]
    ]
    long = f"{bench} 1 --batch-size 1 --seq-len 1024 --profile".split()
    profiles = [json_lines(binary, *long)[0]["profile"] for _ in range(rounds) for binary in [release, BINARY]]
    for name in ["attention", "attention backward"]:
        runs = [next(kernel for kernel in profile if kernel["name"] == name) for profile in profiles]
        old, ours = runs[::2], runs[1::2]
        share = statistics.median(run["floor_ms"] / run["ms"] for run in ours)
        cells = [f"{median(ours, 'ms'):.0f} ms", f"{share:.0%}", f"{ratio(old, ours, 'ms'):.2f}×"]
        rows.append([f"{name.capitalize()}, at 1 × 1024", *cells])
    return table(["GPT-2 124M", "tilegrad", "Of peak", "Over the release"], rows)

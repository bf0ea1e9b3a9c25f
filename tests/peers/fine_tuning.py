"""LoRA on chat data, beside the first release, beside PEFT, and in int8: four sections of speed.py."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import BINARY, HERE, ROOT, SMOLLM2, json_lines, output, table, tilegrad

MODEL = f"{SMOLLM2}-Instruct"
RELEASE = "6814791"
TRAIN = f"train --model {MODEL} --lora-rank 8 --batch-size 4 --epochs 1 --sample-every 0 --device cpu --json"


def chat_file(name: str) -> Path:
    return Path(os.environ["TILEGRAD_TEST_DATA"]) / "chat" / name


def release_binary() -> str:
    """Built from this repository's history, once. Its window and GPU have no part in the timing."""
    if "TILEGRAD_RELEASE" in os.environ:
        return os.environ["TILEGRAD_RELEASE"]
    folder = ROOT / "target" / f"release-{RELEASE}"
    if not (folder / "Cargo.toml").exists():
        output("git", "clone", "--quiet", "--no-checkout", ROOT, folder)
        output("git", "-C", folder, "checkout", "--quiet", RELEASE)
    build = "cargo build --release --locked --no-default-features --features hub --target-dir target"
    subprocess.run(build.split(), cwd=folder, check=True)
    return str(folder / "target/release/tilegrad")


def timed(binary: str, arguments: str, *more: object) -> dict[str, Any]:
    """The whole process, by GNU time, and its events."""
    with tempfile.NamedTemporaryFile("r") as report:
        events = json_lines("time", "--output", report.name, "--format", "%e %M", binary, *arguments.split(), *more)
        seconds, kib = report.read().split()
    return {"seconds": float(seconds), "mib": int(kib) // 1024, "events": events}


def series(run: dict[str, Any], event: str, field: str) -> list[float]:
    return [line[field] for line in run["events"] if line["event"] == event]


def median(runs: list[dict[str, Any]], field: str) -> float:
    return statistics.median(run[field] for run in runs)


def ratio(theirs: list[dict[str, Any]], ours: list[dict[str, Any]], field: str = "seconds") -> float:
    """The median over the rounds, each of which has one run of either side."""
    return statistics.median(their[field] / our[field] for their, our in zip(theirs, ours, strict=True))


def fine_tuning(rounds: int) -> str:
    release, rows, ratios = release_binary(), [], []
    tilegrad(f"train --model {MODEL} --data tales --device cpu --dry-run")  # the download is not timed
    for name in ["wikisql-24.jsonl", "gsm8k-24.jsonl"]:
        ours, old, peft = [], [], []
        for _ in range(rounds):
            old.append(timed(release, f"{TRAIN} --val-fraction 0 --data", chat_file(name)))
            ours.append(timed(BINARY, f"{TRAIN} --val-fraction 0 --data", chat_file(name)))
            peft += json_lines(
                sys.executable, HERE / "peers.py", "fine_tune", json.dumps([MODEL, str(chat_file(name))])
            )
        losses = zip(series(ours[0], "step", "loss"), series(old[0], "step", "loss"), strict=True)
        assert all(abs(now - then) < 1e-3 for now, then in losses), "the losses are not the release's"
        ratios.append([ratio(old, ours), ratio(peft, ours)])
        cells = [f"{median(runs, 'seconds'):.1f} s, {median(runs, 'mib'):.0f} MiB" for runs in [ours, old, peft]]
        rows.append([f"`{name}`", *cells, *(f"{times:.2f}×" for times in ratios[-1])])
    means = [f"**{statistics.geometric_mean(column):.2f}×**" for column in zip(*ratios, strict=True)]
    header = ["One pass", "tilegrad", f"Release {RELEASE}", "PEFT", "Over the release", "Over PEFT"]
    return table(header, [*rows, ["Geometric mean", "", "", "", *means]])


def main_job() -> str:
    def peak() -> float:
        return tilegrad("bench train --model tiny --steps 20 --device cpu")[0]["peak_gflops"]

    data = ["--data", chat_file("wikisql/train.jsonl"), "--val-data", chat_file("wikisql/valid.jsonl")]
    before, run, after = peak(), timed(BINARY, f"{TRAIN} --eval-batches 25 --eval-every 125", *data), peak()
    milliseconds = series(run, "step", "step_ms")
    gflop = sum(ms * rate for ms, rate in zip(milliseconds, series(run, "step", "gflops"), strict=True)) / 1e3
    rate, most = gflop / sum(milliseconds) * 1e3, max(before, after)
    rows = [
        ["Time, with loading and validation", f"{run['seconds']:.0f} s for {len(milliseconds)} steps"],
        [
            "Validation loss: at the start, halfway, at the end",
            ", ".join(f"{x:.3f}" for x in series(run, "eval", "loss")),
        ],
        ["The steps' arithmetic", f"{gflop / 1e3:.1f} TFLOP, at {rate:.0f} GFLOP/s: {rate / most:.0%} of the peak"],
        ["Peak memory", f"{run['mib']} MiB"],
    ]
    return table(["WikiSQL, 1,000 examples", "Measured"], rows)


def int8(rounds: int) -> str:
    rows, best = [], tilegrad("bench matmul 1x1x1 --millis 1 --device cpu")[0]["kernel"]
    # AVX2 beside AVX-512 shows a processor without VNNI, unless this one has AVX-VNNI too.
    cases = [(best, "wikisql-24.jsonl"), (best, "gsm8k-24.jsonl"), *[("avx2", "wikisql-24.jsonl")] * (best == "avx512")]
    for kernel, name in cases:
        command = f"{TRAIN} --val-fraction 0 --kernel {kernel} --precision"
        runs = [timed(BINARY, command, to, "--data", chat_file(name)) for _ in range(rounds) for to in ["f32", "int8"]]
        runs = [run | {"steps": sum(series(run, "step", "step_ms"))} for run in runs]
        exact, rounded = runs[::2], runs[1::2]
        cells = [f"{median(some, 'seconds'):.1f} s, {median(some, 'mib'):.0f} MiB" for some in [exact, rounded]]
        ratios = [f"{ratio(exact, rounded, field):.2f}×" for field in ["seconds", "steps"]]
        rows.append([f"`{name}`, `{kernel}`", *cells, *ratios])
    return table(["One pass", "f32", "int8", "Ratio", "The steps alone"], rows)


def int8_loss() -> str:
    data = ["--data", chat_file("wikisql/train.jsonl"), "--val-data", chat_file("wikisql/valid.jsonl")]
    rows, train = [], TRAIN.replace("--epochs 1", "--steps 200 --eval-every 0")
    with tempfile.TemporaryDirectory() as work:
        for precision in ["f32", "int8"]:
            run = timed(BINARY, f"{train} --precision {precision} --out {work}/{precision}", *data)
            judged = tilegrad(f"eval --model {work}/{precision} --device cpu")[0]["loss"]
            rows.append(
                [precision, f"{run['seconds']:.0f} s", f"{series(run, 'eval', 'loss')[-1]:.4f}", f"{judged:.4f}"]
            )
    return table(["WikiSQL, 200 steps", "Time", "Its own validation loss", "Its adapters on the f32 base"], rows)

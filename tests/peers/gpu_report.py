"""A GPU's conformance, tuning and ladder, and three training steps in f32 and f16, beside PyTorch if that is there.

Arguments, such as --adapter, go to each command. Every part has a time limit, and together they end within ten minutes.
It fails if a kernel is wrong or a command of ours fails, and says which parts ran out of time.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import BINARY, HERE, table

SECONDS = 580
SMOLLM2 = HERE / "smollm2-135m.json"
# A name, the shape if it is not GPT-2's, and the batch.
STEPS = [("GPT-2 124M", None, 4, 64), ("GPT-2 124M", None, 8, 1024), ("SmolLM2-135M, LoRA", SMOLLM2, 4, 512)]


class Report:
    def __init__(self, cache: Path) -> None:
        self.deadline = time.monotonic() + SECONDS
        # With an empty cache, the tuner runs.
        self.environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
        self.failed: list[str] = []
        self.unfinished: list[str] = []

    def run(self, name: str, command: list[str], seconds: float) -> list[dict[str, Any]]:
        """The lines of JSON that it has printed by its end, or by its time limit."""
        seconds = min(seconds, self.deadline - time.monotonic())
        if seconds < 1:
            self.unfinished.append(name)
            return []
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=self.environment,
            start_new_session=True,
        )
        try:
            out, errors = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            # `doctor` has children of its own.
            with contextlib.suppress(AttributeError, ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            out, errors = child.communicate()
            self.unfinished.append(name)
        else:
            if child.returncode != 0:
                print(f"{name} failed: {errors.strip()[-500:]}")
                self.failed += [name] if command[0] == BINARY else []
        return [json.loads(line) for line in out.splitlines() if line.startswith("{") and line.endswith("}")]

    def tilegrad(self, arguments: str, seconds: float, *more: str) -> list[dict[str, Any]]:
        command = [BINARY, *arguments.split(), *more, "--device", "gpu", "--json", *sys.argv[1:]]
        return self.run(f"`tilegrad {arguments}`", command, seconds)


def tune(report: Report, cache: Path, precisions: list[str]) -> None:
    for precision in precisions:
        start = time.monotonic()
        report.tilegrad(f"bench matmul 8x8x8 --millis 1 --precision {precision}", 90)
        print(f"Tuning {precision} took {time.monotonic() - start:.0f} s.")
    rows = [
        [path.name.rsplit("-", 1)[0], form, *designs]
        for path in sorted(cache.glob("tilegrad/*tuning-*.json"))
        for form, designs in zip(
            ["forward", "input gradient", "weight gradient"], json.loads(path.read_text())["designs"], strict=True
        )
    ]
    print(table(["", "Product", "Small", "Large", "Deep"], rows), end="\n\n")


def time_steps(report: Report, precisions: list[str], is_software: bool) -> None:
    rows = []
    for name, shape, size, length in STEPS:
        if is_software:
            size, length = 1, max(8, length // 64)
        model = ["--shape", str(shape), "--lora-rank", "8"] if shape else []
        for precision in precisions:
            train = f"bench train --batch-size {size} --seq-len {length} --precision {precision}"
            ours = report.tilegrad(f"{train} --steps {1 if is_software else 5}", 60, *model)
            request = [str(shape or "gpt2"), str(size), str(length), precision, "cpu" if is_software else "accelerator"]
            theirs = report.run("PyTorch", [sys.executable, str(HERE / "torch_step.py"), *request], 45)
            times = [lines[0].get("step_ms") if lines else None for lines in [ours, theirs]]
            cells = [f"{ms:.1f}" if ms else "not timed" for ms in times]
            ratio = f"{times[0] / times[1]:.2f}" if times[0] and times[1] else ""
            peer = theirs[0]["peer"] if theirs else ""
            rows.append([f"{name}, {size} × {length}", precision, *cells, ratio, peer])
    print(table(["A step", "Precision", "tilegrad, ms", "PyTorch, ms", "Ours over theirs", "Peer"], rows), end="\n\n")


def examine(report: Report, kernel: str | None, seconds: float) -> None:
    chosen = f"--kernel {kernel}" if kernel else ""
    for line in report.tilegrad(f"doctor --no-timing {chosen}", seconds):
        if "passed" in line:
            print(f"{line.get('kernel')}: {'ok' if line['passed'] else line.get('error')}")
    print()


def main(cache: Path) -> None:
    report = Report(cache)
    gpu = next((gpu for gpu in report.tilegrad("doctor --probe gpus", 20) if gpu["chosen"]), None)
    if gpu is None:
        sys.exit("No GPU was found.")
    print(f"{gpu['name']}, {gpu['driver']}\n")
    if gpu["software"]:
        print("This is a software GPU, so the steps are cut down, and no figure says anything of a real one.\n")
    precisions = ["f32", "f16"] if "tiled-f16" in gpu["kernels"] else ["f32"]

    # What matters most comes first. The other kernels' conformance takes the time that is left.
    tune(report, cache, precisions)
    examine(report, "tiled", 90)
    rungs = report.tilegrad("bench ladder --millis 100", 30)
    print(table(["Rung", "GFLOP/s"], [[rung["rung"], f"{rung['gflops']:.1f}"] for rung in rungs]), end="\n\n")
    time_steps(report, precisions, gpu["software"])
    examine(report, None, SECONDS)
    for name in report.unfinished:
        print(f"Out of time: {name}")
    sys.exit(f"Failed: {', '.join(report.failed)}" if report.failed else 0)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

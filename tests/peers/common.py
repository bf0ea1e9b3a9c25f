"""What the comparisons share: running tilegrad and the peers, and printing tables."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
BINARY = os.environ.get("TILEGRAD", str(ROOT / "target/release/tilegrad"))
LOGITS = Path(BINARY).parent / "examples/logits"
CORES = os.cpu_count() or 1
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"

# Either would hold OpenBLAS to an older kernel.
for variable in ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"]:
    os.environ.pop(variable, None)


def output(*command: object) -> str:
    parts = [str(part) for part in command]
    done = subprocess.run(parts, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def json_lines(*command: object) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output(*command).splitlines() if line.startswith("{")]


def tilegrad(arguments: str, *more: object) -> list[dict[str, Any]]:
    return json_lines(BINARY, *arguments.split(), *more, "--json")


def apart(function: str, *arguments: object) -> dict[str, Any]:
    """One of peers.py's, in a process of its own."""
    return json_lines(sys.executable, HERE / "peers.py", function, json.dumps(arguments))[0]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)

"""How the time and memory to read data grow: each job at one size, and at ten times that."""

import json
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from common import SMOLLM2, table
from limits import seconds_and_mib

PLAN = "train --dry-run --device cpu --data {file}"
CHAT = f"{PLAN} --model {SMOLLM2}-Instruct --lora-rank 8"
TOKENIZE = "tokenize --data {file} --out {file}.bin --model"


def conversation(texts: list[str]) -> str:
    messages = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts)]
    return json.dumps({"messages": messages}) + "\n"


def repeated(text: str, size: int) -> str:
    return (text * (size // len(text) + 1))[:size]


def growth(text_file: Path) -> str:
    text = text_file.read_text()
    rows = Path(os.environ["TILEGRAD_TEST_DATA"], "chat/wikisql/train.jsonl").read_text()

    def long_conversations(scale: int) -> str:
        return "".join(
            conversation([f"Turn {turn} of talk {talk}." for turn in range(3000 * scale)]) for talk in range(4)
        )

    def long_reply(scale: int) -> str:
        return conversation(["Tell me all.", repeated(text, scale * 5 * 10**6)]) + conversation(["Hello", "Hi"])

    def letters(scale: int) -> str:
        return "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=200_000 * scale))

    jobs: list[tuple[str, Callable[[int], str], str, list[int]]] = [
        ("Plan four conversations of 3,000 turns", long_conversations, CHAT, [1, 10]),
        ("Plan a file with one reply of 10 MB (and of 50)", long_reply, CHAT, [2, 10]),
        ("`--tokenizer bpe` on 200 KB without spaces", letters, f"{PLAN} --model tiny --tokenizer bpe", [1, 10]),
        ("Plan 100,000 conversations", lambda scale: rows * 100 * scale, CHAT, [1, 10]),
        ("The same, on one thread", lambda scale: rows * 100 * scale, f"{CHAT} --threads 1", [1, 10]),
        ("Tokenise 20 MB for GPT-2", lambda scale: repeated(text, scale * 2 * 10**7), f"{TOKENIZE} gpt2", [1, 10]),
        ("The same, for SmolLM2", lambda scale: repeated(text, scale * 2 * 10**7), f"{TOKENIZE} {SMOLLM2}", [1, 10]),
    ]
    lines = []
    for name, make, command, scales in jobs:
        cells = []
        for scale in scales:
            with tempfile.TemporaryDirectory() as work:
                file = Path(work, "data.jsonl" if command.startswith(CHAT) else "data.txt")
                file.write_text(make(scale))
                runs = [seconds_and_mib(command.format(file=file)) for _ in range(3)]
            cells.append(
                f"{statistics.median(seconds for seconds, _ in runs):.2f} s, {max(mib for _, mib in runs)} MiB"
            )
        lines.append([name, *cells])
    return table(["Work", "Measured", "At ten times the size"], lines)

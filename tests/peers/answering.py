"""Answering a file, decoding many sequences, and the turns of a chat: three sections of speed.py."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import BINARY, HERE, json_lines, table, tilegrad
from fine_tuning import MODEL, chat_file, median, ratio, timed


def answering(rounds: int) -> str:
    data, ours, theirs = chat_file("wikisql-24.jsonl"), [], []
    with tempfile.TemporaryDirectory() as work:
        file = Path(work) / "predictions.jsonl"
        for _ in range(rounds):
            judge = f"eval --model {MODEL} --generate --max-tokens 48 --device cpu --json --data"
            ours.append(timed(BINARY, judge, data, "--predictions", file))
            theirs += json_lines(sys.executable, HERE / "peers.py", "answer", json.dumps([MODEL, str(data), 48]))
        replies = [json.loads(line)["prediction"] for line in file.read_text().splitlines()]
    same = sum(one == other for one, other in zip(replies, theirs[0]["replies"], strict=True))
    times = [f"{median(runs, 'seconds'):.1f} s" for runs in [ours, theirs]]
    row = ["`wikisql-24.jsonl`", *times, f"**{ratio(theirs, ours):.2f}×**", f"{same} of {len(replies)}"]
    return table(["48 tokens each", "tilegrad", "transformers", "Ratio", "The same replies"], [row])


def many_at_once(rounds: int) -> str:
    rows = []
    for weights in ["f32", "bf16", "q8", "q4"]:
        bench = f"bench generate --model {MODEL} --weights {weights} --tokens 48 --device cpu --batch-size"
        runs = [tilegrad(bench, size)[0] for _ in range(rounds) for size in [1, 16]]
        rates = [f"{median(some, 'tokens_per_second'):.0f}" for some in [runs[::2], runs[1::2]]]
        rows.append([weights, *rates, f"{ratio(runs[1::2], runs[::2], 'tokens_per_second'):.1f}×"])
    return table(["Tokens a second", "One sequence", "16 at once", "Ratio"], rows)


def chat_turns(rounds: int) -> str:
    message = "Tell me about the tides, the moon, and why a harbour may run dry twice a day. Be thorough.\n"
    command = [BINARY, *f"chat --model {MODEL} --temperature 0 --max-tokens 64 --device cpu --json".split()]

    def chat() -> list[dict[str, float]]:
        done = subprocess.run(command, input=message * 10, capture_output=True, text=True, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    chats, rows = [chat() for _ in range(rounds)], []
    for turn in [1, 2, 10]:
        reply, wait = chats[0][turn - 1], statistics.median(turns[turn - 1]["first_token_ms"] for turns in chats)
        rows.append([turn, reply["prompt_tokens"], reply["prompt_tokens"] - reply["cached_tokens"], f"{wait:.0f} ms"])
    return table(["Turn", "Tokens in the prompt", "Computed", "To the first token"], rows)

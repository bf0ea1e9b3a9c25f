"""How soon a model of characters is good, how well a run keeps time, and AdamW in 8 bits: sections of speed.py."""

import json
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import BINARY, GPT2, HERE, ROOT, json_lines, table
from fine_tuning import MODEL, chat_file, median, ratio, release_binary, series, timed

BY_CHARACTER = "--tokenizer char --device cpu --json --data"
CLASSIC = "train --model tiny --steps 2000 --beta2 0.99 --weight-decay 0.1"
QUICK = "train --model quick --steps"
SHORT, MIDDLE, LONG = 140, 350, 900
WHOLE_VALIDATION = "--eval-examples 1000000 --sample-every 0"

Points = list[tuple[float, float]]


def text_file(name: str = "tinyshakespeare.txt") -> Path:
    return Path(os.environ["TILEGRAD_TEST_DATA"]) / "text" / name


def points_of(run: dict[str, Any]) -> Points:
    """Each validation after the first, beside the seconds that the steps before it took."""
    times, validations = series(run, "step", "step_ms"), [event for event in run["events"] if event["event"] == "eval"]
    return [(sum(times[: event["step"]]) / 1e3, event["loss"]) for event in validations[1:]]


def in_pytorch(recipe: str, steps: int, every: int) -> Points:
    arguments = json.dumps([str(text_file()), recipe, steps, every])
    return [tuple(point) for point in json_lines(sys.executable, HERE / "torch_recipe.py", arguments)[0]["points"]]


def chart(curves: dict[str, Points]) -> None:
    def place(seconds: float, loss: float) -> tuple[int, int]:
        return round(60 + 620 * math.log(seconds / 4) / math.log(64)), round(280 - 260 * (loss - 1.5) / 1.0)

    parts = ['<text x="370" y="318" text-anchor="middle">Seconds</text>', '<text x="8" y="12">Validation loss</text>']
    for seconds in [5, 10, 20, 50, 100, 200]:
        parts.append(f'<text x="{place(seconds, 1.5)[0]}" y="298" text-anchor="middle">{seconds}</text>')
    for loss in [1.6, 1.88, 2.2]:
        y = place(4, loss)[1]
        parts.append(f'<path d="M60 {y}H680" stroke="#7c8a9e" stroke-opacity="0.4"/>')
        parts.append(f'<text x="52" y="{y + 4}" text-anchor="end">{loss:.2f}</text>')
    for index, (name, points) in enumerate(curves.items()):
        colour = "#3b82f6" if name.startswith("tilegrad") else "#f08c1a"
        pen = f'fill="none" stroke="{colour}" stroke-width="2"' + ("" if "quick" in name else ' stroke-dasharray="5 4"')
        places, y = [place(*point) for point in points], 24 + 18 * index
        parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in places)}" {pen}/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in places]
        parts.append(f'<path d="M470 {y - 4}h30" {pen}/><text x="508" y="{y}">{name}</text>')
    style = 'font-family="sans-serif" font-size="13" fill="#7c8a9e"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="325" {style}>'
    (ROOT / "docs/time-to-loss.svg").write_text("\n".join([start, *parts, "</svg>\n"]))


def loss_by_seconds() -> str:
    def ours(command: str, every: int) -> Points:
        return points_of(
            timed(BINARY, f"{command} --eval-every {every} {WHOLE_VALIDATION} {BY_CHARACTER}", text_file())
        )

    curves = {
        "tilegrad, nanoGPT's recipe": ours(CLASSIC, 250),
        "PyTorch, nanoGPT's recipe": in_pytorch("classic", 2000, 250),
    }
    turns = [(ours(f"{QUICK} {steps}", 0)[0], in_pytorch("quick", steps, steps)[0]) for steps in [SHORT, MIDDLE, LONG]]
    curves |= {"tilegrad, quick": [own for own, _ in turns], "PyTorch, quick": [other for _, other in turns]}
    chart(curves)
    names = ["nanoGPT's, 2,000 steps", *(f"`quick`, {steps} steps" for steps in [SHORT, MIDDLE, LONG])]
    ends = [(curves["tilegrad, nanoGPT's recipe"][-1], curves["PyTorch, nanoGPT's recipe"][-1]), *turns]
    rows = [
        [name, *(f"{loss:.3f} in {seconds:.1f} s" for seconds, loss in pair), f"{pair[1][0] / pair[0][0]:.2f}×"]
        for name, pair in zip(names, ends, strict=True)
    ]
    return table(["Recipe", "tilegrad", "PyTorch", "Ratio"], rows)


def time_to_loss(rounds: int) -> str:
    commands = [(release_binary(), CLASSIC), *((BINARY, f"{QUICK} {steps}") for steps in [SHORT, LONG])]
    with tempfile.TemporaryDirectory() as work:
        turns = [
            [
                timed(binary, f"{command} --out {work}/{seed}-{index} --seed {seed} {BY_CHARACTER}", text_file())
                for index, (binary, command) in enumerate(commands)
            ]
            for seed in range(rounds)
        ]
        rows, names = [], ["The release, nanoGPT's recipe", *(f"`quick`, {steps} steps" for steps in [SHORT, LONG])]
        for index, name in enumerate(names):
            runs, release = [turn[index] for turn in turns], [turn[0] for turn in turns]
            judged = [
                timed(BINARY, f"eval --model {work}/{seed}-{index} --device cpu --json") for seed in range(rounds)
            ]
            losses = ", ".join(f"{run['events'][0]['loss']:.3f}" for run in judged)
            rows.append([name, f"{median(runs, 'seconds'):.1f} s", f"{ratio(runs, release):.2f}", losses])
    return table(["Tiny Shakespeare", "Time", "Of the release's", "Loss with each seed"], rows)


def other_texts() -> str:
    books = [
        ("Kafka's *Die Verwandlung*", "verwandlung-de-latin1-crlf.txt", "latin-1"),
        ("Lucie Vos's *Entre Nous*", "entre-nous-fr-utf8-bom-crlf.txt", "utf-8-sig"),
    ]
    commands = [CLASSIC, *(f"{QUICK} {SHORT} --seed {seed}" for seed in range(3))]
    rows = []
    for title, name, encoding in books:
        with tempfile.TemporaryDirectory() as work:
            # Otherwise the last tenth, which is held out, would be a licence in English.
            book = Path(work) / "book.txt"
            book.write_text(text_file(name).read_text(encoding).split("End of the Project Gutenberg")[0], "utf-8")
            runs = [
                timed(BINARY, f"{command} --eval-every 250 {WHOLE_VALIDATION} {BY_CHARACTER}", book)
                for command in commands
            ]
        classic, *quick = (f"{min(series(run, 'eval', 'loss')):.3f}" for run in runs)
        rows.append([title, classic, ", ".join(quick)])
    return table(["Text", "nanoGPT's recipe, at its best in 2,000 steps", f"`quick`, {SHORT} steps, by seed"], rows)


def minutes() -> str:
    adapted = f"--model {MODEL} --lora-rank 8"
    cases = [
        ("`quick`", "--model quick", text_file(), 0.2),
        ("GPT-2 124M, whole", f"--model {GPT2}", text_file(), 1),
        ("SmolLM2-135M with LoRA, WikiSQL", adapted, chat_file("wikisql"), 1),
        ("The same on preferences", adapted, chat_file("preferences.json"), 2),
    ]
    rows = []
    for name, flags, data, asked in cases:
        with tempfile.TemporaryDirectory() as work:
            run = timed(BINARY, f"train {flags} --minutes {asked} --out {work}/run --device cpu --json --data", data)
        done = run["events"][-1]
        off = f"{done['seconds']:.1f}: {done['seconds'] / (60 * asked) - 1:+.1%}"
        rows.append([name, asked, off, f"{series(run, 'plan', 'steps')[0]}, {done['step']}"])
    return table(["Run", "`--minutes`", "Seconds, and how far off", "Steps planned, and made"], rows)


def adamw8(rounds: int) -> str:
    train = f"train --model {GPT2} --batch-size 4 --seq-len 64 --eval-every 0 --sample-every 0 --device cpu --json"

    def run(optimizer: str, flags: str) -> dict[str, Any]:
        done = timed(BINARY, f"{train} --optimizer {optimizer} {flags} --data", text_file())
        return done | {"step_ms": median([event for event in done["events"] if event["event"] == "step"], "step_ms")}

    names = ["adamw", "adamw8"]
    turns = [[run(name, "--steps 8 --val-fraction 0") for name in names] for _ in range(rounds)]
    rows = []
    for index, name in enumerate(names):
        runs, longer = [turn[index] for turn in turns], run(name, "--steps 100")
        speed = f"{median(runs, 'step_ms'):.0f} ms: {ratio([turn[0] for turn in turns], runs, 'step_ms'):.2f}×"
        rows.append([f"`{name}`", longer["mib"], speed, f"{series(longer, 'done', 'last_loss')[0]:.4f}"])
    return table(["GPT-2 124M, 4 × 64", "Peak MiB", "A step, and its speed", "Validation loss after 100 steps"], rows)

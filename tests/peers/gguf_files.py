"""Checks that tilegrad reads llama.cpp's files as llama.cpp and transformers do, and that llama.cpp takes our adapters.

    python tests/peers/gguf_files.py TEXT_FILE

llama.cpp's programs must be on PATH.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from common import GPT2, LOGITS, ROOT, SMOLLM2, SMOLLM3, output, tilegrad
from large_models import quantised_by_llama_cpp, random_qwen3
from models import PROMPT, TRAIN, greedy_text, llama_cpps_text
from transformers import AutoModelForCausalLM

AWKWARD = "\n  Two,   three\tand\r\n\n\nIT'S 1234567.89 na\u00efve cafe\u0301 \u65e5\u672c\u8a9e \U0001f642 f(x)=>[1];"
FIXTURES = sorted((ROOT / "tests/fixtures/gguf").glob("*.gguf"))


def llama_cpps_tokens(file: Path, text: Path) -> list[int]:
    return json.loads(
        output("llama-tokenize", "-m", file, "-f", text, *"--ids --no-bos --no-escape --log-disable".split())
    )


def our_tokens(model: Path | str, text: Path) -> list[int]:
    return json.loads(output(LOGITS, model, "--encode", text))


def check_tokens(name: str, file: Path, text: Path, source: Path | str | None = None) -> None:
    """Ours from the file, and from the `source` that it was exported from, are llama.cpp's."""
    theirs = llama_cpps_tokens(file, text)
    assert all(our_tokens(model, text) == theirs for model in [file, source or file]), name
    print(f"{name}: the same {len(theirs)} tokens as llama.cpp")


def check_loss(file: Path, text: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    tokens = torch.tensor(llama_cpps_tokens(file, text)[:2049])
    with torch.no_grad():
        theirs = torch.nn.functional.cross_entropy(model(tokens[:-1].view(4, 512)).logits.flatten(0, 1), tokens[1:])
    tokens.numpy().astype("<u2").tofile(file.with_name("tokens.bin"))
    ours = tilegrad("eval --seq-len 512 --device cpu --model", file, "--data", file.with_name("tokens.bin"))[0]
    print(f"  a loss of {ours['loss']:.5f}, where transformers finds {theirs:.5f}")
    assert ours["tokens"] == 2048 and abs(ours["loss"] - theirs) < 0.01


def check_adapter(name: str, model: Path | str, work: Path) -> None:
    """On an exact base, so that neither program rounds."""
    base, run, adapter = work / "base.gguf", work / "run", work / "adapter.gguf"
    tilegrad("export --format gguf --overwrite --model", model, "--out", base)
    train = f"train --lora-rank 4 --lora-alpha 12 --steps 8 --lr 5e-3 --overwrite {TRAIN} --model"
    tilegrad(train, base, "--out", run)
    tilegrad("export --format gguf-lora --overwrite --model", run, "--out", adapter)
    ours, theirs = greedy_text(run), llama_cpps_text(base, "--lora", adapter)
    print(f"{name}: with our adapter, llama.cpp continues {PROMPT!r} with {theirs!r}")
    assert ours == theirs != llama_cpps_text(base), ours


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work, text = Path(folder), Path(folder) / "text.txt"
        text.write_bytes(Path(sys.argv[1]).read_bytes()[:100_000] + AWKWARD.encode())
        for model in [SMOLLM2, GPT2]:
            file = quantised_by_llama_cpp(model, "Q4_K_M", work)
            check_tokens(model, file, text, model)
            check_loss(file, text)
            check_adapter(model, model, work)
        with random_qwen3() as model_folder:
            tilegrad("export --format gguf --weights q4 --model", model_folder, "--out", work / "large.gguf")
            check_tokens(SMOLLM3, work / "large.gguf", text, model_folder)
        for file in FIXTURES:
            check_tokens(file.name, file, text)
            check_adapter(file.name, file, work)


if __name__ == "__main__":
    main()

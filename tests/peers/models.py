"""Checks tilegrad against transformers, PEFT and llama.cpp. llama.cpp's programs must be on PATH.

python tests/peers/models.py            every check that needs no text
python tests/peers/models.py losses FILE    SmolLM2's ten losses on the start of FILE
"""

import json
import logging
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import gguf
import torch
from common import GPT2, LOGITS, ROOT, SMOLLM2, output, tilegrad
from peft import PeftModel
from servers import fetch, free_port, serving
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

PROMPT = "Once upon a time, in 1984, there was"
TRAIN = "--data tales --sample-every 0 --val-fraction 0 --device cpu"


class Refuse(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        raise AssertionError(f"loading gave a warning: {record.getMessage()}")


def load(folder: Path | str, adapter: Path | None = None) -> tuple[Any, Any]:
    """The model and its tokenizer; any warning is a failure."""
    logger, handler = logging.getLogger("transformers"), Refuse(logging.WARNING)
    logger.addHandler(handler)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model = PeftModel.from_pretrained(model, adapter) if adapter else model
        tokenizer = AutoTokenizer.from_pretrained(adapter or folder)
    logger.removeHandler(handler)
    return model.eval(), tokenizer


def our_logits(model: Path | str, text: str) -> torch.Tensor:
    lines = output(LOGITS, model, text).splitlines()
    return torch.tensor([json.loads(line) for line in lines])


def check_logits(name: str, ours: Path | str, model: Any, tokenizer: Any) -> None:
    with torch.no_grad():
        theirs = model(**tokenizer(PROMPT, add_special_tokens=False, return_tensors="pt")).logits[0]
    difference = (our_logits(ours, PROMPT) - theirs[-1]).abs().max().item()
    print(f"{name}: logits differ by {difference:.1e}")
    assert difference < 1e-3


def total_loss(model: Path | str, weights: str, text: str, work: Path) -> float:
    (work / "scored.txt").write_text(text)
    command = f"eval --device cpu --seq-len 64 --weights {weights} --model"
    result = tilegrad(command, model, "--data", work / "scored.txt")[0]
    return result["loss"] * result["tokens"]


def greedy_text(model: Path | str, weights: str = "f32", tokens: int = 12) -> str:
    greedy = f"generate --temperature 0 --device cpu --weights {weights} --max-tokens {tokens} --model"
    return tilegrad(greedy, model, "--prompt", PROMPT)[0]["text"]


def llama_cpps_text(file: Path, *more: object, tokens: int = 12) -> str:
    # tilegrad never draws a row that only pads the table.
    types = gguf.GGUFReader(file).fields["tokenizer.ggml.token_type"].contents()
    unused = [[token, False] for token, kind in enumerate(types) if kind == gguf.TokenType.UNUSED]
    body = {"prompt": PROMPT, "n_predict": tokens, "temperature": 0, "logit_bias": unused}
    port, exactly = free_port(), "-c 128 -fa off -ctk f32 -ctv f32".split()
    with serving(["llama-server", "-m", file, *exactly, *more, "--port", port], port, "/health"):
        return json.loads(fetch(port, "/completion", body))["content"]


def check_gguf(name: str, model: Path | str, work: Path, weights: str = "f32", tokens: int = 12) -> None:
    file = work / "model.gguf"
    tilegrad(f"export --format gguf --overwrite --weights {weights} --model", model, "--out", file)
    if (model, weights) == (GPT2, "q4k"):
        # For a K type llama.cpp rounds activations in runs of 256, and GPT-2's outliers then decide its text. So it
        # widens the blocks first.
        output("llama-quantize", "--allow-requantize", file, work / "widened.gguf", "F32")
        file = work / "widened.gguf"
    ours, theirs = greedy_text(model, weights, tokens), llama_cpps_text(file, tokens=tokens)
    print(f"{name}, {weights}: llama.cpp continues with {theirs!r}")
    if ours != theirs and weights != "f32":
        # In fewer bits each program rounds its activations its own way, which may decide a near tie.
        words = [re.findall(r"\s*\S+", text) for text in [ours, theirs]]
        parting = next(index for index, (one, other) in enumerate(zip(*words, strict=False)) if one != other)
        scores = [total_loss(model, weights, PROMPT + "".join(some[: parting + 1]), work) for some in words]
        print(f"  tilegrad continues with {ours!r}, which it favours by {scores[1] - scores[0]:.2f} nats")
        assert abs(scores[1] - scores[0]) < 0.1
    else:
        assert ours == theirs and ours, ours


def check_presets(work: Path) -> None:
    for tokenizer in ["byte", "char", "bpe"]:
        run, folder = work / tokenizer, work / f"{tokenizer}-hf"
        (work / "prompt.txt").write_text(PROMPT)
        small = f"train --layers 2 --width 64 --steps 150 --lr 3e-3 --tokenizer {tokenizer}"
        tilegrad(f"{small} {TRAIN} --data", work / "prompt.txt", "--out", run)
        tilegrad("export --format hf --model", run, "--out", folder)
        check_logits(f"{tokenizer} tokens in transformers", run, *load(folder))
        if tokenizer != "char":
            check_gguf(f"{tokenizer} tokens", run, work)


def check_blocks(work: Path) -> None:
    (work / "prompt.txt").write_text(PROMPT)
    for preset, block in [(preset, block) for preset in ["tiny", "quick"] for block in ["gpt2", "llama", "qwen3"]]:
        run, folder = work / f"{preset}-{block}", work / f"{preset}-{block}-hf"
        small = f"train --model {preset} --block {block} --layers 2 --width 64 --steps 150 --lr 3e-3"
        tilegrad(f"{small} {TRAIN} --data", work / "prompt.txt", "--out", run)
        tilegrad("export --format hf --model", run, "--out", folder)
        model, tokenizer = load(folder)
        assert model.config.model_type == block
        check_logits(f"{preset} with {block}'s block in transformers", run, model, tokenizer)
        check_gguf(f"{preset} with {block}'s block", run, work)


def check_pretrained(work: Path) -> None:
    for name, base in [("gpt2", GPT2), ("smollm2", SMOLLM2)]:
        run, adapter, merged = (work / f"{name}-{kind}" for kind in ["run", "peft", "hf"])
        tilegrad(f"train --lora-rank 4 --steps 3 --lr 2e-3 {TRAIN} --model {base} --out", run)
        tilegrad("export --format peft --model", run, "--out", adapter)
        tilegrad("export --format hf --model", run, "--out", merged)
        check_logits(f"{name} adapter in PEFT", run, *load(base, adapter))
        check_logits(f"{name} merged in transformers", run, *load(merged))
        assert (our_logits(run, PROMPT) - our_logits(base, PROMPT)).abs().max() > 0.1
        check_gguf(f"{name} merged", run, work)
        tilegrad(
            f"train --lora-rank 4 --lora-layers 3 --steps 3 --lr 2e-3 {TRAIN} --model {base} --overwrite --out", run
        )
        tilegrad("export --format peft --overwrite --model", run, "--out", adapter)
        check_logits(f"{name} adapter of the last blocks in PEFT", run, *load(base, adapter))
        tilegrad(f"train --lora-rank 4 --train-embeddings --steps 3 {TRAIN} --model {base} --overwrite --out", run)
        tilegrad("export --format peft --overwrite --model", run, "--out", adapter)
        check_logits(f"{name} adapter with its tables in PEFT", run, *load(base, adapter))
        for weights in ["bf16", "q8", "q4", "q4k", "fp4"]:
            check_gguf(name, base, work, weights, tokens=3)


def check_other_families(work: Path) -> None:
    """Random models with what SmolLM2 lacks. The prompt is longer than Gemma's window."""
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    gemma = {"sliding_window": 5, "sliding_window_pattern": 3, "final_logit_softcapping": 8.0}
    families: dict[str, dict[str, Any]] = {
        "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **scaling}},
        "qwen2": {"rope_theta": 500.0},
        "qwen3": {"head_dim": 48},
        "smollm3": {},
        "gemma3_text": {"head_dim": 48, "query_pre_attn_scalar": 20, "tie_word_embeddings": False, **gemma},
    }
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 49152, "num_hidden_layers": 4, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    for family, settings in families.items():
        torch.manual_seed(1)
        folder, run, adapter, merged = (work / f"{family}{end}" for end in ["", "-run", "-peft", "-hf"])
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **settings))
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        for name in ["tokenizer.json", "tokenizer_config.json"]:
            (folder / name).write_bytes((work / "smollm2-hf" / name).read_bytes())
        tilegrad(f"train --lora-rank 4 --train-embeddings --steps 3 --lr 5e-3 {TRAIN} --model", folder, "--out", run)
        tilegrad("export --format peft --model", run, "--out", adapter)
        tilegrad("export --format hf --model", run, "--out", merged)
        check_logits(f"random {family} adapter in PEFT", run, *load(folder, adapter))
        check_logits(f"random {family} merged in transformers", run, *load(merged))
        check_gguf(f"random {family}", run, work)


def check_gguf_fixtures(work: Path) -> None:
    """By way of a folder, so that each kind of vocabulary is written from a `tokenizer.json`."""
    for file in sorted((ROOT / "tests/fixtures/gguf").glob("*.gguf")):
        folder = work / f"from-{file.stem}"
        tilegrad("export --format hf --model", file, "--out", folder)
        check_logits(f"{file.name} in transformers", folder, *load(folder))
        check_gguf(f"{file.name} written again", folder, work)


def check_chat_template() -> None:
    name, data = f"{SMOLLM2}-Instruct", ROOT / "examples/lighthouse.jsonl"
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    conversations = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    theirs = [token for turns in conversations for token in tokenizer.apply_chat_template(turns)["input_ids"]]
    ours = json.loads(output(LOGITS, name, "--tokens-of", data))
    print(f"chat template: {len(theirs)} ids of {len(conversations)} conversations")
    assert ours == theirs


def check_losses(text: Path) -> None:
    model, tokenizer = load(SMOLLM2)
    tokens = torch.tensor(tokenizer(text.read_text()[:4000]).input_ids[:257])
    optimizer, theirs = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.95), weight_decay=0.0), []
    for _ in range(10):
        loss = torch.nn.functional.cross_entropy(model(tokens[:-1].view(4, 64)).logits.flatten(0, 1), tokens[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        theirs.append(round(loss.item(), 6))
    events = tilegrad(f"train --model {SMOLLM2} --overfit-batch --device cpu --data", text)
    difference = max(abs(ours["loss"] - loss) for ours, loss in zip(events[1:11], theirs, strict=True))
    print(f"transformers: {theirs}\nlargest difference: {difference:.1e}")
    assert difference < 0.002


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        match sys.argv[1:]:
            case ["losses", text]:
                check_losses(Path(text))
            case []:
                check_presets(Path(name))
                check_blocks(Path(name))
                check_pretrained(Path(name))
                check_other_families(Path(name))
                check_gguf_fixtures(Path(name))
                check_chat_template()
            case _:
                sys.exit(__doc__)


if __name__ == "__main__":
    main()

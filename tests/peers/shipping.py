"""Checks that a tuned chat model answers and stops in transformers, llama.cpp and Ollama as it does here.

    python tests/peers/shipping.py

`llama-server` and `ollama` must be on PATH. Both are started on free ports of this machine, and stopped again.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import BINARY, ROOT, SMOLLM2, tilegrad
from huggingface_hub import ModelCard
from models import load
from servers import fetch, free_port, serving

QUESTIONS = ["What colour is grass?", "Who are you?"]
Messages = list[dict[str, str]]
# A reply, the tokens of its prompt, and why it ended.
Reply = tuple[str, int, str]


def check(name: str, ours: list[Reply], system: str | None, answer: Callable[[Messages], Reply]) -> None:
    messages = [{"role": "system", "content": system}] if system else []
    for question, expected in zip(QUESTIONS, ours, strict=True):
        messages.append({"role": "user", "content": question})
        text, tokens, reason = answer(messages)
        assert (text.strip(), tokens, reason) == expected, (name, text, tokens, reason, expected)
        messages.append({"role": "assistant", "content": text.strip()})
    print(f"  {name}: the same replies, prompts and stops")


def check_transformers(folder: Path, ours: list[Reply], system: str | None) -> None:
    model, tokenizer = load(folder)

    def answer(messages: Messages) -> Reply:
        given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        count = given["input_ids"].size(1)
        tokens = model.generate(**given, do_sample=False, max_new_tokens=100)[0, count:]
        return tokenizer.decode(tokens[:-1]), count, "stop" if len(tokens) < 100 else "length"

    check("transformers", ours, system, answer)


def check_llama_cpp(file: Path, ours: list[Reply], system: str | None) -> None:
    def answer(messages: Messages) -> Reply:
        body = {"messages": messages, "temperature": 0, "max_tokens": 100}
        reply = json.loads(fetch(port, "/v1/chat/completions", body))
        choice = reply["choices"][0]
        return choice["message"]["content"], reply["usage"]["prompt_tokens"], choice["finish_reason"]

    port = free_port()
    with serving(["llama-server", "-m", file, "--jinja", "-c", 512, "--port", port], port, "/health"):
        check("llama.cpp", ours, system, answer)


def check_ollama(file: Path, ours: list[Reply]) -> None:
    def answer(messages: Messages) -> Reply:
        options = {"temperature": 0, "num_predict": 100, "num_ctx": 512}
        body = {"model": "tuned", "messages": messages, "stream": False, "options": options}
        reply = json.loads(fetch(port, "/api/chat", body))
        return reply["message"]["content"], reply["prompt_eval_count"], reply["done_reason"]

    port = free_port()
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(file.parent), "OLLAMA_NO_CLOUD": "1"}
    with serving(["ollama", "serve"], port, "/", os.environ | own):
        create = ["ollama", "create", "tuned", "-f", str(file.with_name("Modelfile"))]
        subprocess.run(create, env=os.environ | own, check=True, capture_output=True)
        # The Modelfile has the run's system message.
        check("Ollama", ours, None, answer)


def check_model(base: str, system: str | None, work: Path) -> None:
    run, flags = work / "run", ["--system", system] if system else []
    train = f"train --model {base} --lora-rank 8 --lr 1e-3 --steps 24 --sample-every 0 --device cpu --data"
    tilegrad(train, ROOT / "examples/lighthouse.jsonl", "--out", run, *flags)
    chat = [BINARY, "chat", "--model", str(run), *"--temperature 0 --max-tokens 100 --json".split(), *flags]
    lines = subprocess.run(chat, input="\n".join(QUESTIONS), capture_output=True, text=True, check=True).stdout
    replies: list[dict[str, Any]] = [json.loads(line) for line in lines.splitlines()]
    ours = [(reply["text"].strip(), reply["prompt_tokens"], reply["finish_reason"]) for reply in replies]
    print(f"{base}: {ours}")
    assert all(reason == "stop" for _, _, reason in ours)

    tilegrad("export --format hf --model", run, "--out", work / "hf")
    tilegrad("export --format gguf --model", run, "--out", work / "my tuned.gguf")
    assert ModelCard.load(work / "hf/README.md").data.base_model == base
    check_transformers(work / "hf", ours, system)
    check_llama_cpp(work / "my tuned.gguf", ours, system)
    check_ollama(work / "my tuned.gguf", ours)


def main() -> None:
    # The last has no template until it is tuned.
    instruct = f"{SMOLLM2}-Instruct"
    for base, system in [(instruct, None), (instruct, "You keep a lighthouse."), (SMOLLM2, None)]:
        with tempfile.TemporaryDirectory() as work:
            check_model(base, system, Path(work))


if __name__ == "__main__":
    main()

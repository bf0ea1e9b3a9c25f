"""The peers' side of each benchmark, as functions that speed.py calls or, for their peak memory, runs apart."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common  # noqa: F401  (it sets the environment up for OpenBLAS)
import numpy as np
import torch
from threadpoolctl import threadpool_limits


def seconds(run: Callable[[], object], warm_up: int, repeats: int, budget: float = 0.0) -> float:
    for _ in range(warm_up):
        run()
    times: list[float] = []
    while len(times) < repeats or sum(times) < budget:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def matmul(shape: str, threads: int, bf16: bool) -> dict[str, float]:
    m, n, k = map(int, shape.split("x"))
    a, b, c, bias = torch.rand(m, k), torch.rand(k, n), torch.empty(m, n), torch.rand(n)
    weight, linear = b.T.contiguous(), torch.ops.mkldnn._linear_pointwise
    runs: dict[str, Callable[[], object]] = {
        "OpenBLAS": lambda: np.matmul(a.numpy(), b.numpy(), out=c.numpy()),
        "MKL": lambda: torch.mm(a, b, out=c),
        "oneDNN": lambda: linear(a, weight, None, "none", [], ""),
        "fused": lambda: linear(a, weight, bias, "relu", [], ""),
    }
    if bf16:
        a16, b16 = a.bfloat16(), b.bfloat16()
        runs["bf16"] = lambda: torch.mm(a16, b16)
    results = {}
    torch.set_num_threads(threads)
    with threadpool_limits(threads):
        for name, run in runs.items():
            results[name] = 2e-9 * m * n * k / seconds(run, 1, 3, 0.1)
            time.sleep(0.15 if threads > 1 else 0)  # for its spinning threads to fall asleep
    return results


def step(model: str, batch_size: int, seq_len: int, steps: int, mode: str) -> float:
    """`mode` may hold the words compiled, bf16 and lora."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, GPT2Config

    network: Any
    if model == "tiny":
        config = GPT2Config(vocab_size=257, n_positions=64, n_embd=128, n_layer=4, n_head=4)
        network = AutoModelForCausalLM.from_config(config)
    else:
        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for module in network.modules():
        if type(module).__name__ == "NewGELUActivation":
            module.forward = torch.nn.GELU(approximate="tanh")  # the same function, as one kernel
    if "lora" in mode:
        network = get_peft_model(network, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    network.eval()  # no dropout; gradients still flow
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], lr=1e-4, fused=True)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in mode):
            logits = network(tokens[:, :-1], use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    loss = torch.compile(loss_of) if "compiled" in mode else loss_of

    def run() -> None:
        loss(torch.randint(network.config.vocab_size, (batch_size, seq_len + 1))).backward()
        optimizer.step()
        optimizer.zero_grad()

    return seconds(run, 1 if steps == 1 else 2, steps)


def loss(tokens: int, width: int, vocabulary: int) -> float:
    hidden, head = ((torch.rand(rows, width) / 10).requires_grad_() for rows in [tokens, vocabulary])
    targets = torch.randint(vocabulary, (tokens,))
    return seconds(lambda: torch.nn.functional.cross_entropy(hidden @ head.T, targets).backward(), 0, 1)


def mnist(batch_size: int) -> float:
    """An epoch's time, from a sixth of one, on one thread."""
    torch.set_num_threads(1)
    network = torch.nn.Sequential(torch.nn.Linear(784, 50), torch.nn.Sigmoid(), torch.nn.Linear(50, 10))
    optimizer, images, targets = (
        torch.optim.SGD(network.parameters(), 0.1),
        torch.rand(10_000, 784),
        torch.rand(10_000, 10),
    )

    def run() -> None:
        for x, y in zip(images.split(batch_size), targets.split(batch_size), strict=True):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(network(x), y).backward()
            optimizer.step()

    return 6 * seconds(run, int(batch_size > 1), 1)


def fine_tune(model: str, data: str) -> float:
    """One pass of rank-8 LoRA at batch 4, as lean as plain PyTorch allows: no padding, and logits only for targets."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    examples = []
    for line in Path(data).read_text(encoding="utf-8").splitlines():
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        ids = torch.tensor(ids[: len(ids) - ids[::-1].index(tokenizer.eos_token_id)])
        examples.append((ids[:-1], ids[1:], torch.arange(len(ids) - 1), torch.arange(1, len(ids)) >= len(prompt)))
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    network = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-4, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def run() -> None:
        for first in range(0, len(examples), 4):
            # Positions that start again keep the examples apart.
            inputs, targets, positions, learned = map(torch.cat, zip(*examples[first : first + 4], strict=True))
            kept = learned.nonzero()[:, 0]
            logits = network(inputs[None], position_ids=positions[None], logits_to_keep=kept, use_cache=False).logits
            torch.nn.functional.cross_entropy(logits[0], targets[kept]).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return seconds(run, 0, 1)


def answer(model: str, data: str, max_tokens: int) -> dict[str, Any]:
    """Greedy replies to all the examples, as one batch padded on the left. Loading is not timed."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model, padding_side="left")
    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    asked = [json.loads(line)["messages"][:-1] for line in Path(data).read_text(encoding="utf-8").splitlines()]
    replies: list[str] = []

    def run() -> None:
        given = tokenizer.apply_chat_template(asked, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokens = network.generate(**given, do_sample=False, max_new_tokens=max_tokens)
        replies.extend(tokenizer.batch_decode(tokens[:, given["input_ids"].size(1) :], skip_special_tokens=True))

    return {"seconds": seconds(run, 0, 1), "replies": replies}


def bfs(arcs_file: str, vertices: int, sources: list[int]) -> float:
    from scipy.sparse import csgraph, csr_matrix

    arcs = np.fromfile(arcs_file, dtype=np.int32).reshape(-1, 2)
    offsets = np.searchsorted(arcs[:, 0], np.arange(vertices + 1))
    graph = csr_matrix((np.ones(len(arcs)), arcs[:, 1].copy(), offsets), shape=(vertices, vertices))
    return seconds(lambda: [csgraph.breadth_first_order(graph, source) for source in sources], 0, 1) / len(sources)


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    result = result if isinstance(result, dict) else {"seconds": result}
    print(json.dumps(result | {"mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}))

"""Trains a model of characters in PyTorch, by nanoGPT's recipe or by that of `quick`: the peer's side of recipes.py.

It prints each validation's loss, beside the seconds that the steps before it took.
"""

import json
import math
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

CONTEXT = 64


class Muon(torch.optim.Optimizer):
    """As torch.optim.Muon, but in f32: its own products are in bf16, which is slow on a processor without that."""

    def __init__(self, matrices: Iterable[torch.Tensor], momentum: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for matrix in group["params"]:
            mean = self.state[matrix].setdefault("mean", torch.zeros_like(matrix))
            ahead = matrix.grad.lerp(mean.lerp_(matrix.grad, 1 - group["momentum"]), group["momentum"])
            is_tall = matrix.size(0) > matrix.size(1)
            wide = (ahead.T if is_tall else ahead) / ahead.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = wide @ wide.T
                wide = wide.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
            matrix.sub_(wide.T if is_tall else wide, alpha=group["lr"] * 0.2 * math.sqrt(max(matrix.shape)))


def classic(vocabulary: int, steps: int) -> tuple[Any, list[torch.optim.Optimizer], list[float], int]:
    """The model, its optimisers, each step's rate, and the batch size."""
    sizes = {"n_positions": CONTEXT, "n_embd": 128, "n_layer": 4, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    plain = {"activation_function": "gelu_pytorch_tanh", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", vocab_size=vocabulary, **sizes, **plain))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == n], "weight_decay": 0.1 * (n - 1)} for n in [1, 2]
    ]
    rising = [1e-5 * step for step in range(1, 101)]
    falling = [1e-4 + 4.5e-4 * (1 + math.cos(math.pi * step / (steps - 101))) for step in range(steps - 100)]
    return model, [torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)], rising + falling, 12


def quick(vocabulary: int, steps: int) -> tuple[Any, list[torch.optim.Optimizer], list[float], int]:
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "rope_parameters": {"rope_theta": 4.0 * CONTEXT}}
    model: Any = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("qwen3", vocab_size=vocabulary, **sizes, **heads)
    )
    torch.nn.init.normal_(model.model.embed_tokens.weight, std=0.06)
    for block in model.model.layers:
        torch.nn.init.zeros_(block.self_attn.o_proj.weight)
        torch.nn.init.zeros_(block.mlp.down_proj.weight)
    matrices = [p for p in model.model.layers.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [torch.optim.AdamW(rest, betas=(0.9, 0.95), weight_decay=0, fused=True), Muon(matrices, 0.8)]
    peak = min(0.015, float(f"{0.135 / math.sqrt(steps):.1e}"))
    return model, optimizers, [peak * min(1, (1 - step / (steps - 1)) / 0.7) for step in range(steps)], 16


def train(text: str, recipe: str, steps: int, every: int) -> list[tuple[float, float]]:
    torch.manual_seed(0)
    characters, tokens = torch.tensor(list(Path(text).read_bytes())).unique(return_inverse=True)
    training, held_out = tokens.tensor_split([int(0.9 * len(tokens))])
    model, optimizers, rates, batch_size = {"classic": classic, "quick": quick}[recipe](len(characters), steps)
    windows = training.unfold(0, CONTEXT + 1, CONTEXT)
    order = torch.cat([torch.randperm(len(windows)) for _ in range(steps * batch_size // len(windows) + 1)])

    def summed_loss(some: torch.Tensor) -> torch.Tensor:
        logits = model(some[:, :-1], use_cache=False).logits
        return cross_entropy(logits.flatten(0, 1), some[:, 1:].flatten(), reduction="sum")

    points, seconds = [], 0.0
    for step, (rate, batch) in enumerate(zip(rates, order.split(batch_size), strict=False), 1):
        start = time.perf_counter()
        (summed_loss(windows[batch]) / (batch_size * CONTEXT)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        seconds += time.perf_counter() - start
        if step % every == 0:
            with torch.no_grad():
                judged = held_out.unfold(0, CONTEXT + 1, CONTEXT)
                points.append(
                    (seconds, sum(summed_loss(some).item() for some in judged.split(32)) / judged[:, 1:].numel())
                )
    return points


if __name__ == "__main__":
    print(json.dumps({"points": train(*json.loads(sys.argv[1]))}))

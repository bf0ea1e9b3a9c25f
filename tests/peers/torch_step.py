"""Times one eager training step with random weights, for gpu_report.py. It needs PyTorch and nothing else.

Arguments: `gpt2`, or a Llama's config.json for rank-8 LoRA; the batch's size and length; `f32` or `f16`; and `cpu` or
`accelerator`.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

try:
    import torch
    from torch import Tensor, nn
    from torch.nn import functional as F
except ImportError:
    print(json.dumps({"peer": "PyTorch is not installed"}))
    sys.exit()

RANK = 8


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is [batch, length, heads, head size]."""
    queries, keys, values = (part.transpose(1, 2) for part in (queries, keys, values))
    sharing = queries.shape[1] // keys.shape[1]
    if sharing > 1:
        # PyTorch's fused kernel for f32 wants as many heads of each.
        keys, values = (part.repeat_interleave(sharing, dim=1) for part in (keys, values))
    return F.scaled_dot_product_attention(queries, keys, values, is_causal=True).transpose(1, 2).flatten(2)


class Gpt2Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 3 * 768))
        self.out = nn.Linear(768, 768)
        self.mlp = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU("tanh"), nn.Linear(3072, 768))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(attend(*self.qkv(x).unflatten(2, (3, 12, 64)).unbind(2)))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        self.body = nn.Sequential(*(Gpt2Block() for _ in range(12)), nn.LayerNorm(768))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(self.body(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]), self.tokens.weight)


class Adapted(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(inputs, RANK, bias=False), nn.Linear(RANK, outputs, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.base(x), self.adapter(x), alpha=2)


class LlamaBlock(nn.Module):
    angles: Tensor

    def __init__(self, config: dict[str, Any], length: int) -> None:
        super().__init__()
        width, wide = config["hidden_size"], config["intermediate_size"]
        self.head = width // config["num_attention_heads"]
        narrow = self.head * config["num_key_value_heads"]
        self.norm1, self.norm2 = (nn.RMSNorm(width).requires_grad_(False) for _ in range(2))
        self.projections = nn.ModuleList(Adapted(width, outputs) for outputs in (width, narrow, narrow))
        self.out, self.down = Adapted(width, width), Adapted(wide, width)
        self.gate, self.up = Adapted(width, wide), Adapted(width, wide)
        rates = config["rope_theta"] ** (-torch.arange(0, self.head, 2) / self.head)
        angles = torch.outer(torch.arange(length), rates).repeat(1, 2)[:, None]
        self.register_buffer("angles", torch.stack([angles.cos(), angles.sin()]))

    def turn(self, x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return x * self.angles[0] + torch.cat([-high, low], dim=-1) * self.angles[1]

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        queries, keys, values = (project(normed).unflatten(2, (-1, self.head)) for project in self.projections)
        x = x + self.out(attend(self.turn(queries), self.turn(keys), values))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, config: dict[str, Any], length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config["vocab_size"], config["hidden_size"]).requires_grad_(False)
        blocks = (LlamaBlock(config, length) for _ in range(config["num_hidden_layers"]))
        self.body = nn.Sequential(*blocks, nn.RMSNorm(config["hidden_size"]).requires_grad_(False))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(self.body(self.tokens(tokens)), self.tokens.weight)


def main(shape: str, size: int, length: int, in_f16: bool, on_cpu: bool) -> dict[str, Any]:
    found = {"cuda": torch.cuda, "mps": torch.backends.mps, "xpu": torch.xpu}
    device = "cpu" if on_cpu else next((name for name, module in found.items() if module.is_available()), None)
    if device is None:
        return {"peer": f"PyTorch {torch.__version__} sees no GPU"}
    model = (Gpt2() if shape == "gpt2" else Llama(json.loads(Path(shape).read_text()), length)).to(device)
    nn.init.normal_(model.tokens.weight, std=0.02)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, scaler = torch.optim.AdamW(trained, lr=1e-4, fused=True), torch.amp.GradScaler(device, enabled=in_f16)
    tokens, times = torch.randint(model.tokens.num_embeddings, [size, length + 1], device=device), []
    for _ in range(3 if on_cpu else 8):
        start = time.perf_counter()
        with torch.autocast(device, torch.float16, enabled=in_f16):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()  # waits for all of the step
        times.append(time.perf_counter() - start)
    return {"peer": f"PyTorch {torch.__version__}, eager, {device}", "step_ms": 1e3 * statistics.median(times[2:])}


if __name__ == "__main__":
    shape, size, length, precision, where = sys.argv[1:]
    print(json.dumps(main(shape, int(size), int(length), precision == "f16", where == "cpu")))

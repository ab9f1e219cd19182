"""The PyTorch side of tools/nanogpt.py: a character-level GPT-2 with nanoGPT's CPU settings.

Eager mode in f32, with SDPA and fused AdamW. Writes a summary.json with runner's metric names.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from torch.nn import Parameter
from torch.nn.functional import (
    cross_entropy,
    embedding,
    gelu,
    layer_norm,
    linear,
    scaled_dot_product_attention,
)

LAYERS = 4
HEADS = 4
WIDTH = 128
CONTEXT = 64
INIT_STD = 0.02
TRAIN_SHARE = 0.9
BATCH_SIZE = 12
LR = 1e-3
WARMUP_STEPS = 100
FLOOR = 0.1


def matrix(rows: int, cols: int, std: float = INIT_STD) -> torch.Tensor:
    return Parameter(std * torch.randn(rows, cols))


def gains() -> torch.Tensor:
    return Parameter(torch.ones(WIDTH))


def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return layer_norm(x, (WIDTH,), weight)


class Block:
    def __init__(self) -> None:
        residual_std = INIT_STD / math.sqrt(2 * LAYERS)
        self.attention_norm = gains()
        self.qkv = matrix(3 * WIDTH, WIDTH)
        self.out = matrix(WIDTH, WIDTH, residual_std)
        self.mlp_norm = gains()
        self.up = matrix(4 * WIDTH, WIDTH)
        self.down = matrix(WIDTH, 4 * WIDTH, residual_std)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        qkv = linear(norm(x, self.attention_norm), self.qkv).split(WIDTH, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in qkv)
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), self.out)
        return x + linear(gelu(linear(norm(x, self.mlp_norm), self.up)), self.down)


class Model:
    def __init__(self, vocab_size: int) -> None:
        self.tokens = matrix(vocab_size, WIDTH)
        self.positions = matrix(CONTEXT, WIDTH)
        self.blocks = [Block() for _ in range(LAYERS)]
        self.final_norm = gains()
        self.parameters = [self.tokens, self.positions, self.final_norm]
        self.parameters += [p for block in self.blocks for p in vars(block).values()]

    def loss(self, windows: torch.Tensor) -> torch.Tensor:
        x = embedding(windows[:, :-1], self.tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        logits = linear(norm(x, self.final_norm), self.tokens)
        return cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def random_batch(ids: torch.Tensor) -> torch.Tensor:
    windows = ids.unfold(0, CONTEXT + 1, 1)
    return windows[torch.randint(len(windows), (BATCH_SIZE,))]


@torch.no_grad()
def evaluate(model: Model, ids: torch.Tensor) -> float:
    """On all the windows of the split, end to end."""
    windows = ids.unfold(0, CONTEXT + 1, CONTEXT)
    return sum(model.loss(some).item() * len(some) for some in windows.split(64)) / len(windows)


def learning_rate(step: int, steps: int) -> float:
    if step < WARMUP_STEPS:
        return LR * (step + 1) / (WARMUP_STEPS + 1)
    progress = (step - WARMUP_STEPS) / (steps - WARMUP_STEPS)
    return LR * (FLOOR + (1 - FLOOR) * (1 + math.cos(math.pi * progress)) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)

    text = args.text.read_bytes().decode()
    vocabulary = {character: i for i, character in enumerate(sorted(set(text)))}
    ids = torch.tensor([vocabulary[character] for character in text])
    train, validation = ids.tensor_split([int(TRAIN_SHARE * len(ids))])

    model = Model(len(vocabulary))
    groups = [
        {"params": [p for p in model.parameters if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters if p.ndim != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.99), fused=True)
    print(f"{sum(p.numel() for p in model.parameters):,} parameters; threads: {args.threads}")
    print(f"step 0: validation loss {evaluate(model, validation):.4f}", flush=True)

    start = time.perf_counter()
    for step in range(args.steps):
        model.loss(random_batch(train)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters, 1.0, foreach=True)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, args.steps)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - start

    loss = evaluate(model, validation)
    print(f"step {args.steps}: validation loss {loss:.4f}")
    args.out.mkdir(parents=True, exist_ok=True)
    summary = {"steps": args.steps, "metrics": {"perf.train_seconds": seconds, "eval.loss": loss}}
    (args.out / "summary.json").write_text(json.dumps(summary) + "\n")


if __name__ == "__main__":
    main()

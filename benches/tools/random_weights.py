"""Write a checkpoint with random bf16 weights, from its config.

Tensors are streamed from a small pool of random numbers, so this needs little memory.
"""

import argparse
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benches.harness.case import WEIGHTS
from benches.harness.files import Table

SEED = 0
STD = 0.02
POOL = 1 << 24
# Values copied from the pool at a time. A prime, so that chunks do not align with rows.
CHUNK = 1_000_003
DTYPES = {"BF16": torch.bfloat16, "F32": torch.float32}
Shapes = dict[str, tuple[int, ...]]


def stored_as(name: str) -> str:
    """transformers keeps the positions of Voxtral's encoder in f32, even in a bf16 model."""
    return "F32" if name == "audio_tower.embed_positions.weight" else "BF16"


def byte_size(name: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * DTYPES[stored_as(name)].itemsize


def chunks(name: str, count: int, pool: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor's values, a part at a time."""
    if name.endswith(("norm.weight", "layer_scalar")):
        # Gemma 4 does not scale its scores. With keys of unit size, rounding would decide them.
        yield torch.ones(count) * (count**-0.5 if "k_norm" in name and count >= 256 else 1)
        return
    rng = random.Random(name)
    for done in range(0, count, CHUNK):
        start = rng.randrange(POOL - CHUNK)
        yield pool[start : start + min(CHUNK, count - done)]


def write_shard(path: Path, shapes: Shapes, pool: torch.Tensor) -> None:
    # The safetensors library's order: wider types first, then by name.
    names = sorted(shapes, key=lambda name: (-DTYPES[stored_as(name)].itemsize, name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        offsets = [end, end := end + byte_size(name, shapes[name])]
        header[name] = {"dtype": stored_as(name), "shape": shapes[name], "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for values in chunks(name, math.prod(shapes[name]), pool):
                file.write(values.to(DTYPES[stored_as(name)]).view(torch.uint8).numpy())


def random_pool() -> torch.Tensor:
    return (STD * torch.randn(POOL, generator=torch.Generator().manual_seed(SEED))).bfloat16()


def decoder_shapes(config: Table) -> Shapes:
    settings = AutoConfig.for_model(**config)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(settings).state_dict()
    if settings.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=json.loads, help="the text of config.json")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    write_shard(args.out / WEIGHTS, decoder_shapes(args.config), random_pool())
    # Written last, so that a folder with a config.json is complete.
    (args.out / "config.json").write_text(json.dumps(args.config, indent=2) + "\n")


if __name__ == "__main__":
    main()

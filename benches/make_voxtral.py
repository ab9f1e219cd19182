"""Write a random checkpoint with Voxtral-Mini-3B-2507's config and tensors: 9.4 GB in two shards.

Tensors are streamed from a small pool of random numbers, so this needs little memory.
"""

import argparse
import json
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/fixtures/scripts"))

from common import write_json
from voxtral_layout import MINI_3B, Sizes, tensor_shapes, write_configs, write_real_tekken

SEED = 0
STD = 0.02
SHARD_BYTES = 5 * 10**9  # The default of save_pretrained in transformers 4.
POOL = 1 << 24
# A prime, so that runs do not start where rows do.
RUN = 1_000_003
DTYPES = {"BF16": torch.bfloat16, "F32": torch.float32}
Shapes = dict[str, tuple[int, ...]]


def stored_as(name: str) -> str:
    """transformers keeps the encoder's positions in f32, even in a bf16 model."""
    return "F32" if name == "audio_tower.embed_positions.weight" else "BF16"


def byte_size(name: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * DTYPES[stored_as(name)].itemsize


def split(shapes: Shapes, limit: int) -> list[Shapes]:
    shards: list[Shapes] = [{}]
    used = 0
    for name, shape in shapes.items():
        size = byte_size(name, shape)
        if used and used + size > limit:
            shards.append({})
            used = 0
        shards[-1][name] = shape
        used += size
    return shards


def runs(name: str, count: int, pool: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor's values, a part at a time."""
    if name.endswith("norm.weight"):
        yield torch.ones(count)
        return
    rng = random.Random(name)
    for done in range(0, count, RUN):
        start = rng.randrange(POOL - RUN)
        yield pool[start : start + min(RUN, count - done)]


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
            for values in runs(name, math.prod(shapes[name]), pool):
                file.write(values.to(DTYPES[stored_as(name)]).view(torch.uint8).numpy())


def write_checkpoint(folder: Path, sizes: Sizes, shard_bytes: int) -> None:
    write_configs(folder, sizes, "bfloat16")
    write_real_tekken(folder)
    pool = (STD * torch.randn(POOL, generator=torch.Generator().manual_seed(SEED))).bfloat16()
    shapes = tensor_shapes(sizes)
    shards = split(shapes, shard_bytes)
    weight_map: dict[str, str] = {}
    for i, shard in enumerate(shards, 1):
        file = f"model-{i:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / file, shard, pool)
        weight_map |= dict.fromkeys(shard, file)
    parameters = sum(map(math.prod, shapes.values()))
    size = sum(byte_size(name, shape) for name, shape in shapes.items())
    index = {
        "metadata": {"total_parameters": parameters, "total_size": size},
        "weight_map": dict(sorted(weight_map.items())),
    }
    write_json(folder / "model.safetensors.index.json", index)
    print(f"{folder}: {parameters:,} parameters, {size / 1e9:.2f} GB, {len(shards)} shards")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    args = parser.parse_args()
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        parser.error(f"{args.out} is not a new or empty folder")
    write_checkpoint(args.out, MINI_3B, SHARD_BYTES)


if __name__ == "__main__":
    main()

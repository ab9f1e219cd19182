"""Write a random checkpoint with Voxtral-Mini-3B-2507's layout: 9.4 GB in two shards."""

import argparse
import math
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/fixtures/scripts"))

from benches.tools.random_weights import Shapes, byte_size, random_pool, write_shard
from common import write_json
from voxtral_layout import MINI_3B, Sizes, tensor_shapes, write_configs, write_real_tekken

SHARD_BYTES = 5 * 10**9  # The default of save_pretrained in transformers 4.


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


def write_checkpoint(folder: Path, sizes: Sizes, shard_bytes: int) -> None:
    write_configs(folder, sizes, "bfloat16")
    write_real_tekken(folder)
    pool = random_pool()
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

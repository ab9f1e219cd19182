"""Layers of real models' shapes with random weights, in runner and in `transformers`.

A forward pass is a step that trains only the final norm. The vocabulary is small, so that the
layers take the time. Exits 1 if the sides' losses differ.
"""

import argparse
import json
import math
import os
import tempfile
from pathlib import Path

from benches.harness.console import MIB, parse_with_runner, print_table, progress
from benches.harness.files import Table, write_recipe
from benches.harness.inputs import random_target, write_rows
from benches.harness.process import Command, module, run_child
from benches.harness.training import LOSS_TOLERANCE, run_side
from benches.harness.workloads import adamw

VOCAB, LENGTH, STEPS = 1024, 513, 4
LINEAR, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"
PASSES = {"forward": ["norm.weight"], "step": ["layers.*"]}


def layers(model_type: str, width: int, mlp: int, heads: int, kv: int, *types: str) -> Table:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": len(types)}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv, "vocab_size": VOCAB}
    return {"model_type": model_type, "layer_types": types, "pad_token_id": None, **sizes}


MODELS: dict[str, Table] = {
    "Qwen3-30B-A3B": layers("qwen3_moe", 2048, 6144, 32, 4, FULL)
    | {"head_dim": 128, "norm_topk_prob": True},
    "Qwen3.5-4B": layers("qwen3_5_text", 2560, 9216, 16, 4, LINEAR, FULL),
    "Qwen3.5-35B-A3B": layers("qwen3_5_moe_text", 2048, 512, 16, 2, LINEAR),
    "gemma-3-4b": layers("gemma3_text", 2560, 10240, 8, 4, SLIDING, FULL),
    "gemma-4-E2B": layers("gemma4_text", 1536, 6144, 8, 1, SLIDING, FULL, SLIDING, FULL)
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "vocab_size_per_layer_input": VOCAB},
    "gemma-4-26B-A4B": layers("gemma4_text", 2816, 2112, 16, 8, FULL)
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704},
}


def measure(name: str, kind: str, args: argparse.Namespace, scratch: Path) -> list[str]:
    config = MODELS[name]
    write_rows(scratch / "data.jsonl", STEPS, LENGTH, LENGTH - 1, VOCAB)
    source = random_target(config, scratch / "recipe", scratch)
    tables: dict[str, Table] = {
        "model": {"source": str(source), "trainable": PASSES[kind]},
        "data": {"kind": "tokenized", "path": "data.jsonl", "order": "sequential"}
        | {"seq_len": LENGTH},
        "train": {"steps": STEPS, "batch_size": 1, "clip_norm": 1.0, "threads": args.threads},
        "export": {"model": False},
    }
    recipe = write_recipe(scratch / "recipe.toml", tables | adamw(1e-5))
    has_experts = "moe" in json.dumps(config)
    theirs = module("baselines.pretrained", recipe)
    commands: dict[str, Command] = {"runner": [args.runner, recipe, "--force"]}
    commands["eager"] = [*theirs, "--experts", "grouped_mm"] if has_experts else theirs
    if has_experts and kind == "forward":
        commands["experts in a loop"] = theirs
    if args.compile:
        commands["compiled"] = [*commands["eager"], "--compile"]
    sides = {side: run_side(command, False, scratch) for side, command in commands.items()}
    progress(f"{name}, {kind}: " + ", ".join(f"{k} {v.seconds:.3f} s" for k, v in sides.items()))
    own = sides.pop("runner")
    for other in sides.values():
        pairs = zip(own.losses, other.losses, strict=True)
        if not all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE["f32"]) for a, b in pairs):
            raise SystemExit(f"{name}: the losses {own.losses} are not {other.losses}")
    best = min(sides.values(), key=lambda side: side.seconds)
    plan = json.loads(run_child([args.runner, "plan", recipe, "--json"], scratch).stdout)
    peaks = (own.peak_bytes, plan["estimate"]["memory_bytes"], best.peak_bytes)
    times = (own.seconds, best.seconds, best.seconds / own.seconds)
    return [name, kind, *(f"{x:.2f}" for x in times), *(f"{x / MIB:,.0f}" for x in peaks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="default: all")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile")
    args = parse_with_runner(parser)
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    rows = []
    for name in args.model or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            rows += [measure(name, kind, args, Path(scratch)) for kind in PASSES]
    times, peaks = ["runner, s", "PyTorch, s", "Speed ratio"], ["Peak MiB", "Planned", "PyTorch's"]
    print_table(["Layers of", "Pass", *times, *peaks], rows, labels=2)


if __name__ == "__main__":
    main()

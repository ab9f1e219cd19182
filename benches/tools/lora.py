"""Time a LoRA step on SmolLM2-360M beside PEFT's, and measure the memory of one on SmolLM2-1.7B.

Both sides start from the same adapter, of rank 16 on every projection, and read one sample of 512
tokens in a step. Exits 1 if their losses disagree.
"""

import argparse
import math
import shutil
import tempfile
from pathlib import Path

from benches.harness.console import MIB, parse_with_runner, print_table, progress
from benches.harness.files import Table, write_recipe
from benches.harness.inputs import write_rows
from benches.harness.process import Command, module, run_child, smollm2
from benches.harness.training import LOSS_TOLERANCE, Side, run_side
from benches.harness.workloads import adamw

LENGTH = 512


def write_inputs(folder: Path, size: str, precision: str, steps: int, threads: int) -> Path:
    write_rows(folder / "data.jsonl", steps, LENGTH, LENGTH - 1, 49152)
    train = {"steps": steps, "batch_size": 1, "clip_norm": 1.0, "precision": precision}
    data = {"kind": "tokenized", "path": "data.jsonl", "seq_len": LENGTH, "order": "sequential"}
    tables: dict[str, Table] = {
        "model": {"source": str(smollm2(size))},
        "lora": {"rank": 16, "alpha": 32},
        "data": data,
        **adamw(1e-4),
        "train": train | {"device": "cpu", "threads": threads},
    }
    return write_recipe(folder / "recipe.toml", tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--skip-large", action="store_true", help="leave out SmolLM2-1.7B")
    args = parse_with_runner(parser)
    rows: list[list[str]] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def measure(size: str, label: str, command: Command) -> Side:
            side = run_side(command, False, folder)
            cells = [f"{side.seconds:.2f}", f"{side.peak_bytes / MIB:,.0f}"]
            rows.append([size, label, *cells, f"{side.losses[-1]:.4f}"])
            progress(", ".join(rows[-1]))
            return side

        recipe = write_inputs(folder, "360M", args.precision, 4, args.threads)
        run_child([args.runner, recipe, "--set=train.steps=0", "--out", folder / "first"], folder)
        shutil.move(folder / "first/adapter", folder / "initial")
        runner: Command = [args.runner, recipe, "--force"]
        int8: Command = [*runner, "--set=lora.base_precision=int8"]
        eager = measure("360M", "PEFT", module("baselines.lora", recipe))
        ours = measure("360M", "runner", runner)
        measure("360M", "PEFT, compiled", module("baselines.lora", recipe, "--compile"))
        measure("360M", "runner, int8 base", int8)
        if not args.skip_large:
            write_inputs(folder, "1.7B", args.precision, 2, args.threads)
            measure("1.7B", "runner, int8 base", int8)
            measure("1.7B", "runner, `recompute`", [*runner, "--set=train.recompute=true"])
    print_table(["SmolLM2", "Side", "Step, s", "Peak MiB", "Last loss"], rows, labels=2)
    pairs = zip(ours.losses, eager.losses, strict=True)
    if not all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE[args.precision]) for a, b in pairs):
        raise SystemExit(f"the losses disagree: {ours.losses} and {eager.losses}")


if __name__ == "__main__":
    main()

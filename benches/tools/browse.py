"""How long it takes to plan a sweep of 1,000 trials, and to list 3,000 runs."""

import os
import shutil
import statistics
import tempfile
from pathlib import Path

from benches.harness.console import parse_runner
from benches.harness.files import ROOT
from benches.harness.process import run_child

RUNS = 3000
REPEATS = 5
RECIPE = f"""
vars = {{ lr = 1e-3, width = 16 }}
optimizer.adamw.lr = "${{vars.lr}}"
train.steps = 2

[model]
kind = "llama"
vocab_size = 320
hidden_size = "${{vars.width}}"
intermediate_size = "${{4 * vars.width}}"
num_hidden_layers = 2
num_attention_heads = 2

[data]
kind = "tokenized"
path = '{ROOT / "tests/fixtures/training/samples.jsonl"}'
holdout = 4
"""
SWEEP = f"""
extends = "one.toml"
sweep.seeds = 2
sweep.grid."vars.lr" = {[number / 1e4 for number in range(1, 26)]}
sweep.grid."vars.width" = {list(range(16, 176, 16))}
sweep.variants.optimizer = {{ adamw = {{}}, muon = {{ "optimizer.muon.lr" = "${{vars.lr}}" }} }}
"""


def main() -> None:
    runner = parse_runner(__doc__)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "one.toml").write_text(RECIPE)
        (scratch / "sweep.toml").write_text(SWEEP)

        def seconds(command: str) -> float:
            return run_child([runner, *command.split()], scratch, cwd=scratch).seconds

        # Copies of one run, each with a learning rate and an id of its own.
        seconds("one.toml --out results/one/first")
        first = scratch / "results/one/first"
        own_id = (first / "lock.json").read_text().split('"id": "')[1][:12]
        for number in range(1, RUNS):
            copy = shutil.copytree(first, first.with_name(str(number)), copy_function=os.link)
            edits = {"recipe.toml": ("lr = 0.001", f"lr = {number}e-7")}
            edits |= dict.fromkeys(["lock.json", "summary.json"], (own_id, f"{number:012x}"))
            for file, (old, new) in edits.items():
                (copy / file).unlink()
                (copy / file).write_text((first / file).read_text().replace(old, new))
        filtered = "list --where optimizer.adamw.lr<1e-4 --sort eval.loss"
        for command in ["plan sweep.toml", "list", filtered]:
            median = statistics.median(seconds(command) for _ in range(REPEATS))
            print(f"runner {command}: {median:.2f} s")


if __name__ == "__main__":
    main()

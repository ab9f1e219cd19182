"""The same steps on one and on two single-threaded ranks. Needs a build with `--features mpi`."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from benches.harness.console import parse_with_runner, print_table
from benches.harness.files import ROOT, median_seconds, read_steps
from benches.harness.process import Command, run_child

RECIPE = ROOT / "recipes/ivme_smoke.toml"
SETTINGS = ["data.seq_len=256", "train.steps=4", "train.threads=1", "eval.batches=1"]
SAMPLES = 8
ROUNDS = 2


def step_seconds(runner: Path, ranks: int, optimizer: list[str]) -> float:
    root = ["--allow-run-as-root"] * (os.geteuid() == 0)
    split = ["train.batch_size=2", f"train.accumulate={SAMPLES // 2 // ranks}"]
    with tempfile.TemporaryDirectory() as name:
        command: Command = [
            *("mpirun", *root),
            *("-n", ranks, runner, RECIPE, "--out", Path(name) / "run"),
            *(f"--set={setting}" for setting in SETTINGS + split + optimizer),
        ]
        run_child(command, Path(name))
        return median_seconds(read_steps(Path(name) / "run"))


def main() -> None:
    runner = parse_with_runner(argparse.ArgumentParser(description=__doc__)).runner
    rows = []
    for name, optimizer in [("Muon and AdamW", []), ("AdamW", ["optimizer.muon=false"])]:
        turns = [
            [step_seconds(runner, ranks, optimizer) for ranks in (1, 2)] for _ in range(ROUNDS)
        ]
        one, two = map(statistics.mean, zip(*turns, strict=True))
        rows.append([name, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}"])
    print_table(["Optimizer", "1 rank, s", "2 ranks, s", "Speed-up"], rows)


if __name__ == "__main__":
    main()

"""Time nanoGPT's character-level Shakespeare run in runner and in PyTorch.

The sides run in turn, each in a process of its own. They draw different weights and batches, so
their losses differ as two seeds do. Each is scored on the whole validation split.
Exits 1 if a side fails.
"""

# Keep torch out of this process: a child's peak RSS starts from its parent's.
import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benches.harness.console import MIB, parse_with_runner, print_table
from benches.harness.files import ROOT
from benches.harness.process import Command, module, run_child

RECIPE = ROOT / "recipes/published/nanogpt_shakespeare.toml"
STEPS = 2000
SEEDS = [1337, 1338, 1339]
# runner's exit code for a finished run that missed the published loss, as a shortened one will.
MISSED_EXPECTATION = 3


@dataclass(frozen=True)
class Measurement:
    wall_seconds: float
    train_seconds: float
    loss: float
    peak_bytes: int


def runner_command(runner: Path, text: Path, steps: int, threads: int, seed: int) -> list[str]:
    settings = {
        "seed": seed,
        "eval.order": "sequential",
        "data.path": str(text),
        "train.steps": steps,
        "train.threads": threads,
        "train.device": "cpu",
    }
    command = [str(runner.resolve()), str(RECIPE), "--unset", "eval.batches"]
    for key, value in settings.items():
        command += ["--set", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    return command


def pytorch_command(text: Path, steps: int, threads: int, seed: int) -> Command:
    flags = [f"--steps={steps}", f"--threads={threads}", f"--seed={seed}"]
    return module("baselines.nanogpt", text, *flags)


def measure(command: Command) -> Measurement:
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary, "run")
        done = run_child([*command, "--out", out], Path(temporary), success=(0, MISSED_EXPECTATION))
        metrics = json.loads((out / "summary.json").read_bytes())["metrics"]
    return Measurement(
        done.seconds, metrics["perf.train_seconds"], metrics["eval.loss"], done.peak_bytes
    )


def print_results(results: dict[str, Measurement]) -> None:
    header = ["Program", "Whole process, s", "In steps, s", "Validation loss", "Peak MiB"]
    rows = []
    for name, result in results.items():
        seconds = [f"{result.wall_seconds:.1f}", f"{result.train_seconds:.1f}"]
        rows.append([name, *seconds, f"{result.loss:.4f}", f"{result.peak_bytes / MIB:.0f}"])
    print_table(header, rows)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument("--steps", type=int, default=STEPS, help=f"default: {STEPS}")
    args = parse_with_runner(parser)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    return args


def main() -> None:
    args = parse_args()
    results = {}
    for seed in SEEDS:
        settings = (args.text, args.steps, args.threads, seed)
        results[f"runner, seed {seed}"] = measure(runner_command(args.runner, *settings))
        results[f"PyTorch, seed {seed}"] = measure(pytorch_command(*settings))
    print_results(results)
    print(f"Steps: {args.steps}; threads: {args.threads}.")


if __name__ == "__main__":
    main()

"""Score GPT-2 on PIQA and LAMBADA in runner and in lm-evaluation-harness.

The sides run in turn, each in a process of its own. runner's time is its whole process, and the
harness's only its scoring, at each of several batch sizes. Exits 1 if their scores differ.
"""

import argparse
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benches.harness.console import MIB, parse_with_runner, print_table, progress
from benches.harness.files import ROOT
from benches.harness.process import Command, module, run_child

TASKS: dict[str, dict[str, Any]] = {
    "piqa": {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{goal}}\nAnswer:",
        "doc_to_choice": "{{[sol1, sol2]}}",
        "doc_to_target": "label",
    },
    "lambada": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
        "doc_to_target": "{{' '+text.split(' ')[-1]}}",
    },
}
HARNESS_NAMES = {"accuracy": "acc", "accuracy_norm": "acc_norm", "perplexity": "perplexity"}


@dataclass(frozen=True)
class Side:
    program: str
    seconds: float
    peak_bytes: int
    scores: dict[str, float]


def in_runner(name: str, rows: Path, args: argparse.Namespace, scratch: Path) -> Side:
    table = f"eval.tasks.{name}"
    command: Command = [
        *[args.runner, ROOT / f"recipes/published/{name}.toml", "--out", scratch / "run"],
        *[f"--set={table}.path={json.dumps(str(rows))}", f"--set={table}.limit={args.limit}"],
        *[f"--set=train.threads={args.threads}", "--set=train.device=cpu", "--unset=expect"],
    ]
    process = run_child(command, scratch)
    metrics = json.loads((scratch / "run/summary.json").read_bytes())["metrics"]
    scores = {
        key: metrics[full] for key in HARNESS_NAMES if (full := f"eval.{name}.{key}") in metrics
    }
    return Side("runner", process.seconds, process.peak_bytes, scores)


def in_harness(name: str, rows: Path, args: argparse.Namespace, scratch: Path) -> list[Side]:
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}}
    task = {"task": "local", "test_split": "test"} | source | TASKS[name]
    (scratch / "local.yaml").write_text(json.dumps(task))
    flags = [f"--limit={args.limit}", f"--threads={args.threads}", "--batch-sizes"]
    process = run_child(module("baselines.tasks", scratch, *flags, *args.batch_sizes), scratch)
    return [
        Side(
            f"lm_eval, batches of {found['batch_size']}",
            found["seconds"],
            process.peak_bytes,
            {
                ours: found[key]
                for ours, name in HARNESS_NAMES.items()
                if (key := f"{name},none") in found
            },
        )
        for found in map(json.loads, process.stdout.splitlines())
    ]


def as_row(name: str, side: Side) -> list[str]:
    scores = ", ".join(f"{key} {value:.4f}" for key, value in side.scores.items())
    return [name, side.program, scores, f"{side.seconds:.1f}", f"{side.peak_bytes / MIB:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("piqa", type=Path, help="PIQA's valid.jsonl, with its labels")
    parser.add_argument("lambada", type=Path, help="lambada_test.jsonl")
    parser.add_argument("--limit", type=int, default=300, help="rows of each; default: 300")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 16])
    args = parse_with_runner(parser)
    table, agree = [], True
    with tempfile.TemporaryDirectory() as temporary:
        for name in TASKS:
            progress(name)
            rows, scratch = getattr(args, name).resolve(), Path(temporary, name)
            ours = in_runner(name, rows, args, scratch)
            table.append(as_row(name, ours))
            for theirs in in_harness(name, rows, args, scratch):
                table.append(as_row(name, theirs))
                agree &= ours.scores.keys() == theirs.scores.keys() and all(
                    math.isclose(value, theirs.scores[key], rel_tol=1e-4)
                    for key, value in ours.scores.items()
                )
    print_table(["Task", "Program", "Scores", "Seconds", "Peak MiB"], table, labels=3)
    if not agree:
        raise SystemExit("the scores differ")


if __name__ == "__main__":
    main()

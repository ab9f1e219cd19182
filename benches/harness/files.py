"""Writing a recipe, and reading and writing what a run records."""

import json
import statistics
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

Table = dict[str, Any]


def write_recipe(path: Path, tables: dict[str, Table]) -> Path:
    lines = []
    for name, table in tables.items():
        pairs = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items())
        lines += [f"[{name}]", *pairs, ""]
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_steps(run: Path) -> list[Table]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "train.loss" in line]


def median_seconds(steps: list[Table]) -> float:
    """The first fifth of the steps, and at least one, is warm-up."""
    return statistics.median(step["perf.step_seconds"] for step in steps[max(1, len(steps) // 5) :])


def write_run(out: Path, steps: list[Table], metrics: Table) -> None:
    """Write a baseline's metrics.jsonl and summary.json in runner's format."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    (out / "summary.json").write_text(json.dumps({"metrics": metrics}) + "\n")

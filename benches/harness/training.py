"""Running the sides of a training workload, and judging whether they did the same work."""

import json
import math
import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from benches.harness.case import Case
from benches.harness.console import progress
from benches.harness.costs import state_bytes, step_flops
from benches.harness.files import Table, median_seconds, read_json, read_steps
from benches.harness.process import ChildFailed, Command, module, run_child
from benches.harness.workloads import Workload

SIDES = ("runner", "eager", "compiled", "padded")
# Relative. On random ids the loss says little, so the first gradient norm is checked too.
LOSS_TOLERANCE = {"f32": 2e-4, "bf16": 1e-2}
NORM_TOLERANCE = {"f32": 1e-2, "bf16": 1e-1}


@dataclass(frozen=True)
class Side:
    seconds: float
    peak_bytes: int
    import_bytes: int | None
    losses: list[float]
    first_norm: float


@dataclass
class Training:
    name: str
    shape: str
    precision: str
    tokens: int
    flops: float
    state_bytes: int
    machine: Table
    sides: dict[str, Side] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def pairs(self) -> list[tuple[Side, Side]]:
        first, *others = self.sides.values() or [None]
        return [(first, other) for other in others if first and other]

    def loss_pairs(self) -> list[tuple[float, float]]:
        return [pair for a, b in self.pairs() for pair in zip(a.losses, b.losses, strict=True)]

    def loss_gap(self) -> float | None:
        gaps = [abs(a - b) for a, b in self.loss_pairs()]
        return max(gaps, key=lambda gap: math.inf if math.isnan(gap) else gap, default=None)

    def agrees(self) -> bool:
        loss, norm = LOSS_TOLERANCE[self.precision], NORM_TOLERANCE[self.precision]
        norms = (math.isclose(a.first_norm, b.first_norm, rel_tol=norm) for a, b in self.pairs())
        return all(norms) and all(math.isclose(a, b, rel_tol=loss) for a, b in self.loss_pairs())


def run_side(command: Command, on_gpu: bool, scratch: Path) -> Side:
    out = scratch / "run"
    done = run_child([*command, "--out", out], scratch)
    steps, metrics = read_steps(out), read_json(out / "summary.json")["metrics"]
    shutil.rmtree(out)
    return Side(
        median_seconds(steps),
        int(metrics["perf.peak_device_memory_bytes"]) if on_gpu else done.peak_bytes,
        None if on_gpu else metrics.get("perf.import_bytes"),
        [step["train.loss"] for step in steps],
        steps[0]["train.grad_norm"],
    )


def mean_of(turns: list[Side]) -> Side:
    """The mean time and the lowest peak memory, since the first peak may include compiling."""
    seconds = statistics.mean(turn.seconds for turn in turns)
    return replace(min(turns, key=lambda turn: turn.peak_bytes), seconds=seconds)


def probe_machine(device: str, precision: str, threads: int, scratch: Path) -> Table:
    command = module("baselines.probe", device, precision, threads)
    return dict(json.loads(run_child(command, scratch).stdout))


def measure_training(
    name: str,
    workload: Workload,
    recipe: Path,
    runner: Path,
    sides: list[str],
    rounds: int,
    probe: Callable[[], Table],
    scratch: Path,
) -> Training:
    case = Case(recipe)
    commands: dict[str, Command] = {
        "runner": [runner, recipe, "--force"],
        "eager": module("baselines.train", recipe),
        "compiled": module("baselines.train", recipe, "--compile"),
    }
    if workload.padded:
        commands["padded"] = module("baselines.train", recipe, "--padded", workload.padded)

    turns: dict[str, list[Side]] = {side: [] for side in commands if side in sides}
    probes, notes = [probe()], []
    # A shared machine's speed drifts, so the sides take turns, and its rate is probed in between.
    queue = list(turns) * rounds
    while queue:
        side = queue.pop(0)
        try:
            done = run_side(commands[side], case.train["device"] == "cuda", scratch)
        except ChildFailed as failure:
            if side != "compiled":
                raise
            progress(str(failure))
            notes.append("torch.compile failed, so PyTorch's results are from eager mode")
            queue = [other for other in queue if other != side] + ["eager"] * ("eager" not in turns)
            continue
        turns.setdefault(side, []).append(done)
        probes.append(probe())
        progress(f"  {side}: {done.seconds:.4g} s a step, last loss {done.losses[-1]:.6f}")

    rate = statistics.median(each["flops_per_second"] for each in probes)
    machine = probes[0] | {"flops_per_second": rate}
    tokens, costs = workload.batch * workload.length, (step_flops(case), state_bytes(case))
    measured = {side: mean_of(each) for side, each in turns.items() if each}
    return Training(
        name, workload.describe(), workload.precision, tokens, *costs, machine, measured, notes
    )

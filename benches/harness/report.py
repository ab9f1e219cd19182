"""The results as Markdown. Every ratio is above 1 where runner is better."""

import statistics

from benches.harness.console import MIB, print_table
from benches.harness.inference import Inference
from benches.harness.training import Training

Ratios = tuple[float | None, float | None]


def cell(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def divide(above: float | None, below: float | None) -> float | None:
    return None if above is None or below is None else above / below


def both_sides(result: Training, name: str) -> tuple[float | None, float | None]:
    """A field of `Side` for runner, and for PyTorch the lower of its eager and compiled values."""
    values = {side: getattr(measured, name) for side, measured in result.sides.items()}
    theirs = [values[side] for side in ("eager", "compiled") if values.get(side) is not None]
    return values.get("runner"), min(theirs, default=None)


def ratios(result: Training | Inference) -> Ratios:
    """The speed ratio and the memory ratio."""
    if isinstance(result, Training):
        seconds, peaks = both_sides(result, "seconds"), both_sides(result, "peak_bytes")
        return divide(seconds[1], seconds[0]), divide(peaks[1], peaks[0])
    ours, theirs = result.ours, result.theirs
    if ours is None or theirs is None:
        return None, None
    return ours.tokens_per_second / theirs.tokens_per_second, theirs.peak_bytes / ours.peak_bytes


def speed_row(result: Training) -> list[str]:
    seconds = {side: measured.seconds for side, measured in result.sides.items()}
    both, rate = both_sides(result, "seconds"), result.machine["flops_per_second"]
    return [
        result.name,
        result.shape,
        *(cell(seconds.get(side), "#.3g") for side in ("runner", "eager", "compiled")),
        *(cell(divide(result.tokens, each), ",.0f") for each in both),
        cell(ratios(result)[0], ".2f"),
        f"{result.flops / 1e9:,.1f}",
        f"{rate / 1e9:,.0f}",
        *(cell(divide(result.flops / rate, each), ".0%") for each in both),
        cell(result.loss_gap(), ".1e"),
    ]


def memory_row(result: Training) -> list[str]:
    peaks, imports = both_sides(result, "peak_bytes"), both_sides(result, "import_bytes")[1]
    sizes = [cell(divide(size, MIB), ",.0f") for size in (result.state_bytes, *peaks, imports)]
    return [result.name, *sizes, cell(ratios(result)[1], ".2f")]


def inference_row(result: Inference) -> list[str]:
    both, (speed, memory) = (result.ours, result.theirs), ratios(result)
    return [
        result.name,
        result.shape,
        result.against,
        *(cell(side.tokens_per_second if side else None, ",.1f") for side in both),
        cell(speed, ".2f"),
        *(cell(side.peak_bytes / MIB if side else None, ",.0f") for side in both),
        cell(memory, ".2f"),
        cell(result.equal_share, ".0%"),
    ]


def padded_note(result: Training) -> list[str]:
    plain, ours = result.sides.get("padded"), result.sides.get("runner")
    if plain is None:
        return []
    note = (
        f"the plain loop, padded and with all logits, takes {plain.seconds:#.3g} s a step and "
        f"{plain.peak_bytes / MIB:,.0f} MiB"
    )
    if ours:
        speed, memory = plain.seconds / ours.seconds, plain.peak_bytes / ours.peak_bytes
        note += f", for ratios of {speed:.2f} and {memory:.2f}"
    return [note]


def geometric_means(results: list[Training] | list[Inference]) -> Ratios:
    known = [[value for r in results if (value := ratios(r)[i]) is not None] for i in (0, 1)]
    speed, memory = (statistics.geometric_mean(values) if values else None for values in known)
    return speed, memory


def print_report(training: list[Training], inference: list[Inference], threads: int) -> None:
    if training:
        machine = training[0].machine
        print(f"{machine['name']}; threads: {threads}; PyTorch {machine['torch']}.\n")
        header = (
            "Workload | Tokens | runner, s | Eager, s | Compiled, s | runner, tokens/s | "
            "PyTorch, tokens/s | Speed ratio | GFLOP a step | Matmul, GFLOP/s | runner's share | "
            "PyTorch's share | Largest loss gap"
        )
        print_table(header.split(" | "), map(speed_row, training), labels=2)
        header = (
            "Workload | State alone, MiB | runner, peak MiB | PyTorch, peak MiB | "
            "Of which imports, MiB | Memory ratio"
        )
        print_table(header.split(" | "), map(memory_row, training))
    if inference:
        header = (
            "Workload | Size | Against | runner, tokens/s | Theirs, tokens/s | Speed ratio | "
            "runner, peak MiB | Theirs, peak MiB | Memory ratio | Equal answers"
        )
        print_table(header.split(" | "), map(inference_row, inference), labels=3)

    for label, results in (("training", training), ("decoding", inference)):
        speed, memory = geometric_means(results)
        if speed and memory:
            print(f"Geometric mean, {label}: {speed:.2f} in speed, {memory:.2f} in memory.")
    print("\n- A ratio above 1 favours runner.")
    if training:
        print(
            "- A time is the median step of a run, averaged over the runs. The first fifth of the "
            "steps, and at least one, is warm-up. PyTorch gets the better of eager and compiled, "
            "separately for time and for memory.\n"
            "- A share is the FLOP/s of the matmuls that the step needs, divided by the median "
            "FLOP/s of a large matmul that is timed between the runs.\n"
            "- State is the weights, gradients and optimizer's state, with frozen weights in bf16. "
            "A peak is the process's RSS, or on a GPU what the allocator reserved. runner's "
            "includes its checkpoint and export."
        )
    notes = [(r.name, r.notes + padded_note(r)) for r in training]
    for name, own in notes + [(r.name, r.notes) for r in inference]:
        for note in own:
            print(f"- {name}: {note}.")

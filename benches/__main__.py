"""Time runner beside PyTorch, transformers and llama.cpp, and check that their results agree.

The sides get the same weights, data and threads, and run in turn, each in a process of its own.
Prints Markdown. Exits 1 if a side fails or the results differ.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path

from benches.harness import inference as exact
from benches.harness import int8
from benches.harness.console import parse_with_runner, progress
from benches.harness.files import Table
from benches.harness.inference import Inference, Job
from benches.harness.inputs import write_inputs
from benches.harness.report import geometric_means, print_report
from benches.harness.training import SIDES, Training, measure_training, probe_machine
from benches.harness.workloads import SHAPES, TRAINING, tiny

INFERENCE = exact.JOBS | int8.JOBS
WORKLOADS = TRAINING["cpu"] | TRAINING["cuda"]
DEFAULTS = {"cpu": [*TRAINING["cpu"], *INFERENCE], "cuda": [*TRAINING["cuda"]]}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    names = [*WORKLOADS, *INFERENCE]
    add = parser.add_argument
    add("--device", choices=DEFAULTS, default="cpu")
    add(
        "--workload",
        action="append",
        choices=names,
        metavar="NAME",
        help=f"of {', '.join(names)}; default: all of the device's",
    )
    add("--precision", choices=["f32", "bf16"], help="of training; default: f32, or on a GPU bf16")
    add("--shapes", choices=SHAPES, default=SHAPES[0])
    add("--steps", type=int, metavar="N", help="warm-up included; default: the workload's")
    add("--rounds", type=int, metavar="N", help="turns of each side; default: 2, or on a GPU 1")
    add(
        "--sides",
        type=lambda text: text.split(","),
        help=f"default: {','.join(SIDES)}. Only gpu-voxtral has the last. In labelling and "
        "decoding, any but runner means the other program",
    )
    add("--tiny", action="store_true", help="check the code at sizes whose times mean nothing")
    add(
        "--smoke",
        action="store_true",
        help="--tiny, for two steps and one turn, without torch.compile",
    )
    add("--keep", type=Path, metavar="DIR", help="keep the models and recipes here, and reuse them")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    args = parse_with_runner(parser)
    if args.smoke:
        args.tiny = True
        args.steps = 2 if args.steps is None else args.steps
        args.rounds = 1 if args.rounds is None else args.rounds
    args.precision = args.precision or ("bf16" if args.device == "cuda" else "f32")
    args.sides = args.sides or [side for side in SIDES if not (args.smoke and side == "compiled")]
    args.workload = list(dict.fromkeys(args.workload or DEFAULTS[args.device]))
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be at least 2, since the first is warm-up")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not set(args.sides) <= set(SIDES):
        parser.error(f"--sides takes some of {','.join(SIDES)}")
    if args.device == "cuda" and set(args.workload) & set(INFERENCE):
        parser.error(f"{', '.join(INFERENCE)} are measured on the CPU only")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"{args.json.parent} is not a folder")
    return args


def limit_threads(threads: int) -> None:
    """For the children, some of which have no setting for it."""
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(threads)


def measure(
    name: str, args: argparse.Namespace, probe: Callable[[], Table], scratch: Path
) -> Training | Inference:
    label = name + "-other" * (args.shapes == "other") + "-tiny" * args.tiny
    folder = (args.keep or scratch).resolve() / label
    folder.mkdir(parents=True, exist_ok=True)
    progress(label)
    if name in INFERENCE:
        size = "tiny" if args.tiny else args.shapes
        wanted = "runner" in args.sides, set(args.sides) != {"runner"}
        return INFERENCE[name](
            Job(label, size, folder, scratch, args.runner, args.threads, *wanted)
        )
    workload = WORKLOADS[name][SHAPES.index(args.shapes)]
    workload = tiny(workload) if args.tiny else workload
    workload = replace(workload, steps=args.steps or workload.steps).in_precision(args.precision)
    train = {"device": args.device, "threads": args.threads}
    recipe = write_inputs(workload, folder, args.runner, train, scratch)
    rounds = args.rounds or (2 if args.device == "cpu" else 1)
    return measure_training(
        label, workload, recipe, args.runner, args.sides, rounds, probe, scratch
    )


def write_json(path: Path, training: list[Training], inference: list[Inference]) -> None:
    figures: dict[str, object] = {}
    for name, results in (("training", training), ("inference", inference)):
        speed, memory = geometric_means(results)
        workloads = [asdict(result) | {"agrees": result.agrees()} for result in results]
        figures[name] = {"speed_ratio": speed, "memory_ratio": memory, "workloads": workloads}
    path.write_text(json.dumps(figures, indent=2) + "\n")


def disagreement(result: Training | Inference) -> str:
    if isinstance(result, Inference):
        return f"{result.name}: only {result.equal_share:.0%} of the answers are equal"
    lines = [
        f"  {name}: first gradient norm {side.first_norm}, losses {side.losses}"
        for name, side in result.sides.items()
    ]
    return "\n".join([f"{result.name}: the sides disagree", *lines])


def main() -> None:
    args = parse_args()
    limit_threads(args.threads)
    if args.device == "cuda":
        doctor = subprocess.run([args.runner, "doctor"], stdout=sys.stderr)
        if doctor.returncode:
            raise SystemExit(f"`runner doctor` exited with {doctor.returncode}: nothing is timed")

    results: list[Training | Inference] = []
    try:
        with tempfile.TemporaryDirectory() as shared:
            probe: Callable[[], Table] = partial(
                probe_machine, args.device, args.precision, args.threads, Path(shared)
            )
            # A GPU's rate does not drift as a shared CPU's does.
            if args.tiny or args.device == "cuda":
                probe = cache(probe)
            if args.tiny:
                args.keep = args.keep or Path(shared)
            for name in args.workload:
                with tempfile.TemporaryDirectory() as scratch:
                    results.append(measure(name, args, probe, Path(scratch)))
    finally:
        # A failure or Ctrl-C does not lose what was measured before it.
        training = [result for result in results if isinstance(result, Training)]
        inference = [result for result in results if isinstance(result, Inference)]
        if results:
            print_report(training, inference, args.threads)
        if results and args.json:
            write_json(args.json, training, inference)
    if wrong := [disagreement(result) for result in results if not result.agrees()]:
        raise SystemExit("\n".join(wrong))


if __name__ == "__main__":
    main()

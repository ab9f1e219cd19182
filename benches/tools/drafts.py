"""How long training a draft for SmolLM2-135M-Instruct takes. Each part starts from an empty cache.

step: a step of smollm_eagle3.toml on stored states, against a live target.
recipe: all of smollm_eagle3.toml, against the recipe and the binary of an earlier checkout.
first: the README's first command.
"""

import argparse
import tempfile
from pathlib import Path

from benches.harness.console import MIB, parse_with_runner, print_table
from benches.harness.files import ROOT, median_seconds, read_json, read_steps
from benches.harness.process import Finished, run_child, smollm2

RECIPE = "recipes/smollm_eagle3.toml"
TURNS = 2


def run(runner: Path, recipe: Path, scratch: Path, out: str, settings: list[str]) -> Finished:
    flags = [f"--set={setting}" for setting in settings]
    return run_child([runner, recipe, "--out", scratch / out, *flags], scratch, cwd=scratch)


def metric(folder: Path, name: str) -> float:
    return read_json(folder / "summary.json")["metrics"][name]


def step(args: argparse.Namespace, scratch: Path) -> None:
    seconds: dict[str, list[float]] = {"stored": [], "live": []}
    peaks, losses = {}, set()
    for turn in range(TURNS):
        for mode, own in seconds.items():
            settings = [*args.set, "eval=false", "data.limit=32", "train.steps=8"]
            out = f"{mode}{turn}"
            done = run(
                args.runner, ROOT / RECIPE, scratch, out, [*settings, f"target.states={mode}"]
            )
            steps = read_steps(scratch / out)
            own.append(median_seconds(steps))
            losses.add(tuple(line["train.loss"] for line in steps))
            # In the last turn no stage is left to run.
            peaks[mode] = done.peak_bytes
    means = {mode: sum(own) / TURNS for mode, own in seconds.items()}
    rows = (
        [mode, f"{mean:.3f}", f"{means['live'] / mean:.2f}", f"{peaks[mode] / MIB:.0f}"]
        for mode, mean in means.items()
    )
    print_table(["States", "Seconds a step", "Speed ratio", "Peak MiB"], rows)
    if len(losses) > 1:
        raise SystemExit("the losses differ")


def recipe(args: argparse.Namespace, scratch: Path) -> None:
    if args.before is None:
        raise SystemExit("this part needs --before")
    before = args.before.resolve()
    sides = {"before": (before / "target/release/runner", before), "now": (args.runner, ROOT)}
    rows = []
    for name, (runner, checkout) in sides.items():
        done = run(runner, checkout / RECIPE, scratch / name, "run", args.set)
        scoring = [f"model.init={scratch / name / 'run/model'}", "train.steps=0", *args.set]
        scoring.append("eval.speculative.timed_prompts=0")
        run(args.runner, ROOT / RECIPE, scratch / name, "scored", scoring)
        length = metric(scratch / name / "scored", "eval.acceptance_length")
        rows.append([name, f"{done.seconds:.0f}", f"{length:.3f}"])
    print_table(["Checkout", "Seconds", "Acceptance length, as it is counted now"], rows)


def first(args: argparse.Namespace, scratch: Path) -> None:
    done = run(args.runner, ROOT / "recipes/quickstart.toml", scratch, "run", args.set)
    names = ["eval.acceptance_length", "eval.speedup", "eval.speedup_low", "eval.speedup_high"]
    cells = [f"{metric(scratch / 'run', name):.2f}" for name in names]
    print_table(["Seconds", *names], [[f"{done.seconds:.0f}", *cells]], labels=0)


def main() -> None:
    parts = {"step": step, "recipe": recipe, "first": first}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--before", type=Path, metavar="CHECKOUT", help="with a release build")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parse_with_runner(parser)
    args.set.append(f"train.threads={args.threads}")
    smollm2()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](args, Path(scratch))


if __name__ == "__main__":
    main()

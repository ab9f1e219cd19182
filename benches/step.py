"""Time a training step of runner beside PyTorch, and check that their losses agree.

Both sides get the same recipe and data, and run in turn, each in a process of its own.
Exits 1 if a side fails or the loss curves differ.
"""

# Keep torch out of this process: a child's peak RSS starts from its parent's.
import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

BENCHES = Path(__file__).resolve().parent
LOSS_TOLERANCE = 1e-3
SEED = 0


@dataclass(frozen=True)
class Workload:
    source: str
    keep_layers: tuple[int, ...]
    batch_size: int
    seq_len: int
    trainable: tuple[str, ...] = ("layers.*",)
    lr: float = 1e-4


WORKLOADS = {
    "smollm2-draft": Workload(
        source="HuggingFaceTB/SmolLM2-135M-Instruct",
        keep_layers=(0, 10, 20, 29),
        batch_size=2,
        seq_len=512,
    ),
}


@dataclass(frozen=True)
class Measurement:
    losses: list[float]
    step_seconds: float
    peak_bytes: int


def model_folder(source: str) -> Path:
    """Download first, so that neither side pays for it."""
    if Path(source).is_dir():
        return Path(source).resolve()
    patterns = ["*.json", "*.safetensors"]
    return Path(snapshot_download(source, allow_patterns=patterns, ignore_patterns=["*/*"]))


def write_inputs(folder: Path, workload: Workload, steps: int, threads: int) -> Path:
    """Write the data and the recipe, and return the recipe's path."""
    model = model_folder(workload.source)
    vocab_size = json.loads((model / "config.json").read_text())["vocab_size"]
    rng = random.Random(SEED)
    mask = [0] + [1] * (workload.seq_len - 1)
    with (folder / "data.jsonl").open("w") as data:
        for _ in range(steps * workload.batch_size):
            ids = [rng.randrange(vocab_size) for _ in mask]
            print(json.dumps({"input_ids": ids, "loss_mask": mask}), file=data)

    tables: dict[str, dict[str, object]] = {
        "target": {"source": str(model)},
        "model": {"kind": "pretrained", "trainable": workload.trainable},
        "prune": {"keep_layers": workload.keep_layers},
        "data": {
            "kind": "tokenized",
            "path": "data.jsonl",
            "seq_len": workload.seq_len,
            "order": "sequential",
        },
        "optimizer.adamw": {
            "lr": workload.lr,
            "betas": [0.9, 0.999],
            "eps": 1e-8,
            "weight_decay": 0.01,
        },
        "train": {
            "steps": steps,
            "batch_size": workload.batch_size,
            "clip_norm": 1.0,
            "threads": threads,
            "device": "cpu",
        },
    }
    recipe = folder / "recipe.toml"
    with recipe.open("w", encoding="utf-8") as file:
        for name, table in tables.items():
            print(f"[{name}]", file=file)
            for key, value in table.items():
                print(f"{key} = {json.dumps(value, ensure_ascii=False)}", file=file)
    return recipe


def run_child(command: list[str], cache: Path, success: tuple[int, ...] = (0,)) -> int:
    """Run a command to its end, and return its peak RSS in bytes."""
    # RUNNER__ variables would change the recipe for one side only.
    env = {key: value for key, value in os.environ.items() if not key.startswith("RUNNER__")}
    env["RUNNER_CACHE"] = str(cache)
    child = subprocess.Popen(command, stdout=sys.stderr, env=env)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in success:
        raise SystemExit(f"{' '.join(command)} exited with {child.returncode}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(program: list[str], recipe: Path, out: Path, warmup: int) -> Measurement:
    peak_bytes = run_child([*program, str(recipe), "--out", str(out)], recipe.parent / "cache")
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if "train.loss" in line]
    return Measurement(
        losses=[step["train.loss"] for step in steps],
        step_seconds=statistics.median(step["perf.step_seconds"] for step in steps[warmup:]),
        peak_bytes=peak_bytes,
    )


def loss_gaps(ours: Measurement, theirs: Measurement) -> list[float]:
    return [abs(a - b) for a, b in zip(ours.losses, theirs.losses, strict=True)]


def print_table(results: dict[str, tuple[Measurement, Measurement]]) -> None:
    print(
        "| Workload | runner s/step | PyTorch s/step | Time ratio "
        "| runner peak MiB | PyTorch peak MiB | Memory ratio | Largest loss gap |"
    )
    print("|---|" + "---:|" * 7)
    for name, (ours, theirs) in results.items():
        print(
            f"| {name} | {ours.step_seconds:.3f} | {theirs.step_seconds:.3f} "
            f"| {ours.step_seconds / theirs.step_seconds:.2f} "
            f"| {ours.peak_bytes / 2**20:.0f} | {theirs.peak_bytes / 2**20:.0f} "
            f"| {ours.peak_bytes / theirs.peak_bytes:.2f} | {max(loss_gaps(ours, theirs)):.1e} |"
        )


def available_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runner", type=Path, default=BENCHES.parent / "target/release/runner")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--threads", type=int, default=available_cores(), help="default: all")
    parser.add_argument("--steps", type=int, default=10, help="warm-up included (default: 10)")
    parser.add_argument("--warmup", type=int, default=2, help="steps not timed (default: 2)")
    args = parser.parse_args()
    if not 0 <= args.warmup < args.steps:
        parser.error("--warmup must be at least 0 and less than --steps")
    if args.threads < 1:
        parser.error("--threads must be at least 1")
    if not args.runner.is_file():
        parser.error(f"{args.runner} does not exist: run `cargo build --release`")
    return args


def main() -> None:
    args = parse_args()
    runner = [str(args.runner.resolve())]
    pytorch = [sys.executable, str(BENCHES / "torch_train.py")]
    results = {}
    for name in args.workload or WORKLOADS:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            recipe = write_inputs(folder, WORKLOADS[name], args.steps, args.threads)
            results[name] = (
                measure(runner, recipe, folder / "runner", args.warmup),
                measure(pytorch, recipe, folder / "pytorch", args.warmup),
            )

    print_table(results)
    print(
        f"\nMedian of steps {args.warmup + 1} to {args.steps}; threads: {args.threads}. "
        "Ratios are runner over PyTorch, so lower is better."
    )
    for name, (ours, theirs) in results.items():
        if not all(gap <= LOSS_TOLERANCE for gap in loss_gaps(ours, theirs)):
            raise SystemExit(
                f"{name}: the losses differ by more than {LOSS_TOLERANCE}\n"
                f"runner:  {ours.losses}\nPyTorch: {theirs.losses}"
            )


if __name__ == "__main__":
    main()

"""The options and the output that the commands share."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from benches.harness.files import ROOT

MIB = 2**20
RELEASE_BUILD = ROOT / "target/release/runner"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """Print a Markdown table, with the columns after the first `labels` aligned right."""
    print(f"| {' | '.join(header)} |")
    print("|" + "---|" * labels + "---:|" * (len(header) - labels))
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print()


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def available_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def parse_runner(description: str | None) -> Path:
    """For a command whose only option is --runner."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runner", type=Path, default=RELEASE_BUILD, metavar="BIN")
    return parser.parse_args().runner.resolve()


def parse_with_runner(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add --runner and --threads, and parse."""
    parser.add_argument("--runner", type=Path, default=RELEASE_BUILD, metavar="BIN")
    parser.add_argument(
        "--threads", type=int, default=available_cores(), metavar="N", help="default: all"
    )
    args = parser.parse_args()
    if args.threads < 1:
        parser.error("--threads must be at least 1")
    if not args.runner.is_file():
        parser.error(f"{args.runner} does not exist: run `cargo build --release`")
    args.runner = args.runner.resolve()
    return args

"""How runner's step time and memory grow with the data and the length, and how long `plan` takes.

Prints Markdown. Exits 1 if memory grows with the data, or faster than the length. Times are only
reported, since they vary too much on a shared machine.
"""

import argparse
import shutil
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benches.harness.console import MIB, parse_with_runner, print_table, progress
from benches.harness.files import Table, median_seconds, read_steps, write_recipe
from benches.harness.inputs import write_rows, write_stream
from benches.harness.process import run_child, smollm2
from benches.harness.workloads import adamw, pruned

FACTOR = 10
VOCAB = 4096
MODEL = {
    "kind": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
}
LENGTH = 512
PIECE_TOKENS = 2**20
STREAM_PIECES = 16
ROWS = 4096
# How far peak memory may move while it counts as the same.
NOISE = 1.15
PLANS = 9


@dataclass(frozen=True)
class Bench:
    runner: Path
    threads: int
    folder: Path

    def repeated(self, piece: Path, copies: int) -> str:
        """The name of a file that holds the piece so many times."""
        path = piece.with_stem(f"{piece.stem}-{copies}")
        with path.open("wb") as whole:
            for _ in range(copies):
                with piece.open("rb") as part:
                    shutil.copyfileobj(part, whole)
        return path.name

    def train(self, data: Table, steps: int) -> tuple[float, int]:
        """A step's seconds, and the peak RSS of the whole run, whose stages are not yet cached."""
        train = {"steps": steps, "device": "cpu", "threads": self.threads}
        tables = {"model": MODEL, "data": data, **adamw(1e-3), "train": train}
        recipe = write_recipe(self.folder / "recipe.toml", tables)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            out = Path(scratch, "run")
            done = run_child([self.runner, recipe, "--out", out], Path(scratch))
            return median_seconds(read_steps(out)), done.peak_bytes

    def plan_seconds(self, rows: Path) -> float:
        # A copy, since runner knows the files in the hub's cache by their names.
        model = shutil.copytree(smollm2(), self.folder / "smollm2")
        tables = {
            "target": {"source": str(model)},
            **pruned(0, 10, 20, 29),
            "data": {"kind": "tokenized", "path": rows.name},
            "train": {"steps": 100, "device": "cpu", "threads": self.threads},
        }
        recipe = write_recipe(self.folder / "plan.toml", tables)
        # A run of no steps leaves the hashes in the cache.
        out = self.folder / "plan"
        run_child([self.runner, recipe, "--set", "train.steps=0", "--out", out], self.folder)
        plans = (run_child([self.runner, "plan", recipe], self.folder) for _ in range(PLANS))
        return statistics.median(plan.seconds for plan in plans)


def main() -> None:
    args = parse_with_runner(argparse.ArgumentParser(description=__doc__))
    table, wrong = [], []
    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench(args.runner, args.threads, Path(temporary))
        stream, rows, piece_rows = bench.folder / "stream.bin", bench.folder / "rows.jsonl", 256
        write_stream(stream, PIECE_TOKENS, VOCAB)
        write_rows(rows, piece_rows, LENGTH, LENGTH - 1, VOCAB)

        def tokens(times: int) -> Table:
            path = bench.repeated(stream, STREAM_PIECES * times)
            return {"kind": "tokens", "path": path, "seq_len": LENGTH}

        def tokenized(times: int) -> Table:
            path = bench.repeated(rows, ROWS // piece_rows * times)
            return {"kind": "tokenized", "path": path, "seq_len": LENGTH}

        def longer(times: int) -> Table:
            return {"kind": "tokens", "path": stream.name, "seq_len": LENGTH * times}

        for what, size, data, steps, limit in (
            ("Tokens in a file", STREAM_PIECES * PIECE_TOKENS, tokens, 25, NOISE),
            ("Rows of JSONL", ROWS, tokenized, 25, NOISE),
            ("Tokens in a sample", LENGTH, longer, 4, FACTOR),
        ):
            progress(what)
            seconds, peaks = zip(*(bench.train(data(n), steps) for n in (1, FACTOR)), strict=True)
            table.append(
                [
                    what,
                    f"{size:,} → {FACTOR * size:,}",
                    f"{seconds[0]:.3f} → {seconds[1]:.3f}",
                    f"{seconds[1] / seconds[0]:.2f}",
                    f"{peaks[0] / MIB:,.0f} → {peaks[1] / MIB:,.0f}",
                    f"{peaks[1] / peaks[0]:.2f}",
                ]
            )
            if peaks[1] > limit * peaks[0]:
                wrong.append(f"{what}: peak memory grew more than {limit} times")
        print_table(["What grows", "Size", "Seconds a step", "Ratio", "Peak MiB", "Ratio"], table)
        plan = bench.plan_seconds(rows)
    print(
        f"`runner plan` of a SmolLM2 draft, with its hashes known, takes {1000 * plan:.0f} ms: "
        f"the median of {PLANS}. Threads: {args.threads}."
    )
    if wrong:
        raise SystemExit("\n".join(wrong))


if __name__ == "__main__":
    main()

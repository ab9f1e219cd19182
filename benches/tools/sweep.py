"""What a sweep adds to each of 200 tiny trials, against starting the same runs one by one."""

import tempfile
from pathlib import Path

from benches.harness.console import parse_runner
from benches.harness.files import ROOT
from benches.harness.process import run_child

TRIALS = 200
RECIPE = f"""
model.source = '{ROOT / "tests/fixtures/models/llama"}'
data = {{ kind = "tokenized", path = '{ROOT / "tests/fixtures/training/samples.jsonl"}' }}
optimizer.adamw.lr = 1e-3
train.steps = 2
"""


def main() -> None:
    runner = parse_runner(__doc__)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "tiny.toml").write_text(RECIPE)

        def seconds(setting: str, out: str) -> float:
            command = [str(runner), "tiny.toml", "--set", setting, "--out", out]
            return run_child(command, scratch, cwd=scratch).seconds

        alone = sum(seconds(f"seed={seed}", f"alone/{seed}") for seed in range(TRIALS))
        swept = seconds(f"sweep.grid.seed={list(range(TRIALS))}", "sweep")
    each = [1000 * total / TRIALS for total in (alone, swept, swept - alone)]
    print("ms a trial: {:.0f} alone, {:.0f} in the sweep, {:.0f} added".format(*each))


if __name__ == "__main__":
    main()

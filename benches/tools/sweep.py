"""What a sweep adds to each of 200 tiny trials, against starting the same runs one by one."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benches.harness.files import ROOT

TRIALS = 200
RECIPE = f"""
model.source = '{ROOT / "tests/fixtures/models/llama"}'
data = {{ kind = "tokenized", path = '{ROOT / "tests/fixtures/training/samples.jsonl"}' }}
optimizer.adamw.lr = 1e-3
train.steps = 2
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runner", type=Path, default=ROOT / "target/release/runner")
    runner = parser.parse_args().runner.resolve()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "tiny.toml").write_text(RECIPE)
        env = os.environ | {"RUNNER_CACHE": str(scratch / "cache")}

        def seconds(setting: str, out: str) -> float:
            command = [str(runner), "tiny.toml", "--set", setting, "--out", out]
            start = time.perf_counter()
            subprocess.run(command, cwd=scratch, env=env, check=True, capture_output=True)
            return time.perf_counter() - start

        alone = sum(seconds(f"seed={seed}", f"alone/{seed}") for seed in range(TRIALS))
        swept = seconds(f"sweep.grid.seed={list(range(TRIALS))}", "sweep")
    each = [1000 * total / TRIALS for total in (alone, swept, swept - alone)]
    print("ms a trial: {:.0f} alone, {:.0f} in the sweep, {:.0f} added".format(*each))


if __name__ == "__main__":
    main()

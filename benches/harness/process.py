"""Starting a program, and measuring it.

Keep torch, and anything else that is large, out of a process that measures: a child's peak RSS
starts from its parent's.
"""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

Command = Sequence[str | int | Path]


class ChildFailed(SystemExit):
    """Unless it is caught, it prints the end of the child's output and exits with 1."""


@dataclass(frozen=True)
class Finished:
    stdout: str
    stderr: str
    seconds: float
    peak_bytes: int


def run_child(
    command: Command, scratch: Path, success: tuple[int, ...] = (0,), cwd: Path | None = None
) -> Finished:
    """Run a command to its end, with its output and runner's cache in `scratch`."""
    # RUNNER__ variables would change the recipe for one side only.
    env = {key: value for key, value in os.environ.items() if not key.startswith("RUNNER__")}
    env["RUNNER_CACHE"] = str(scratch / "cache")
    words = list(map(str, command))
    scratch.mkdir(parents=True, exist_ok=True)
    logs = scratch / "stdout", scratch / "stderr"
    with logs[0].open("w") as out, logs[1].open("w") as err:
        start = time.perf_counter()
        child = subprocess.Popen(words, stdout=out, stderr=err, env=env, cwd=cwd)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
    child.returncode = os.waitstatus_to_exitcode(status)
    stdout, stderr = (log.read_text(errors="replace") for log in logs)
    if child.returncode not in success:
        tail = (stdout + stderr)[-4000:]
        raise ChildFailed(f"{tail}\n{' '.join(words)} exited with {child.returncode}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Finished(stdout, stderr, seconds, peak_bytes)


def module(name: str, *arguments: str | int | Path) -> Command:
    return [sys.executable, "-m", f"benches.{name}", *arguments]


@cache
def smollm2(size: str = "135M") -> Path:
    """The model's folder. It is downloaded first, so that no side pays for that."""
    name = SMOLLM2.replace("135M", size)
    code = (
        f"import huggingface_hub as hub; print(hub.snapshot_download({name!r}, "
        "allow_patterns=['*.json', '*.safetensors'], ignore_patterns=['*/*', 'trainer_*']))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if done.returncode:
        raise ChildFailed(f"{done.stderr[-2000:]}\n{name} could not be downloaded")
    return Path(done.stdout.splitlines()[-1])

"""The workloads that decode with SmolLM2: labelling in batches, and one answer at a time."""

import json
import re
import shutil
import statistics
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from benches.harness.console import progress
from benches.harness.files import ROOT, write_recipe
from benches.harness.process import Command, module, run_child, smollm2

PROMPTS = ROOT / "recipes/data/quickstart_prompts.jsonl"
STORY = "Write a long story about a lighthouse keeper."
REPEATS = 3
LABEL_BIT = 1 << 31
# Rounding can break a near tie either way, and the rest of that answer then differs.
LEAST_EQUAL_SHARE = 0.9


@dataclass(frozen=True)
class Rate:
    tokens_per_second: float
    peak_bytes: int


@dataclass
class Inference:
    name: str
    shape: str
    against: str
    ours: Rate | None = None
    theirs: Rate | None = None
    equal_share: float | None = None
    notes: list[str] = field(default_factory=list)

    def agrees(self) -> bool:
        return self.equal_share is None or self.equal_share >= LEAST_EQUAL_SHARE


@dataclass(frozen=True)
class Job:
    name: str
    size: str  # "usual", "other" or "tiny"
    folder: Path
    scratch: Path
    runner: Path
    threads: int
    ours: bool
    theirs: bool


def cached_answers(cache: Path) -> list[list[int]]:
    """The labelled tokens of each sample that runner's `answer` stage stored."""
    (stage,) = (cache / "stages").glob("answer*")
    tokens = array("I", (stage / "tokens.bin").read_bytes())
    ends = array("Q", (stage / "index.bin").read_bytes())[::2]
    samples = (tokens[start:end] for start, end in pairwise([0, *ends]))
    return [[token - LABEL_BIT for token in sample if token >= LABEL_BIT] for sample in samples]


def labelling_recipe(job: Job) -> tuple[Path, str]:
    """A recipe whose only work is to answer prompts, and a description of its size."""
    prompts, new_tokens = {"usual": (64, 64), "other": (23, 100), "tiny": (4, 8)}[job.size]
    lines = PROMPTS.read_bytes().splitlines(keepends=True)
    (job.folder / "prompts.jsonl").write_bytes(b"".join(lines[:prompts]))
    recipe = write_recipe(
        job.folder / "recipe.toml",
        {
            "target": {"source": str(smollm2())},
            "model": {"trainable": ["norm.weight"]},
            "prune": {"keep_layers": [0]},
            "data": {"kind": "prompts", "path": "prompts.jsonl", "max_new_tokens": new_tokens},
            "optimizer.adamw": {"lr": 0.0},
            "train": {"steps": 0, "device": "cpu", "threads": job.threads},
        },
    )
    return recipe, f"{prompts} prompts, {new_tokens} new tokens"


def label(job: Job, recipe: Path, precision: str, notes: list[str]) -> tuple[Rate, list[list[int]]]:
    """runner's rate and answers, from an empty cache."""
    scratch = job.scratch / precision
    shutil.rmtree(scratch, ignore_errors=True)
    flags: Command = ["--set", f"target.precision={precision}", "--out", scratch / "run"]
    done = run_child([job.runner, recipe, *flags], scratch)
    answers = cached_answers(scratch / "cache")
    took = re.search(r"^generating answers for .*: took ([\d.]+) s$", done.stderr, re.MULTILINE)
    if not took:
        notes.append(
            "the stage was too short for runner to print its time, so the whole run counts"
        )
    seconds = float(took[1]) if took else done.seconds
    progress(f"  runner, {precision}: {seconds:.1f} s")
    return Rate(sum(map(len, answers)) / seconds, done.peak_bytes), answers


def labelling(job: Job) -> Inference:
    recipe, shape = labelling_recipe(job)
    result = Inference(job.name, shape, "transformers")
    answers = []
    if job.ours:
        result.ours, own = label(job, recipe, "source", result.notes)
        answers.append(own)
    if job.theirs:
        done = run_child(module("baselines.generate", recipe), job.scratch)
        output = json.loads(done.stdout.splitlines()[-1])
        answers.append(output["answers"])
        result.theirs = Rate(sum(map(len, answers[-1])) / output["seconds"], done.peak_bytes)
        progress(f"  transformers: {output['seconds']:.1f} s")
    if len(answers) == 2:
        result.equal_share = sum(a == b for a, b in zip(*answers, strict=True)) / len(answers[0])
    result.notes.append(
        "new tokens per second, including the prefill but not loading the model. runner's time is "
        "its `answer` stage, and transformers' is eager `generate`, in f32 and in one batch"
    )
    return result


def llama_cpp(job: Job, source: Path, kind: str, prompt: int, new_tokens: int) -> Rate:
    """llama.cpp's rate with or without flash attention, whichever is higher."""
    model = job.folder / f"{kind}.gguf"
    if not model.is_file():
        flags: Command = ["--format", "gguf", "--dtype", kind.lower(), "--out", model]
        run_child([job.runner, "export", source, *flags], job.scratch)
    command: Command = [
        *("llama-bench", "-m", model, "-t", job.threads, "-ngl", 0, "-fa", "0,1", "-o", "json"),
        *("-p", 0, "-d", prompt, "-n", new_tokens, "-r", REPEATS),
    ]
    done = run_child(command, job.scratch)
    rate = max(statistics.median(test["samples_ts"]) for test in json.loads(done.stdout))
    progress(f"  llama.cpp, {kind}: {rate:.1f} tokens/s")
    return Rate(rate, done.peak_bytes)


def decoding(job: Job) -> Inference:
    return decode(job, smollm2(), "source", ["BF16", "F16"])


def decode(job: Job, model: Path, precision: str, kinds: list[str]) -> Inference:
    """Compare runner with llama.cpp on the fastest of these GGUF types."""
    copies, new_tokens = {"usual": (1, 96), "other": (50, 48), "tiny": (1, 8)}[job.size]
    command: Command = [job.runner, "generate", model, "--json", "--precision", precision]
    command = [*command, "--prompt", " ".join([STORY] * copies), "--max-new-tokens", new_tokens]
    # Even without runner's side, one run says how long the prompt and the answer are.
    runs = [run_child(command, job.scratch) for _ in range(REPEATS if job.ours else 1)]
    prompt, new_tokens = (len(json.loads(runs[0].stdout)[key]) for key in ("prompt_ids", "ids"))
    result = Inference(job.name, f"{new_tokens} tokens after {prompt}", "llama.cpp")
    if job.ours:
        found = [re.findall(r"([\d.]+) tokens/s after the prefill", run.stderr) for run in runs]
        rate = statistics.median(float(rates[0]) for rates in found)
        result.ours = Rate(rate, max(run.peak_bytes for run in runs))
        progress(f"  runner: {rate:.1f} tokens/s")
    if job.theirs and not shutil.which("llama-bench"):
        result.notes.append("llama.cpp is skipped, since `llama-bench` is not on PATH")
    elif job.theirs:
        rates = {kind: llama_cpp(job, model, kind, prompt, new_tokens) for kind in kinds}
        best = max(rates, key=lambda kind: rates[kind].tokens_per_second)
        result.theirs, result.against = rates[best], f"llama.cpp, {best}"
        result.notes.append(
            f"the median of {REPEATS} runs, after the prefill. llama.cpp gets the best of "
            f"{' and '.join(kinds)} with and without flash attention, and its f16 cache. "
            "`llama-bench` feeds random ids and chooses no token, so there is no output to compare"
        )
    return result


JOBS: dict[str, Callable[[Job], Inference]] = {"labelling": labelling, "decoding": decoding}

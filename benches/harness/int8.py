"""The workloads with int8 weights: labelling, decoding, and a pass over five tokens."""

import json
import statistics
from collections.abc import Callable
from pathlib import Path

from benches.harness.inference import REPEATS, Inference, Job, Rate, decode, label, labelling_recipe
from benches.harness.process import Command, run_child, smollm2

STARTS = ["Once upon a time", "The history of", "In the first chapter", "A river is", "Dear Sam, I"]


def large_model(job: Job) -> Path:
    return smollm2() if job.size == "tiny" else smollm2("1.7B")


def labelling(job: Job) -> Inference:
    recipe, shape = labelling_recipe(job)
    result = Inference(job.name, shape, "runner in f32")
    turns = [
        [label(job, recipe, precision, result.notes)[0] for precision in ("int8", "source")]
        for _ in range(1 if job.size == "tiny" else REPEATS)
    ]
    result.ours, result.theirs = (
        Rate(statistics.median(turn.tokens_per_second for turn in side), side[0].peak_bytes)
        for side in zip(*turns, strict=True)
    )
    result.notes = [*dict.fromkeys(result.notes), f"the median of {len(turns)} turns of each"]
    return result


def decoding(job: Job) -> Inference:
    return decode(job, large_model(job), "int8", ["Q8_0"])


def five_rows(job: Job) -> Inference:
    prompts = job.folder / "starts.txt"
    prompts.write_text("\n".join(STARTS))
    command: Command = [job.runner, "eval", large_model(job), "--precision=int8", "--raw", "--json"]
    sizes: Command = ["--batch-sizes=5,1", "--max-new-tokens", 4 if job.size == "tiny" else 24]
    done = run_child([*command, "--prompts", prompts, *sizes], job.scratch)
    five, one = (
        Rate(row["tokens_per_second"] / row["speedup"] / row["batch_size"], done.peak_bytes)
        for row in json.loads(done.stdout)
    )
    note = (
        "forward passes per second at batch size 5 against batch size 1, including short prefills. "
        "Verifying five draft tokens costs no more, since they share one KV cache"
    )
    return Inference(job.name, "5 rows", "1 row", five, one, notes=[note])


JOBS: dict[str, Callable[[Job], Inference]] = {
    "labelling-int8": labelling,
    "decoding-int8": decoding,
    "five-rows": five_rows,
}

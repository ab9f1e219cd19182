"""Score GPT-2 on a task's file in lm-evaluation-harness, and print JSON for each batch size.

The time leaves out imports and loading the model.
"""

import argparse
import json
import time

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="it holds the file of the task `local`")
    parser.add_argument("--limit", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--batch-sizes", type=int, nargs="+", required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    tasks = TaskManager(include_path=args.folder, include_defaults=False)
    for size in args.batch_sizes:
        model = HFLM("openai-community/gpt2", dtype="float32", device="cpu", batch_size=size)
        start = time.perf_counter()
        found = simple_evaluate(
            model, tasks=["local"], limit=args.limit, task_manager=tasks, bootstrap_iters=0
        )
        seconds = time.perf_counter() - start
        print(json.dumps({"batch_size": size, "seconds": seconds} | found["results"]["local"]))


if __name__ == "__main__":
    main()

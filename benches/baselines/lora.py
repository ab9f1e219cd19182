"""The PEFT side of the LoRA benchmark: run its recipe, and write metrics as runner does."""

import argparse
import time
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benches.baselines.train import read_batches
from benches.harness.case import Case
from benches.harness.files import write_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path, help="one that the benchmark wrote")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    case = Case(args.recipe)
    torch.set_num_threads(case.train["threads"])
    is_bf16 = case.train["precision"] == "bf16"
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    base = AutoModelForCausalLM.from_pretrained(case.model["source"], dtype=dtype, use_cache=False)
    model = PeftModel.from_pretrained(base, case.initial, is_trainable=True).train()
    if args.compile:
        # One layer's code serves all of them, which takes a fraction of the time.
        for layer in base.model.layers:
            layer.compile(dynamic=False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True, **case.recipe["optimizer"]["adamw"])

    log = []
    for ids in read_batches(case):
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, is_bf16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, case.train["clip_norm"], foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        values = {"train.loss": loss.item(), "train.grad_norm": norm.item()}
        log.append(values | {"perf.step_seconds": seconds})
    write_run(args.out, log, {})


if __name__ == "__main__":
    main()

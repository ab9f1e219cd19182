"""The PyTorch side of a training workload: run its recipe, and write metrics as runner does."""

import argparse
import json
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch._dynamo  # Every optimizer loads it, so it counts among the imports.
from torch import Tensor

from benches.baselines.decoders import Gpt2, Llama, Padded, Pruned
from benches.baselines.drafts import Dflash, Dspark, EagleLite
from benches.baselines.eagle3 import Eagle3
from benches.baselines.fractus import Fractus
from benches.baselines.layers import Setting, Task, Weights
from benches.harness.case import Case, layer_of
from benches.harness.costs import NEWTON_SCHULZ_STEPS
from benches.harness.files import Table, write_run

TASKS: dict[str, Callable[[Setting], Task]] = {
    "pretrained": Pruned,
    "llama": Llama,
    "gpt2": Gpt2,
    "eagle_lite": EagleLite,
    "eagle3": Eagle3,
    "dflash": Dflash,
    "dspark": Dspark,
    "fractus": Fractus,
}


def orthogonalize(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz on a batch of matrices, which have no more rows than columns."""
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x.float()


class Muon:
    """Matrices of one shape form a batch. torch.optim.Muon takes one at a time, always in bf16."""

    def __init__(self, matrices: list[Tensor], setting: Setting, config: Table) -> None:
        self.config, self.dtype = config, setting.dtype
        self.orthogonalize = setting.compile(orthogonalize)
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self.groups = [(same, same[0].new_zeros(len(same), *s)) for s, same in by_shape.items()]

    @torch.no_grad()
    def step(self) -> None:
        lr, momentum = self.config["lr"], self.config["momentum"]
        for matrices, mean in self.groups:
            (rows, cols), gradients = mean.shape[1:], torch.stack([m.grad for m in matrices])
            nesterov = gradients.lerp_(mean.lerp_(gradients, 1 - momentum), momentum)
            if rows > cols:
                updates = self.orthogonalize(nesterov.mT, self.dtype).mT.contiguous()
            else:
                updates = self.orthogonalize(nesterov, self.dtype)
            torch._foreach_mul_(matrices, 1 - lr * self.config["weight_decay"])
            torch._foreach_add_(matrices, updates.unbind(), alpha=-lr * max(1, rows / cols) ** 0.5)


def updates(setting: Setting, trained: Weights) -> list[Callable[[], object]]:
    """The steps of the optimizers, and of the EMA."""
    configs, rest = setting.case.recipe["optimizer"], dict(trained)
    steps: list[Callable[[], object]] = []
    if "muon" in configs:
        names = [name for name, w in rest.items() if w.dim() == 2 and layer_of(name) is not None]
        steps.append(Muon([rest.pop(name) for name in names], setting, configs["muon"]).step)
    for name, optimizer in {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}.items():
        if name in configs:
            steps.append(optimizer(list(rest.values()), fused=True, **configs[name]).step)
    if ema := setting.case.train.get("ema"):
        weights = [weight.detach() for weight in trained.values()]
        averages = [torch.zeros_like(weight) for weight in weights]
        steps.append(lambda: torch._foreach_lerp_(averages, weights, 1 - ema["decay"]))
    return steps


def read_batches(case: Case) -> list[Tensor]:
    if case.data.suffix == ".jsonl":
        lines = case.data.read_text().splitlines()
        rows = torch.tensor([json.loads(line)["input_ids"] for line in lines])
    else:
        stream = torch.frombuffer(bytearray(case.data.read_bytes()), dtype=torch.uint16).long()
        rows = stream.unfold(0, case.length + 1, case.length)
    return [batch.contiguous() for batch in rows.split(case.batch)]


def train(setting: Setting, task: Task) -> list[Table]:
    trained, steps, log = list(task.trained.values()), updates(setting, task.trained), []
    for step, ids in enumerate(read_batches(setting.case)):
        start = time.perf_counter()
        loss = task.loss(step, ids.to(setting.device))
        loss.backward()
        limit = setting.case.train["clip_norm"]
        norm = torch.nn.utils.clip_grad_norm_(trained, limit, foreach=True)
        for update in steps:
            update()
        for weight in trained:
            weight.grad = None
        if setting.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        values = {"train.loss": loss.item(), "train.grad_norm": norm.item()}
        log.append({"step": step + 1, **values, "perf.step_seconds": seconds})
    return log


def main() -> None:
    imported = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    metrics = {"perf.import_bytes": imported * (1 if sys.platform == "darwin" else 1024)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path, help="one that the harness wrote")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--padded", type=int, metavar="LENGTH", help="run the plain loop")
    args = parser.parse_args()

    case = Case(args.recipe)
    torch.set_num_threads(case.train["threads"])
    dtype = torch.bfloat16 if case.train["precision"] == "bf16" else torch.float32
    setting = Setting(case, torch.device(case.train["device"]), dtype, args.compile)
    task = Padded(setting, args.padded) if args.padded else TASKS[case.model["kind"]](setting)
    log = train(setting, task)

    if setting.device.type == "cuda":
        metrics["perf.peak_device_memory_bytes"] = torch.cuda.max_memory_reserved()
    write_run(args.out, log, metrics)


if __name__ == "__main__":
    main()

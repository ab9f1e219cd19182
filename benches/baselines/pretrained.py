"""A model of `transformers` in f32, trained by a recipe of `benches.tools.families`."""

import argparse
from fnmatch import fnmatch
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from benches.baselines.layers import Setting
from benches.baselines.train import train
from benches.harness.case import Case
from benches.harness.files import write_run

# runner holds a part of each in every layer of a Gemma 4.
PER_LAYER = ("embed_tokens_per_layer.weight", "per_layer_model_projection.weight")


class Pretrained:
    def __init__(self, setting: Setting, experts: str) -> None:
        case = setting.case
        [pattern] = case.model["trainable"]
        self.model = AutoModelForCausalLM.from_pretrained(
            case.model["source"], dtype=torch.float32, experts_implementation=experts
        )
        self.trained = {
            name: weight
            for name, weight in self.model.requires_grad_(False).model.named_parameters()
            if fnmatch(f"layers.{name}" if name in PER_LAYER else name, pattern)
        }
        for weight in self.trained.values():
            weight.requires_grad_()
        self.forward = torch.compile(self.model) if setting.compiled else self.model

    def loss(self, step: int, ids: Tensor) -> Tensor:
        logits = self.forward(ids[:, :-1], use_cache=False).logits
        return cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--experts", choices=["eager", "grouped_mm"], default="eager")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    case = Case(args.recipe)
    torch.set_num_threads(case.train["threads"])
    setting = Setting(case, torch.device("cpu"), torch.float32, args.compile)
    log = train(setting, Pretrained(setting, args.experts))
    write_run(args.out, log, {})


if __name__ == "__main__":
    main()

"""The PyTorch side of step.py: run a recipe that it wrote, and log metrics as runner does.

Eager mode in f32, with SDPA and fused AdamW. Only the kept layers are ever read.
"""

import argparse
import json
import time
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors import safe_open
from torch.nn.functional import cross_entropy
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedModel


def pruned_name(name: str, keep_layers: list[int]) -> str | None:
    """A tensor's name after pruning, or None if its layer is dropped."""
    if not name.startswith("model.layers."):
        return name
    _, _, layer, rest = name.split(".", 3)
    if int(layer) not in keep_layers:
        return None
    return f"model.layers.{keep_layers.index(int(layer))}.{rest}"


def load_pruned(folder: Path, keep_layers: list[int]) -> PreTrainedModel:
    config = AutoConfig.from_pretrained(folder)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[i] for i in keep_layers]
    config.num_hidden_layers = len(keep_layers)
    weights = {}
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, framework="pt") as file:
            for name in file.offset_keys():
                if new_name := pruned_name(name, keep_layers):
                    weights[new_name] = file.get_tensor(name).float()
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, attn_implementation="sdpa"
    )


def batch_loss(model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Apply the head to labelled positions only, which also spares a copy of the logits."""
    labelled = mask[:, 1:]
    hidden = model.model(ids, use_cache=False).last_hidden_state
    return cross_entropy(model.lm_head(hidden[:, :-1][labelled]), ids[:, 1:][labelled])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    recipe = tomllib.loads(args.recipe.read_text(encoding="utf-8"))
    train = recipe["train"]
    torch.set_num_threads(train["threads"])

    model = load_pruned(Path(recipe["target"]["source"]), recipe["prune"]["keep_layers"])
    globs = recipe["model"]["trainable"]
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(fnmatchcase(name.removeprefix("model."), g) for g in globs))
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True, **recipe["optimizer"]["adamw"])

    lines = (args.recipe.parent / recipe["data"]["path"]).read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    ids = torch.tensor([row["input_ids"] for row in rows]).split(train["batch_size"])
    masks = torch.tensor([row["loss_mask"] for row in rows]).bool().split(train["batch_size"])

    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "metrics.jsonl").open("w") as metrics:
        for step in range(train["steps"]):
            start = time.perf_counter()
            loss = batch_loss(model, ids[step], masks[step])
            loss.backward()
            grad_norm = torch.nn.utils.clip_grad_norm_(trained, train["clip_norm"], foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            line = {
                "step": step + 1,
                "train.loss": loss.item(),
                "train.grad_norm": grad_norm.item(),
                "perf.step_seconds": time.perf_counter() - start,
            }
            print(json.dumps(line), file=metrics)


if __name__ == "__main__":
    main()

"""Reading a workload's folder, for the PyTorch baselines and for counting FLOPs and bytes."""

import json
import math
import tomllib
from dataclasses import dataclass
from pathlib import Path

from benches.harness.files import Table, read_json

WEIGHTS = "model.safetensors"
# Stored beside a draft's weights, they say which tokens its head has.
VOCABULARY_TABLES = ("d2t", "t2d")


@dataclass(frozen=True)
class Sizes:
    """The sizes of a Llama-like decoder. `head` is the size of one attention head."""

    vocab: int
    width: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head: int
    eps: float
    rope_base: float

    @classmethod
    def of(cls, folder: Path) -> "Sizes":
        config = read_json(folder / "config.json")
        width, heads = config["hidden_size"], config["num_attention_heads"]
        return cls(
            config["vocab_size"],
            width,
            config["intermediate_size"],
            config["num_hidden_layers"],
            heads,
            config["num_key_value_heads"],
            config.get("head_dim", width // heads),
            config["rms_norm_eps"],
            config["rope_theta"],
        )


class Case:
    def __init__(self, recipe: Path) -> None:
        self.recipe: Table = tomllib.loads(recipe.read_text(encoding="utf-8"))
        self.model: Table = self.recipe["model"]
        self.train: Table = self.recipe["train"]
        self.folder = recipe.parent
        self.initial = self.folder / "initial"
        self.data: Path = self.folder / self.recipe["data"]["path"]
        self.batch: int = self.train["batch_size"]
        self.length: int = self.recipe["data"]["seq_len"]
        terms = self.recipe.get("loss", {"cross_entropy": {"weight": 1.0}})
        self.losses: dict[str, float] = {name: term["weight"] for name, term in terms.items()}
        # The unlabelled tokens that begin every row.
        self.prompt = 0
        if self.data.suffix == ".jsonl":
            with self.data.open() as rows:
                self.prompt = json.loads(next(rows))["loss_mask"].index(1)

    @property
    def target(self) -> Path:
        return self.folder / self.recipe["target"]["source"]

    def target_depth(self) -> int:
        """How many of the target's layers a step runs."""
        if self.model["kind"] == "dflash":
            return max(self.model["target_layers"]) + 1
        needs_all_layers = self.model["kind"] in ("eagle_lite", "dspark") or "kl" in self.losses
        return Sizes.of(self.target).layers if needs_all_layers else 0


def stored_shapes(folder: Path) -> dict[str, list[int]]:
    with (folder / WEIGHTS).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {name: entry["shape"] for name, entry in header.items() if name != "__metadata__"}


def stored_counts(folder: Path) -> dict[str, int]:
    shapes = stored_shapes(folder).items()
    return {name: math.prod(shape) for name, shape in shapes if name not in VOCABULARY_TABLES}


def layer_of(name: str) -> int | None:
    parts = name.removeprefix("model.").split(".")
    return int(parts[1]) if parts[0] == "layers" else None

"""Writing a workload's folder: its data, its models and its recipe."""

import hashlib
import json
import random
import shutil
from array import array
from pathlib import Path

from benches.harness.files import Table, read_json, write_recipe
from benches.harness.process import module, run_child, smollm2
from benches.harness.workloads import DRAFTS, Workload

SEED = 0


def write_rows(path: Path, rows: int, length: int, answer: int, vocab: int) -> None:
    """Random ids, but never the last one, which is DFlash's mask."""
    rng = random.Random(SEED)
    mask = [0] * (length - answer) + [1] * answer
    with path.open("w") as file:
        for _ in range(rows):
            ids = rng.choices(range(vocab - 1), k=length)
            print(json.dumps({"input_ids": ids, "loss_mask": mask}), file=file)


def write_stream(path: Path, tokens: int, vocab: int) -> None:
    rng, piece = random.Random(SEED), 1 << 16
    with path.open("wb") as file:
        for done in range(0, tokens, piece):
            array("H", rng.choices(range(vocab), k=min(piece, tokens - done))).tofile(file)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def random_target(config: Table, folder: Path, scratch: Path) -> Path:
    """The folder of a target with random weights. Workloads with equal configs share it."""
    model = folder.parent / "models" / digest(config)
    if not (model / "config.json").is_file():
        run_child(module("tools.random_weights", json.dumps(config), model), scratch)
    return model


def export_initial(runner: Path, recipe: Path, identity: object, scratch: Path) -> None:
    """Have runner write the weights that it starts from to `initial`, unless they are there."""
    initial, binary = recipe.parent / "initial", runner.stat()
    stamp = initial / f"made-for-{digest([identity, binary.st_size, binary.st_mtime])}"
    if stamp.exists():
        return
    out = scratch / "export"
    run_child([runner, recipe, "--set", "train.steps=0", "--force", "--out", out], scratch)
    shutil.rmtree(initial, ignore_errors=True)
    shutil.move(out / "model", initial)
    shutil.rmtree(out)
    stamp.touch()


def write_inputs(
    workload: Workload, folder: Path, runner: Path, train: Table, scratch: Path
) -> Path:
    """`train` has the device and the threads. Returns the recipe's path."""
    folder.mkdir(parents=True, exist_ok=True)
    tables, rows = dict(workload.tables), workload.steps * workload.batch
    data: Table = {"seq_len": workload.length, "order": "sequential"}
    if workload.answer is None:
        tables["data"] = data | {"kind": "tokens", "path": "data.bin", "dtype": "u16"}
        write_stream(folder / "data.bin", rows * workload.length + 1, tables["model"]["vocab_size"])
    else:
        target = random_target(workload.target, folder, scratch) if workload.target else smollm2()
        source = f"../models/{target.name}" if workload.target else str(target)
        # PyTorch runs the target in every step too.
        tables["target"] = {"source": source, "states": "live"}
        tables["data"] = data | {"kind": "tokenized", "path": "data.jsonl"}
        vocab = read_json(target / "config.json")["vocab_size"]
        write_rows(folder / "data.jsonl", rows, workload.length, workload.answer, vocab)
    tables["train"] = train | {
        "steps": workload.steps,
        "batch_size": workload.batch,
        "clip_norm": 1.0,
        "precision": workload.precision,
    }

    recipe, model = write_recipe(folder / "recipe.toml", tables), tables["model"]
    if model["kind"] != "pretrained":
        export_initial(runner, recipe, [model, tables.get("target")], scratch)
    if model["kind"] in DRAFTS:
        # A draft's export is rounded to its target's type, so runner starts from the export too.
        write_recipe(recipe, tables | {"model": model | {"init": "initial"}})
    return recipe

"""The PyTorch side of the Voxtral recipe's step, on the label files that runner stored.

Eager mode in f32, with SDPA and fused AdamW at a constant rate. Only the kept layers, the
embedding, the norm and the head are ever read. Every step takes the first two files.
"""

import argparse
import json
import resource
import sys
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, LlamaForCausalLM, PreTrainedConfig

from step import available_cores
from torch_train import pruned_name

PREFIX = "language_model."
BATCH_SIZE = 2
SEQ_LEN = 512
NO_LABEL = -100


def shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return [folder / "model.safetensors"]
    return sorted({folder / file for file in json.loads(index.read_bytes())["weight_map"].values()})


def load_decoder(folder: Path, config: PreTrainedConfig, layers: list[int]) -> LlamaForCausalLM:
    weights = {}
    for path in shards(folder):
        with safe_open(path, framework="pt") as file:
            names = [name for name in file.offset_keys() if name.startswith(PREFIX)]
        for name in names:
            if new_name := pruned_name(name.removeprefix(PREFIX), layers):
                # Mapped anew for each tensor, so that the file's pages do not add to the peak.
                with safe_open(path, framework="pt") as file:
                    weights[new_name] = file.get_tensor(name).float()
    config.num_hidden_layers = len(layers)
    model, info = LlamaForCausalLM.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation="sdpa",
        output_loading_info=True,
    )
    if info["missing_keys"]:
        raise SystemExit(f"{folder} lacks {sorted(info['missing_keys'])}")
    return model


def example(
    model: LlamaForCausalLM, label: dict[str, torch.Tensor], audio_token_id: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The input embeddings, and the token that each position predicts."""
    prompt = label["input_ids"][0]
    ids = torch.cat([prompt, label["teacher_token_ids"]])
    embeds = model.model.embed_tokens(ids)
    embeds[: len(prompt)][prompt == audio_token_id] = label["audio_embeds"].float()
    targets = ids[1:SEQ_LEN].clone()
    targets[: len(prompt) - 1] = NO_LABEL
    return embeds[: len(targets)], targets


def batch_loss(
    model: LlamaForCausalLM, labels: list[dict[str, torch.Tensor]], audio_token_id: int
) -> torch.Tensor:
    rows = [example(model, label, audio_token_id) for label in labels]
    # Padding on the right needs no mask under causal attention.
    embeds = pad_sequence([row[0] for row in rows], batch_first=True)
    targets = pad_sequence([row[1] for row in rows], batch_first=True, padding_value=NO_LABEL)
    labelled = targets != NO_LABEL
    hidden = model.model(inputs_embeds=embeds, use_cache=False).last_hidden_state
    return cross_entropy(model.lm_head(hidden[labelled]), targets[labelled])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Voxtral folder, with the hub's tensor names")
    parser.add_argument("labels", type=Path, help="the transcribe stage's folder")
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 10, 20, 29])
    parser.add_argument("--steps", type=int, default=3, help="default: 3")
    parser.add_argument("--threads", type=int, default=available_cores(), help="default: all")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    files = sorted(args.labels.glob("*.safetensors"))[:BATCH_SIZE]
    if len(files) < BATCH_SIZE:
        parser.error(f"{args.labels} holds fewer than {BATCH_SIZE} safetensors files")
    labels = [load_file(file) for file in files]
    config = AutoConfig.from_pretrained(args.model)
    depth = config.text_config.num_hidden_layers
    if len(set(args.layers) & set(range(depth))) != len(args.layers):
        parser.error(f"--layers takes different numbers from 0 to {depth - 1}")

    model = load_decoder(args.model, config.text_config, args.layers).requires_grad_(False)
    trained = list(model.model.layers.requires_grad_().parameters())
    optimizer = torch.optim.AdamW(
        trained, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.01, fused=True
    )
    print(f"{sum(p.numel() for p in trained):,} trained parameters; threads: {args.threads}")
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        loss = batch_loss(model, labels, config.audio_token_id)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        print(f"step {step}: loss {loss.item():.6f}, gradient norm {norm:.6f}, {seconds:.3f} s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"peak RSS: {peak * (1 if sys.platform == 'darwin' else 1024) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()

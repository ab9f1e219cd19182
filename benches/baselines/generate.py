"""The transformers side of labelling: answer a recipe's prompts greedily, in f32 and in batches.

Prints JSON: the answers, and the seconds inside `generate`.
"""

import argparse
import json
import time
import tomllib
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_SIZE = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path, help="one that the harness wrote")
    path = parser.parse_args().recipe
    recipe = tomllib.loads(path.read_text(encoding="utf-8"))
    source, data = recipe["target"]["source"], recipe["data"]
    torch.set_num_threads(recipe["train"]["threads"])
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="sdpa"
    )
    lines = (path.parent / data["path"]).read_text(encoding="utf-8").splitlines()
    chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]

    answers, seconds, end = [], 0.0, tokenizer.eos_token_id
    for first in range(0, len(chats), BATCH_SIZE):
        batch = tokenizer.apply_chat_template(
            chats[first : first + BATCH_SIZE],
            add_generation_prompt=True,
            padding=True,
            return_dict=True,
            return_tensors="pt",
        )
        start = time.perf_counter()
        with torch.inference_mode():
            ids = model.generate(**batch, do_sample=False, max_new_tokens=data["max_new_tokens"])
        seconds += time.perf_counter() - start
        for row in ids[:, batch["input_ids"].shape[1] :].tolist():
            answers.append(row[: row.index(end) + 1] if end in row else row)
    print(json.dumps({"seconds": seconds, "answers": answers}))


if __name__ == "__main__":
    main()

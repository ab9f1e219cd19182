"""The least that any program needs for a step: matmul FLOPs, and bytes of weights and state.

A matmul costs 2 FLOPs per multiplication, and as much again for each operand that needs a gradient.
Attention counts only unmasked pairs, and an LM head only the labelled rows. The last layer counts
only the rows whose outputs are used, except for its keys and values. Nothing is recomputed.
"""

import statistics

from benches.harness.anchors import draw_anchors
from benches.harness.case import Case, Sizes, layer_of, stored_counts, stored_shapes
from benches.harness.files import read_json

# FLOPs per multiplication of the forward pass, with gradients for 0, 1 and 2 operands.
FROZEN, ONE_GRADIENT, TRAINED = 2, 4, 6
NEWTON_SCHULZ_STEPS = 5


def triangle(count: int) -> int:
    return count * (count + 1) // 2


def layer(sizes: Sizes, queries: int, keys: int, pairs: int) -> int:
    """The multiplications in one layer's forward pass, with `pairs` unmasked query-key pairs."""
    each_query = sizes.width * (2 * sizes.heads * sizes.head + 3 * sizes.mlp)
    each_key = sizes.width * 2 * sizes.kv_heads * sizes.head
    return queries * each_query + keys * each_key + pairs * 2 * sizes.heads * sizes.head


def decoder(sizes: Sizes, depth: int, length: int, read: int) -> int:
    """The multiplications in a forward pass over one sample, whose last `read` outputs are used."""
    last = layer(sizes, read, length, triangle(length) - triangle(length - read))
    return (depth - 1) * layer(sizes, length, length, triangle(length)) + last


def pruned(case: Case) -> float:
    sizes, labels = Sizes.of(case.target), case.length - case.prompt
    head, depth = labels * sizes.width * sizes.vocab, len(case.recipe["prune"]["keep_layers"])
    row = TRAINED * decoder(sizes, depth, case.length - 1, labels) + ONE_GRADIENT * head
    if "kl" in case.losses:
        row += FROZEN * (decoder(sizes, sizes.layers, case.length - 1, labels) + head)
    return case.batch * row


def llama(case: Case) -> float:
    sizes = Sizes.of(case.initial)
    row = decoder(sizes, sizes.layers, case.length, case.length)
    total = TRAINED * case.batch * (row + case.length * sizes.width * sizes.vocab)
    for short, long in hidden_matrices(case):
        total += 2 * NEWTON_SCHULZ_STEPS * short**2 * (2 * long + short)
    return total


def hidden_matrices(case: Case) -> list[list[int]]:
    """The shapes of what Muon updates, with the shorter side first."""
    shapes = stored_shapes(case.initial) if "muon" in case.recipe["optimizer"] else {}
    return [sorted(s) for name, s in shapes.items() if len(s) == 2 and layer_of(name) is not None]


def gpt2(case: Case) -> float:
    width, length = case.model["n_embd"], case.length
    block = length * 12 * width**2 + triangle(length) * 2 * width
    head = length * width * case.model["vocab_size"]
    return TRAINED * case.batch * (case.model["n_layer"] * block + head)


def fractus(case: Case) -> float:
    config = read_json(case.initial / "config.json")
    width = config["d_model"]
    # Linear attention in its recurrent form: a write to the sums, and a read.
    attention = 4 * width**2 + config["n_levels"] * 2 * width * config["d_head"]
    experts = config["top_k"] * 2 * config["siren_rank"] * (width + config["expert_d_ff"])
    token = config["n_layers"] * (attention + experts) + width * config["vocab_size"]
    return TRAINED * case.batch * case.length * token


def eagle_lite(case: Case, anchors: list[int]) -> int:
    sizes, model = Sizes.of(case.target), case.model
    chains = [min(model["chain"], case.length - 1 - anchor) for anchor in anchors]
    slots, window = sum(chains), model["window"] * model["window_rank"]
    end = anchors[-1] + chains[-1]
    target = decoder(sizes, sizes.layers, end, end - anchors[0] + 1)
    own = layer(sizes, slots, slots, sum(map(triangle, chains))) + slots * sizes.width * window
    half_frozen = slots * sizes.width * (2 * sizes.width + model["window_rank"] + sizes.vocab)
    return FROZEN * target + TRAINED * own + ONE_GRADIENT * half_frozen


def eagle3(case: Case) -> float:
    sizes, model = Sizes.of(case.target), case.model
    labels, context = case.length - case.prompt, case.length - 2
    first = max(0, case.prompt - model["depth"] - 1)
    # The norms before `fc` train, so its input needs a gradient too.
    own = context * len(model["target_layers"]) * sizes.width**2
    for depth in range(model["depth"]):
        queries = context - first - depth
        keys = queries if depth else context
        pairs = triangle(first + queries) - triangle(first) + depth * queries
        # Queries, keys and values are made from twice the width.
        wider = sizes.width * sizes.head * (queries * sizes.heads + keys * 2 * sizes.kv_heads)
        head = min(labels, queries) * sizes.width * model["draft_vocab_size"]
        own += layer(sizes, queries, keys, pairs) + wider + head
    target = decoder(sizes, sizes.layers, case.length - 1, labels)
    return case.batch * (FROZEN * (target + labels * sizes.width * sizes.vocab) + TRAINED * own)


def blocks(case: Case, anchors: list[int]) -> int:
    sizes, model = Sizes.of(case.target), case.model
    block, context = model["block_size"], anchors[-1]
    is_dspark = model["kind"] == "dspark"
    live = [min(block if is_dspark else block - 1, case.length - 1 - anchor) for anchor in anchors]

    def own_layer(queries: list[int]) -> int:
        pairs = sum(n * (anchor + block) for n, anchor in zip(queries, anchors, strict=True))
        return layer(sizes, sum(queries), context + block * len(anchors), pairs)

    own = (model["num_hidden_layers"] - 1) * own_layer([block] * len(anchors)) + own_layer(live)
    fusion = context * len(model["target_layers"]) * sizes.width**2
    head = sum(live) * sizes.width * sizes.vocab
    target = decoder(sizes, case.target_depth(), context, context)
    if is_dspark:
        read = {anchor + k for anchor, n in zip(anchors, live, strict=True) for k in range(n)}
        target = decoder(sizes, sizes.layers, max(read) + 1, len(read))
        target += len(read) * sizes.width * sizes.vocab
        own += sum(live) * model["markov_rank"] * sizes.vocab
    return FROZEN * target + TRAINED * own + ONE_GRADIENT * (fusion + head)


def step_flops(case: Case) -> float:
    """For a draft with anchors, the mean over the steps."""
    kind = case.model["kind"]
    if row := {"eagle_lite": eagle_lite, "dflash": blocks, "dspark": blocks}.get(kind):
        steps = (draw_anchors(case, step) for step in range(case.train["steps"]))
        return statistics.mean(sum(row(case, anchors) for anchors in rows) for rows in steps)
    whole = {
        "pretrained": pruned,
        "llama": llama,
        "gpt2": gpt2,
        "fractus": fractus,
        "eagle3": eagle3,
    }
    return whole[kind](case)


def state_bytes(case: Case) -> int:
    """Trained weights, their gradients, optimizer state and EMA in f32; frozen weights in bf16."""
    frozen, kept = 0, case.recipe.get("prune", {}).get("keep_layers", [])
    if "target" in case.recipe:
        run = [None, *range(case.target_depth())]
        frozen = sum(n for name, n in stored_counts(case.target).items() if layer_of(name) in run)
    if kept:
        trained = sum(n for name, n in stored_counts(case.target).items() if layer_of(name) in kept)
    else:
        trained = sum(stored_counts(case.initial).values())
    moments = 1 if "sgd" in case.recipe["optimizer"] else 2
    # Muon keeps one moment where AdamW keeps two.
    spared = sum(short * long for short, long in hidden_matrices(case))
    return 2 * frozen + 4 * (trained * (2 + moments + ("ema" in case.train)) - spared)

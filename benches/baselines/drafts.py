"""The losses of EAGLE-lite, DFlash and DSpark in PyTorch, at the anchors that runner draws."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import (
    binary_cross_entropy_with_logits,
    embedding,
    linear,
    nll_loss,
    smooth_l1_loss,
)
from torch.nn.utils.rnn import pad_sequence

from benches.baselines.layers import Layers, Setting, Target, log_probabilities, under
from benches.harness.anchors import draw_anchors
from benches.harness.case import Sizes

# Without flex attention, at most so many of DFlash's queries share a dense mask.
DENSE_QUERIES = 512

# From the queries, and the keys and values of the context and of the blocks.
Attention = Callable[[Tensor, list[Tensor], list[Tensor]], Tensor]


def pick(values: Tensor, positions: Tensor) -> Tensor:
    """Each row's values at its own `positions` [rows, ...], or its last one past its end."""
    rows = torch.arange(len(values), device=values.device).view(-1, *[1] * (positions.dim() - 1))
    return values[rows, positions.clamp(max=values.shape[1] - 1)]


class Draft:
    """Slot s of a chain stands at its anchor + s, and predicts the token `ahead` places later."""

    def __init__(self, setting: Setting, slot_weights: Tensor, ahead: int) -> None:
        self.setting, case = setting, setting.case
        self.target = Target(setting)
        sizes = Sizes.of(case.initial)
        self.layers = Layers(setting, sizes, case.length + len(slot_weights))
        self.trained = setting.trainable(case.initial)
        self.outer = under(self.trained, "")
        self.weights = [under(self.trained, f"layers.{index}.") for index in range(sizes.layers)]

        anchors = torch.tensor([draw_anchors(case, step) for step in range(case.train["steps"])])
        positions = anchors[..., None] + torch.arange(len(slot_weights))
        weights = (slot_weights * (positions + ahead < case.length)).flatten(1)
        # Only slots with a label reach the head. Every step has as many, so it is compiled once.
        live = [step.nonzero()[:, 0] for step in weights]
        shares = [step[kept] / step.sum() for step, kept in zip(weights, live, strict=True)]
        self.positions = positions.to(setting.device)
        self.live = pad_sequence(live, batch_first=True).to(setting.device)
        self.shares = pad_sequence(shares, batch_first=True).to(setting.device)

    def score(self, x: Tensor, labels: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        """The final states of the live slots, and the cross-entropy of each."""
        states = self.layers.norm(x.flatten(0, -2).index_select(0, live), self.outer["norm"])
        own = log_probabilities(states, self.target.head)
        return states, nll_loss(own, labels.flatten()[live], reduction="none")


class EagleLite(Draft):
    def __init__(self, setting: Setting) -> None:
        case = setting.case
        super().__init__(setting, torch.ones(case.model["chain"]), ahead=1)
        self.first, self.terms = case.prompt - 2, case.losses
        self.window = torch.arange(1 - case.model["window"], 1, device=setting.device)
        self.own_loss = setting.compile(self.forward)

    def forward(
        self, ids: Tensor, states: Tensor, positions: Tensor, live: Tensor, shares: Tensor
    ) -> Tensor:
        embedded, place = self.target.embed(ids), positions - self.first
        narrow = linear(embedded, self.outer["window_proj"])
        recent = pick(narrow, positions[..., None] + self.window).flatten(-2)
        parts = [pick(states, place - 1), pick(embedded, positions).to(recent.dtype), recent]
        x = linear(torch.cat(parts, -1), self.outer["fc"]).flatten(0, 1).float()
        x = self.layers.causal(self.weights[0], x)
        output, tokens = self.score(x, pick(ids, positions + 1), live)
        following = pick(states, place).flatten(0, 2)[live]
        feature = smooth_l1_loss(output, following, reduction="none").mean(-1)
        each = self.terms["cross_entropy"] * tokens + self.terms["feature"] * feature
        return (each * shares).sum()

    def loss(self, step: int, ids: Tensor) -> Tensor:
        states = self.target.final_states(ids[:, :-1], self.first)
        slots = self.positions[step], self.live[step], self.shares[step]
        with self.setting.autocast():
            return self.own_loss(ids, states, *slots)


def block_mask(positions: Tensor, context: int) -> BlockMask:
    """A block sees the context before its anchor, and itself."""
    (rows, blocks, size), anchors = positions.shape, positions[..., 0].contiguous()

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        block = (query // size).clamp(max=blocks - 1)
        own = (key >= context) & ((key - context) // size == block)
        return own | (key < anchors[row, block])

    queries = blocks * size
    return create_block_mask(visible, rows, None, queries, context + queries, positions.device)


def sparse(mask: BlockMask) -> Attention:
    def attention(q: Tensor, k: list[Tensor], v: list[Tensor]) -> Tensor:
        parts = [x.transpose(1, 2) for x in (q, torch.cat(k, 1), torch.cat(v, 1))]
        mixed = flex_attention(*parts, block_mask=mask, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)

    return attention


class Blocks(Draft):
    def __init__(self, setting: Setting, ahead: int) -> None:
        model = setting.case.model
        slots = torch.arange(model["block_size"]) + ahead
        decay = (-(slots - 1) / model["slot_decay_gamma"]).exp()
        super().__init__(setting, decay * (slots > 0), ahead)
        self.taps, self.mask_token = model["target_layers"], self.layers.sizes.vocab - 1
        # Flex attention skips what is masked, but it has a backward pass only on a GPU.
        is_sparse = setting.compiled and setting.device.type == "cuda"
        # The masks are made before the timing starts, and outside the compiled graph.
        context = setting.case.length - ahead
        self.masks = [block_mask(each, context) if is_sparse else None for each in self.positions]

    def dense_attention(self, positions: Tensor, context: int) -> Attention:
        """Groups of blocks, each with the context and only its own keys."""
        rows, blocks, size = positions.shape
        group = max(n for n in range(1, DENSE_QUERIES // size + 1) if blocks % n == 0)
        anchors = positions[..., :1].expand_as(positions).reshape(-1, group * size, 1)
        owners = torch.arange(group * size, device=positions.device) // size
        before = torch.arange(context, device=positions.device) < anchors
        own = (owners == owners[:, None]).expand(len(anchors), -1, -1)
        bias = self.layers.bias(torch.cat([before, own], -1))

        def split(x: Tensor) -> Tensor:
            return x.reshape(-1, group * size, *x.shape[2:])

        def join(past: Tensor, new: Tensor) -> Tensor:
            copies = past[:, None].expand(-1, blocks // group, -1, -1, -1).flatten(0, 1)
            return torch.cat([copies, split(new)], 1)

        def attention(q: Tensor, k: list[Tensor], v: list[Tensor]) -> Tensor:
            mixed = self.layers.attend(split(q), join(*k), join(*v), bias)
            return mixed.reshape(rows, blocks * size, -1)

        return attention

    def slots(self, step: int) -> tuple[Tensor, Tensor, Tensor, BlockMask | None]:
        return self.positions[step], self.live[step], self.shares[step], self.masks[step]

    def fill(
        self, ids: Tensor, features: Tensor, positions: Tensor, mask: BlockMask | None
    ) -> Tensor:
        layers, length, labels = self.layers, features.shape[1], pick(ids, positions)
        context = layers.norm(linear(features, self.outer["fc"]), self.outer["hidden_norm"])
        tokens = torch.where(positions == positions[..., :1], labels, self.mask_token)
        x = self.target.embed(tokens.flatten(1))
        past, new = layers.angles(slice(length)), layers.angles(positions.flatten(1))
        attention = self.dense_attention(positions, length) if mask is None else sparse(mask)
        for w in self.weights:
            u = layers.norm(x, w["input_layernorm"])
            k = [layers.project(w, "k", context, past), layers.project(w, "k", u, new)]
            v = [layers.project(w, "v", context), layers.project(w, "v", u)]
            x = layers.finish(w, x, attention(layers.project(w, "q", u, new), k, v))
        return x


class Dflash(Blocks):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, ahead=0)
        self.own_loss = setting.compile(self.forward)

    def forward(
        self,
        ids: Tensor,
        features: Tensor,
        positions: Tensor,
        live: Tensor,
        shares: Tensor,
        mask: BlockMask | None,
    ) -> Tensor:
        x = self.fill(ids, features, positions, mask)
        return (self.score(x, pick(ids, positions), live)[1] * shares).sum()

    def loss(self, step: int, ids: Tensor) -> Tensor:
        features = self.target.features(ids, self.taps)
        with self.setting.autocast():
            return self.own_loss(ids, features, *self.slots(step))


class Dspark(Blocks):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, ahead=1)
        self.first, self.terms = setting.case.prompt, setting.case.losses
        self.own_loss = setting.compile(self.forward)

    def forward(
        self,
        ids: Tensor,
        features: Tensor,
        teacher: Tensor,
        positions: Tensor,
        live: Tensor,
        shares: Tensor,
        mask: BlockMask | None,
    ) -> Tensor:
        x, own = self.fill(ids, features, positions, mask), self.trained
        states = self.layers.norm(x.flatten(0, -2).index_select(0, live), self.outer["norm"])
        previous = pick(ids, positions).flatten()[live]
        bigram = embedding(previous, own["markov_head.markov_w1.weight"])
        logits = linear(states, self.target.head)
        logits = logits + linear(bigram, own["markov_head.markov_w2.weight"])
        mine = logits.log_softmax(-1, dtype=torch.float32)
        # Blocks overlap, so the target's head reads each position once.
        theirs = log_probabilities(teacher, self.target.head).exp().view(*teacher.shape[:2], -1)
        rows, places = live // positions[0].numel(), positions.flatten()[live] - self.first
        distance = (mine.exp() - theirs[rows, places]).abs().sum(-1) / 2
        head = (own[f"confidence_head.proj.{name}"] for name in ("weight", "bias"))
        confidence = linear(torch.cat([states, bigram], -1), *head)[:, 0].float()
        each = {
            "cross_entropy": nll_loss(
                mine, pick(ids, positions + 1).flatten()[live], reduction="none"
            ),
            "total_variation": distance,
            "confidence": binary_cross_entropy_with_logits(
                confidence, 1 - distance.detach(), reduction="none"
            ),
        }
        return (torch.stack([each[name] * w for name, w in self.terms.items()]) * shares).sum()

    def loss(self, step: int, ids: Tensor) -> Tensor:
        read = self.target.features_and_states(ids[:, :-1], self.taps, self.first)
        with self.setting.autocast():
            return self.own_loss(ids, *read, *self.slots(step))

"""EAGLE-3's loss in PyTorch: KL to the target over a draft vocabulary, at several depths."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from benches.baselines.layers import Layers, Setting, Target, log_probabilities, under
from benches.harness.case import VOCABULARY_TABLES, Sizes


class Eagle3:
    """Position t joins the target's states at t and the token at t + 1.

    At depth d it reads the token at t + 1 + d, and predicts the next. Only the positions that lead
    to a label are computed, and the target's logits once for all the depths.
    """

    def __init__(self, setting: Setting) -> None:
        self.setting, case = setting, setting.case
        self.target = Target(setting)
        self.layers = Layers(setting, Sizes.of(case.initial), case.length)
        self.trained = setting.trainable(case.initial, lambda name: name not in VOCABULARY_TABLES)
        self.outer, self.weights = under(self.trained, ""), under(self.trained, "midlayer.")
        offsets = setting.read(case.initial, "d2t", torch.long)
        self.vocabulary = offsets + torch.arange(len(offsets), device=setting.device)
        self.covered = setting.read(case.initial, "t2d", torch.bool)

        model, self.prompt = case.model, case.prompt
        self.layer_ids = model["target_layers"]
        self.depth_weights = [model["depth_decay"] ** depth for depth in range(model["depth"])]
        # The first position whose deepest prediction is labelled.
        self.first = max(0, case.prompt - model["depth"] - 1)
        positions = torch.arange(case.length - 2, device=setting.device)
        visible = positions <= positions[self.first :, None]
        self.bias = self.layers.bias(visible)[None]
        self.mask = torch.where(visible, 0.0, -torch.inf)
        self.own_loss = setting.compile(self.forward)

    def fuse(self, features: Tensor) -> Tensor:
        states = features.chunk(len(self.layer_ids), -1)
        normed = [self.layers.norm(x, self.outer[f"fc_norm.{i}"]) for i, x in enumerate(states)]
        return linear(torch.cat(normed, -1), self.outer["fc"]).float()

    def attend_deeper(self, q: Tensor, keys: list[Tensor], values: list[Tensor]) -> Tensor:
        """A position sees depth 0 up to itself, and only itself at each later depth."""
        count, sizes = q.shape[1], self.layers.sizes
        # [rows, KV heads, queries of a group, positions, head size]
        q = q.transpose(1, 2).unflatten(1, (sizes.kv_heads, -1)) * sizes.head**-0.5
        end = self.first + count
        past_keys, past_values = (x[0][:, :end].transpose(1, 2) for x in (keys, values))
        own_keys, own_values = (
            [x[:, :count].transpose(1, 2).unsqueeze(2) for x in deeper[1:]]
            for deeper in (keys, values)
        )
        past = (q.flatten(2, 3) @ past_keys.mT).unflatten(2, (-1, count)) + self.mask[:count, :end]
        own = [(q * k).sum(-1, keepdim=True) for k in own_keys]
        probs = torch.cat([past, *own], -1).softmax(-1).to(q.dtype)
        mixed = (probs[..., :end].flatten(2, 3) @ past_values).view_as(q)
        for index, v in enumerate(own_values):
            mixed = mixed + probs[..., end + index, None] * v
        return mixed.flatten(1, 2).transpose(1, 2).flatten(2)

    def unroll(self, ids: Tensor, features: Tensor) -> list[Tensor]:
        """For each depth, the states that predict a label. The last predicts the row's end."""
        layers, w, first = self.layers, self.weights, self.first
        embedded = layers.norm(self.target.embed(ids[:, 1:-1]), w["input_layernorm"])
        x, keys, values, outputs = self.fuse(features[:, :-1]), [], [], []
        for depth in range(len(self.depth_weights)):
            # Depth 0 gives keys for the whole row.
            span = slice(first + depth if depth else 0, embedded.shape[1])
            u = torch.cat([embedded[:, span], layers.norm(x, w["hidden_norm"])], -1)
            keys.append(layers.project(w, "k", u, layers.angles(span)))
            values.append(layers.project(w, "v", u))
            if depth:
                q = layers.project(w, "q", u, layers.angles(span))
                mixed = self.attend_deeper(q, keys, values)
            else:
                x, u = x[:, first:], u[:, first:].contiguous()
                q = layers.project(w, "q", u, layers.angles(slice(first, span.stop)))
                mixed = layers.attend(q, keys[0], values[0], self.bias)
            x = layers.finish(w, x, mixed)
            outputs.append(x[:, self.prompt - ids.shape[1] :])
            x = x[:, :-1]
        return outputs

    def forward(self, ids: Tensor, features: Tensor, states: Tensor) -> Tensor:
        logits = linear(states, self.target.head)
        theirs = logits.index_select(-1, self.vocabulary).log_softmax(-1, dtype=torch.float32)
        # A prediction adds nothing where the target's argmax is outside the draft vocabulary.
        probs = theirs.exp() * self.covered[logits.argmax(-1, keepdim=True)]

        outputs = self.unroll(ids, features)
        counts = [output.shape[1] for output in outputs]
        final = self.layers.norm(torch.cat(outputs, 1), self.outer["norm"])
        own = log_probabilities(final, self.outer["lm_head"]).unflatten(0, final.shape[:2])
        entropy = -(probs * theirs).sum(-1)
        total = weight = 0.0
        for decay, count, part in zip(
            self.depth_weights, counts, own.split(counts, 1), strict=True
        ):
            total -= decay * ((probs[:, -count:] * part).sum() + entropy[:, -count:].sum())
            weight += decay * count * len(ids)
        return total / weight

    def loss(self, step: int, ids: Tensor) -> Tensor:
        features, states = self.target.features_and_states(
            ids[:, :-1], self.layer_ids, self.prompt - 1
        )
        with self.setting.autocast():
            return self.own_loss(ids, features, states)

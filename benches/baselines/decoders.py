"""The losses of next-token models in PyTorch: a pruned draft, a Llama and a GPT-2."""

import torch
from torch import Tensor
from torch.nn.functional import (
    embedding,
    gelu,
    kl_div,
    layer_norm,
    nll_loss,
    pad,
    scaled_dot_product_attention,
)

from benches.baselines.layers import Layers, Setting, Target, log_probabilities, under
from benches.harness.case import Sizes, layer_of

NO_LABEL = -100


class Pruned:
    def __init__(self, setting: Setting) -> None:
        self.setting, case = setting, setting.case
        kept = case.recipe["prune"]["keep_layers"]
        self.target = Target(setting)
        self.trained = setting.trainable(case.target, lambda name: layer_of(name) in kept)
        self.weights = [under(self.trained, f"model.layers.{index}.") for index in kept]
        self.first, self.terms = case.prompt - 1, case.losses
        self.own_loss = setting.compile(self.forward)

    def forward(self, ids: Tensor, teacher: Tensor | None) -> Tensor:
        target, layers = self.target, self.target.layers
        x = target.embed(ids[:, :-1])
        for w in self.weights[:-1]:
            x = layers.causal(w, x)
        x = layers.norm(layers.causal(self.weights[-1], x, self.first), target.final_norm)
        own = log_probabilities(x, target.head)
        loss = self.terms["cross_entropy"] * nll_loss(own, ids[:, self.first + 1 :].flatten())
        if teacher is None:
            return loss
        theirs = log_probabilities(teacher, target.head)
        return loss + self.terms["kl"] * kl_div(own, theirs, reduction="batchmean", log_target=True)

    def loss(self, step: int, ids: Tensor) -> Tensor:
        teacher = self.target.final_states(ids[:, :-1], self.first) if "kl" in self.terms else None
        with self.setting.autocast():
            return self.own_loss(ids, teacher)


class Padded:
    """The plain loop: transformers' model and loss, on padded rows, with logits at every token."""

    def __init__(self, setting: Setting, length: int) -> None:
        # Here, so that the other sides' memory does not include it.
        from transformers import AutoModelForCausalLM

        self.setting, self.length = setting, length
        self.model = AutoModelForCausalLM.from_pretrained(setting.case.target, dtype=setting.dtype)
        self.model.to(setting.device).requires_grad_(False)
        self.trained = dict(self.model.model.layers.float().requires_grad_().named_parameters())

    def loss(self, step: int, ids: Tensor) -> Tensor:
        room = (0, self.length - ids.shape[1])
        labels = pad(ids, room, value=NO_LABEL)
        labels[:, : self.setting.case.prompt] = NO_LABEL
        with self.setting.autocast():
            return self.model(
                inputs_embeds=self.model.model.embed_tokens(pad(ids, room)).float(),
                attention_mask=pad(torch.ones_like(ids), room),
                labels=labels,
                use_cache=False,
            ).loss


class Llama:
    def __init__(self, setting: Setting) -> None:
        self.setting, case = setting, setting.case
        sizes = Sizes.of(case.initial)
        self.layers = Layers(setting, sizes, case.length)
        self.trained = setting.trainable(case.initial)
        self.weights = [under(self.trained, f"model.layers.{i}.") for i in range(sizes.layers)]
        self.own_loss = setting.compile(self.forward)

    def forward(self, ids: Tensor) -> Tensor:
        table = self.trained["model.embed_tokens.weight"]
        x = embedding(ids[:, :-1], table)
        for w in self.weights:
            x = self.layers.causal(w, x)
        x = self.layers.norm(x, self.trained["model.norm.weight"])
        return nll_loss(log_probabilities(x, table), ids[:, 1:].flatten())

    def loss(self, step: int, ids: Tensor) -> Tensor:
        with self.setting.autocast():
            return self.own_loss(ids)


class Gpt2:
    """As nanoGPT has it: no biases, and the exact GELU. Matrices are stored [in, out]."""

    def __init__(self, setting: Setting) -> None:
        self.setting, case = setting, setting.case
        self.trained = setting.trainable(case.initial, lambda name: not name.endswith(".bias"))
        self.outer, self.heads = under(self.trained, "transformer."), case.model["n_head"]
        depth = case.model["n_layer"]
        self.weights = [under(self.trained, f"transformer.h.{index}.") for index in range(depth)]
        self.own_loss = setting.compile(self.forward)

    def forward(self, ids: Tensor) -> Tensor:
        x = embedding(ids[:, :-1], self.outer["wte"]) + self.outer["wpe"][: ids.shape[1] - 1]
        width = x.shape[-1:]
        for w in self.weights:
            qkv = (layer_norm(x, width, w["ln_1"]) @ w["attn.c_attn"]).chunk(3, -1)
            q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in qkv)
            mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + mixed.transpose(1, 2).flatten(2) @ w["attn.c_proj"]
            x = x + gelu(layer_norm(x, width, w["ln_2"]) @ w["mlp.c_fc"]) @ w["mlp.c_proj"]
        x = layer_norm(x, width, self.outer["ln_f"])
        return nll_loss(log_probabilities(x, self.outer["wte"]), ids[:, 1:].flatten())

    def loss(self, step: int, ids: Tensor) -> Tensor:
        with self.setting.autocast():
            return self.own_loss(ids)

"""A decoder like Llama or Qwen3 in PyTorch, as functions of its weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import embedding, linear, rms_norm, scaled_dot_product_attention, silu

from benches.harness.case import WEIGHTS, Case, Sizes, layer_of, stored_shapes

Weights = dict[str, Tensor]
Angles = tuple[Tensor, Tensor]


class Task(Protocol):
    trained: Weights

    def loss(self, step: int, ids: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Setting:
    case: Case
    device: torch.device
    dtype: torch.dtype  # Of the matmuls, and of frozen weights.
    compiled: bool

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False) if self.compiled else function

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def read(self, folder: Path, name: str, dtype: torch.dtype | None) -> Tensor:
        # Mapped anew for each tensor, so that the file's pages do not add to the peak.
        with safe_open(folder / WEIGHTS, framework="pt") as file:
            stored = file.get_tensor(name)
            return stored.to(self.device, dtype or stored.dtype, copy=dtype is not None)

    def trainable(self, folder: Path, wanted: Callable[[str], bool] = bool) -> Weights:
        names = filter(wanted, stored_shapes(folder))
        return {name: self.read(folder, name, torch.float32).requires_grad_() for name in names}


def under(weights: Weights, prefix: str) -> Weights:
    """The weights whose names start with `prefix`, without that prefix or a final `.weight`."""
    return {
        name.removeprefix(prefix).removesuffix(".weight"): weight
        for name, weight in weights.items()
        if name.startswith(prefix)
    }


def rotate(x: Tensor, angles: Angles) -> Tensor:
    (low, high), (cos, sin) = x.chunk(2, -1), angles
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class Layers:
    """Activations are [rows, positions, width], or [rows, positions, heads, head size]."""

    def __init__(self, setting: Setting, sizes: Sizes, positions: int) -> None:
        self.sizes, self.dtype = sizes, setting.dtype
        inv_freq = 1 / sizes.rope_base ** (torch.arange(0, sizes.head, 2) / sizes.head)
        angles = (torch.arange(positions)[:, None, None] * inv_freq).to(setting.device)
        self.cos, self.sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)

    def angles(self, positions: Tensor | slice) -> Angles:
        return self.cos[positions], self.sin[positions]

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        """Rounded once here, rather than by each matmul that reads it."""
        return rms_norm(x, weight.shape, weight.to(x.dtype), self.sizes.eps).to(self.dtype)

    def project(self, w: Weights, name: str, x: Tensor, angles: Angles | None = None) -> Tensor:
        x = linear(x, w[f"self_attn.{name}_proj"]).unflatten(-1, (-1, self.sizes.head))
        if f"self_attn.{name}_norm" in w:
            x = self.norm(x, w[f"self_attn.{name}_norm"])
        return x if angles is None else rotate(x, angles)

    def bias(self, visible: Tensor) -> Tensor:
        """Turns [..., queries, keys] into the mask that `attend` takes."""
        bias = torch.where(visible, 0.0, -torch.inf).to(self.dtype)
        return torch.cat([bias] * (self.sizes.heads // self.sizes.kv_heads), -2).unsqueeze(-3)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        """Causal, unless there is a bias."""
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if bias is None:
            mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            # Not every fused kernel takes a mask and grouped heads, so a group becomes one head.
            grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
            mixed = scaled_dot_product_attention(grouped, k, v, bias).reshape(q.shape)
        return mixed.transpose(1, 2).flatten(2)

    def finish(self, w: Weights, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + linear(mixed, w["self_attn.o_proj"])
        u = self.norm(x, w["post_attention_layernorm"])
        inner = silu(linear(u, w["mlp.gate_proj"])) * linear(u, w["mlp.up_proj"])
        return x + linear(inner, w["mlp.down_proj"])

    def causal(self, w: Weights, x: Tensor, first: int = 0) -> Tensor:
        """A layer's outputs from position `first` on."""
        u, length, bias = self.norm(x, w["input_layernorm"]), x.shape[1], None
        k, v = self.project(w, "k", u, self.angles(slice(length))), self.project(w, "v", u)
        if first:
            positions = torch.arange(length, device=x.device)
            bias = self.bias(positions <= positions[first:, None])[None]
            x, u = x[:, first:], u[:, first:].contiguous()
        q = self.project(w, "q", u, self.angles(slice(first, length)))
        return self.finish(w, x, self.attend(q, k, v, bias))


class Target:
    """The frozen model, with only the layers that a step runs. It needs no autocast."""

    def __init__(self, setting: Setting) -> None:
        folder, depth = setting.case.target, setting.case.target_depth()
        names = [name for name in stored_shapes(folder) if layer_of(name) in (None, *range(depth))]
        # An embedding that is not also the head is only looked up, so it stays as it is stored.
        looked_up = "model.embed_tokens.weight" if "lm_head.weight" in names else None
        weights = {
            name: setting.read(folder, name, None if name == looked_up else setting.dtype)
            for name in names
        }
        self.embedding = weights["model.embed_tokens.weight"]
        self.final_norm = weights["model.norm.weight"]
        self.head = weights.get("lm_head.weight", self.embedding)
        self.weights = [under(weights, f"model.layers.{index}.") for index in range(depth)]
        self.layers = Layers(setting, Sizes.of(folder), setting.case.length)
        # One layer is compiled for all of them, which takes a fraction of the time.
        self.layer = setting.compile(self.layers.causal)

    def embed(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.embedding).float()

    @torch.no_grad()
    def final_states(self, ids: Tensor, first: int) -> Tensor:
        x = embedding(ids, self.embedding).to(self.layers.dtype)
        for w in self.weights[:-1]:
            x = self.layer(w, x)
        return self.layers.norm(self.layer(self.weights[-1], x, first), self.final_norm)

    @torch.no_grad()
    def features(self, ids: Tensor, layer_ids: Iterable[int]) -> Tensor:
        x, outputs = embedding(ids, self.embedding).to(self.layers.dtype), []
        for index, w in enumerate(self.weights):
            x = self.layer(w, x)
            if index in layer_ids:
                outputs.append(x)
        return torch.cat(outputs, -1)

    @torch.no_grad()
    def features_and_states(
        self, ids: Tensor, layer_ids: Iterable[int], first: int
    ) -> tuple[Tensor, Tensor]:
        """`features` and `final_states` in one pass. `layer_ids` cannot include the last layer."""
        x, outputs = embedding(ids, self.embedding).to(self.layers.dtype), {}
        for index, w in enumerate(self.weights[:-1]):
            x = self.layer(w, x)
            if index in layer_ids:
                outputs[index] = x
        states = self.layers.norm(self.layer(self.weights[-1], x, first), self.final_norm)
        return torch.cat([outputs[index] for index in layer_ids], -1), states


def log_probabilities(states: Tensor, head: Tensor) -> Tensor:
    """As [predictions, vocabulary], in f32."""
    return linear(states.flatten(0, -2), head).log_softmax(-1, dtype=torch.float32)

"""Fractus's loss in PyTorch, with attention in sub-blocks and tokens grouped by expert."""

import math
from fractions import Fraction

import torch
from torch import Tensor
from torch.nn.functional import elu, embedding, gelu, layer_norm, nll_loss, normalize, pad

from benches.baselines.layers import Setting, Weights, log_probabilities, under
from benches.harness.files import read_json

SUB_BLOCK = 64
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
STEP = 0.1
DAMPING = 0.01
SHARPNESS = 4.0
EXPERT = [f"moe.{name}{half}" for half in "12" for name in ("V", "scale", "U", "b")]
UNUSED = ("confidence_head", "salience_head")

# The attention's sums: [rows, heads, d, d] and [rows, heads, d].
State = tuple[Tensor, Tensor]


def expert_directions(experts: int) -> Tensor:
    orders = range(1, 2 * experts + 1)
    farey = sorted({Fraction(above, below) for below in orders for above in range(below + 1)})
    angles = torch.tensor([math.tau * farey[e * len(farey) // experts] for e in range(experts)])
    return torch.stack([angles.cos(), angles.sin()])


def norm(w: Weights, name: str, h: Tensor) -> Tensor:
    return layer_norm(h, h.shape[-1:], w[name], w[f"{name}.bias"])


def expert(u: Tensor, *weights: Tensor) -> Tensor:
    """One expert, or a batch of them, from the tensors that EXPERT names."""

    def half(x: Tensor, down: Tensor, scale: Tensor, up: Tensor, bias: Tensor) -> Tensor:
        addmm = torch.addmm if x.dim() == 2 else torch.baddbmm
        return addmm(bias.unsqueeze(-2), x @ down * scale, up.mT)

    return half(gelu(half(u, *weights[:4]), approximate="tanh"), *weights[4:])


def experts_by_row(w: Weights, u: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    rows, _, top = chosen.shape
    weights = [w[name].index_select(0, chosen.flatten()) for name in EXPERT]
    outputs = expert(u.repeat_interleave(top, 0), *weights).unflatten(0, (rows, top))
    return (outputs * gates.view(rows, top, 1, 1)).sum(1)


def experts_by_token(w: Weights, u: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    """Not compiled, since the sizes of the groups change at every step."""
    order = chosen.flatten().argsort()
    counts = chosen.flatten().bincount(minlength=len(w["moe.b1"])).tolist()
    tokens, flat = order // chosen.shape[-1], u.flatten(0, 1)
    groups = flat.index_select(0, tokens).split(counts)
    each = zip(groups, *(w[name].unbind() for name in EXPERT), strict=True)
    outputs = torch.cat([expert(group, *weights) for group, *weights in each if len(group)])
    weighted = outputs * gates.flatten()[order, None]
    return weighted.new_zeros(flat.shape).index_add(0, tokens, weighted).view(u.shape)


class Fractus:
    def __init__(self, setting: Setting) -> None:
        self.setting, case, device = setting, setting.case, setting.device
        self.config = config = read_json(case.initial / "config.json")
        self.trained = setting.trainable(case.initial, lambda name: not name.startswith(UNUSED))
        self.weights = [under(self.trained, f"blocks.{i}.") for i in range(config["n_layers"])]
        width, heads, head = config["d_model"], config["n_heads"], config["d_head"]

        self.offsets = GOLDEN_RATIO ** (-2.0 * torch.arange(config["n_levels"], device=device))
        self.directions = expert_directions(config["n_experts"]).to(device)
        oscillators = config["n_oscillators"]
        self.spread = math.tau / oscillators * torch.arange(oscillators, device=device)
        self.probe = torch.full((width,), 1 / width, device=device)
        if config["router_input"] == "alternating":
            self.probe = (0.5 - torch.arange(width, device=device) % 2) / math.sqrt(width)

        sums = torch.zeros(case.batch, heads, head, head, device=device)
        self.states = [(sums, sums[..., 0].clone())] * len(self.weights)
        self.thought = torch.zeros(case.batch, 1, width, device=device)
        self.by_row = config["routing"] == "last"
        # One block is compiled for all of them, which takes a fraction of the time.
        self.block, self.head_loss = setting.compile(self.mix), setting.compile(self.score)

    def attention(self, w: Weights, h: Tensor, state: State) -> tuple[Tensor, State]:
        """Inside, the axes are [rows, heads, levels, sub-blocks, positions, d]."""
        (rows, length, width), dtype = h.shape, self.setting.dtype
        x = norm(w, "norm_attn", h).flatten(0, 1).to(dtype)
        shape = (rows, 1, -1, math.gcd(length, SUB_BLOCK), *state[1].shape[1:])
        q, k, v = (
            torch.addmm(bias, x, matrix).view(shape).movedim(4, 1).contiguous()
            for matrix, bias in zip(w["attn.w_qkv"].unbind(), w["attn.b_qkv"].unbind(), strict=True)
        )
        q, k = (elu(part + self.offsets.view(-1, 1, 1, 1).to(dtype)) + 1 for part in (q, k))
        added = (k.mT @ v).float(), k.sum(-2, dtype=torch.float32)
        sums, totals = (
            new.cumsum(3) + old[:, :, None, None] for new, old in zip(added, state, strict=True)
        )
        scores = (q @ k.mT).tril()
        above = scores @ v + q @ (sums - added[0])
        below = scores.sum(-1, keepdim=True) + q @ (totals - added[1])[..., None]
        levels = w["attn.level_logits"].softmax(0).view(-1, 1, 1, 1)
        mixed = (above * (levels / below)).sum(2).movedim(1, 3).reshape(-1, width)
        decay = self.config["carry_decay"]
        sums, totals = (decay * part.detach()[:, :, :, -1].mean(2) for part in (sums, totals))
        return torch.addmm(w["attn.b_out"], mixed, w["attn.w_out"]).view(h.shape), (sums, totals)

    def gates(self, w: Weights, h: Tensor) -> Tensor:
        factor = w["kuramoto.coupling_u"]
        coupling = factor * w["kuramoto.coupling_lambda"] @ factor.T

        def slope(theta: Tensor) -> Tensor:
            sin, cos = theta.sin(), theta.cos()
            pull = cos * (sin @ coupling) - sin * (cos @ coupling)
            return w["kuramoto.omega"] - DAMPING * theta + pull

        signal = norm(w, "norm_kur", h) @ self.probe
        theta = (math.tau * signal[..., None] + self.spread) % math.tau
        first = slope(theta)
        second = slope(theta + STEP / 2 * first)
        third = slope(theta + STEP / 2 * second)
        theta = theta + STEP / 6 * (first + 2 * (second + third) + slope(theta + STEP * third))
        mean = normalize(torch.stack([theta.cos().sum(-1), theta.sin().sum(-1)], -1), dim=-1)
        return (mean @ self.directions * (SHARPNESS / self.config["gate_temperature"])).softmax(-1)

    def mix(
        self, w: Weights, h: Tensor, state: State
    ) -> tuple[Tensor, State, Tensor, list[Tensor] | None]:
        """A block and its balance loss. With routing by token, the caller runs the experts."""
        mixed, state = self.attention(w, h, state)
        h = h + mixed
        # The gates of neighbouring experts would tie in bf16.
        with torch.autocast(h.device.type, enabled=False):
            gates = self.gates(w, h[:, -1:] if self.by_row else h)
        experts = gates.shape[-1]
        balance = experts * (gates.mean((0, 1)) - 1 / experts).square().sum()
        best, chosen = gates.topk(self.config["top_k"])
        u = norm(w, "norm_moe", h).to(self.setting.dtype)
        routed = [u, chosen, best / best.sum(-1, keepdim=True)]
        if self.by_row:
            return h + experts_by_row(w, *routed), state, balance, None
        return h, state, balance, routed

    def score(self, h: Tensor, labels: Tensor) -> Tensor:
        return nll_loss(log_probabilities(h, self.trained["observe.weight"]), labels.flatten())

    def loss(self, step: int, ids: Tensor) -> Tensor:
        terms, balances = self.setting.case.losses, []
        h = embedding(ids[:, :-1], self.trained["observe.weight"])
        h = h + pad(self.thought, (0, 0, 0, h.shape[1] - 1))
        with self.setting.autocast():
            for index, w in enumerate(self.weights):
                h, self.states[index], balance, routed = self.block(w, h, self.states[index])
                if routed:
                    h = h + experts_by_token(w, *routed)
                balances.append(balance)
            tokens = self.head_loss(h, ids[:, 1:])
        self.thought = h.detach()[:, -1:].clone()
        return terms["cross_entropy"] * tokens + terms["load_balance"] * torch.stack(balances).sum()

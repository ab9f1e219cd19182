"""The training workloads, each as its tables of a recipe and the shape of its data."""

from dataclasses import dataclass, field, replace

from benches.harness.files import Table

SHAPES = ("usual", "other")
DRAFTS = ("eagle_lite", "eagle3", "dflash", "dspark")


@dataclass(frozen=True)
class Workload:
    tables: dict[str, Table]
    batch: int
    length: int
    # The labelled tokens that end each row. Without it, the data is a token stream.
    answer: int | None = None
    # The config of a target with random weights. Without it, any target is SmolLM2.
    target: Table = field(default_factory=dict)
    steps: int = 5
    precision: str = "f32"
    # The length to which the plain PyTorch loop pads, for a workload that has that side.
    padded: int | None = None

    def shaped(self, batch: int, length: int, answer: int | None = None) -> "Workload":
        return replace(self, batch=batch, length=length, answer=answer)

    def sized(self, **model: object) -> "Workload":
        return self.having({"model": self.tables["model"] | model})

    def having(self, tables: dict[str, Table]) -> "Workload":
        return replace(self, tables=self.tables | tables)

    def in_precision(self, precision: str) -> "Workload":
        """In bf16 drafts get a lower learning rate, or even eager and compiled PyTorch disagree."""
        is_draft = self.tables["model"]["kind"] in DRAFTS
        lower_lr = adamw(1e-5) if is_draft and precision == "bf16" else {}
        return replace(self.having(lower_lr), precision=precision)

    def describe(self) -> str:
        partly = self.answer is not None and self.answer < self.length - 1
        return f"{self.batch} × {self.length}" + (f", {self.answer} labelled" if partly else "")


def decoder(
    vocab: int, width: int, mlp: int, layers: int, heads: int, kv_heads: int, head: int
) -> Table:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e8,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


def voxtral_decoder(layers: int) -> Table:
    """Voxtral-Mini-3B's text decoder, with only as many layers as the draft keeps."""
    return decoder(131_072, 3072, 8192, layers, 32, 8, 128)


QWEN3_4B = decoder(151_936, 2560, 9728, 36, 32, 8, 128) | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


def adamw(lr: float, decay: float = 0.01) -> dict[str, Table]:
    return {"optimizer.adamw": {"lr": lr, "betas": [0.9, 0.95], "weight_decay": decay}}


def pruned(*layers: int) -> dict[str, Table]:
    model = {"kind": "pretrained", "trainable": ["layers.*"]}
    return {"model": model, "prune": {"keep_layers": layers}, **adamw(1e-4)}


def fractus(width: int, layers: int, experts: int, expert_width: int, rank: int) -> Table:
    return {
        "kind": "fractus",
        "d_model": width,
        "n_layers": layers,
        "n_heads": width // 64,
        "n_experts": experts,
        "expert_d_ff": expert_width,
        "siren_rank": rank,
    }


def losses(**weights: float) -> dict[str, Table]:
    return {f"loss.{name}": {"weight": weight} for name, weight in weights.items()}


DISTILL = Workload(pruned(0, 10, 20, 29), batch=2, length=384, answer=383)
DISTILL_KL = DISTILL.having(losses(kl=1.0, cross_entropy=0.5)).shaped(3, 128, 96)
VOXTRAL = Workload(pruned(0, 1), 2, 387, answer=24, target=voxtral_decoder(2), steps=4)
IVME = Workload(
    {
        "model": {
            "kind": "llama",
            "vocab_size": 16384,
            "hidden_size": 384,
            "intermediate_size": 1024,
            "num_hidden_layers": 10,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
        },
        "optimizer.muon": {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.1},
        **adamw(3e-4, decay=0.1),
        "train.ema": {"decay": 0.999},
    },
    batch=2,
    length=1024,
    steps=4,
)
NANOGPT = Workload(
    {
        "model": {
            "kind": "gpt2",
            "vocab_size": 65,
            "n_layer": 4,
            "n_head": 4,
            "n_embd": 128,
            "n_positions": 64,
            "activation_function": "gelu",
            "bias": False,
        },
        **adamw(1e-3, decay=0.1),
    },
    batch=12,
    length=64,
    steps=60,
)
EAGLE_LITE = Workload(
    {
        "model": {"kind": "eagle_lite", "chain": 4, "anchors": 48, "window": 8, "window_rank": 32},
        **losses(cross_entropy=1.0, feature=0.5),
        **adamw(1e-3),
    },
    batch=2,
    length=160,
    answer=96,
)
# The model of recipes/smollm_eagle3.toml.
EAGLE3 = Workload(
    {
        "model": {
            "kind": "eagle3",
            "depth": 4,
            "depth_decay": 0.8,
            "draft_vocab_size": 4096,
            "head_from_target": True,
            "fc_norm": True,
            "target_layers": [1, 14, 26],
        },
        **losses(kl=1.0),
        **adamw(1e-3),
    },
    batch=2,
    length=160,
    answer=96,
)
DFLASH = Workload(
    {
        "model": {
            "kind": "dflash",
            "num_hidden_layers": 2,
            "block_size": 8,
            "anchors": 24,
            "slot_decay_gamma": 4.0,
            "target_layers": [1, 14, 27],
        },
        **adamw(1e-3),
    },
    batch=2,
    length=160,
    answer=96,
)
DSPARK = DFLASH.sized(kind="dspark", block_size=7, markov_rank=256).having(
    losses(cross_entropy=0.1, total_variation=1.8, confidence=1.0)
)
# The settings of recipes/fractus_1b.toml, without the second pass of scheduled sampling.
FRACTUS_1B = Workload(
    {
        "model": fractus(1280, 16, 128, 2048, 64) | {"vocab_size": 50257, "routing": "last"},
        **losses(cross_entropy=1.0, load_balance=0.02),
        "optimizer.sgd": {"lr": 7e-4, "momentum": 0.9},
    },
    batch=4,
    length=128,
)
# This changes the router: in the published one, rounding errors pick the experts, so no two
# programs agree to f32 precision.
FRACTUS = FRACTUS_1B.sized(
    **fractus(512, 6, 32, 1024, 32),
    vocab_size=16384,
    routing="token",
    router_input="alternating",
    embedding_std=0.05,
).shaped(8, 128)
VOXTRAL_4 = replace(VOXTRAL.having(pruned(0, 1, 2, 3)), target=voxtral_decoder(4), padded=512)
DFLASH_4B = replace(DFLASH, target=QWEN3_4B).sized(
    num_hidden_layers=5,
    block_size=16,
    anchors=512,
    slot_decay_gamma=7.0,
    target_layers=[1, 9, 17, 25, 33],
)

# For each device and name, a workload in each of SHAPES.
TRAINING: dict[str, dict[str, tuple[Workload, ...]]] = {
    "cpu": {
        "distill": (DISTILL, DISTILL.having(pruned(0, 15, 29)).shaped(7, 131, 77)),
        "distill-kl": (DISTILL_KL, DISTILL_KL.shaped(1, 419, 200)),
        "voxtral": (VOXTRAL, VOXTRAL.shaped(1, 771, 53)),
        "ivme": (IVME, IVME.shaped(5, 200)),
        "nanogpt": (NANOGPT, NANOGPT.sized(n_embd=192, n_head=6, n_positions=100).shaped(5, 100)),
        "eagle-lite": (EAGLE_LITE, EAGLE_LITE.sized(chain=16, anchors=9).shaped(3, 111, 70)),
        "eagle3": (EAGLE3, EAGLE3.sized(depth=7, draft_vocab_size=6000).shaped(3, 111, 107)),
        "dflash": (DFLASH, DFLASH.sized(block_size=16, anchors=27).shaped(1, 333, 250)),
        "dspark": (DSPARK, DSPARK.sized(block_size=16, anchors=27).shaped(1, 333, 250)),
        "fractus": (FRACTUS, FRACTUS.sized(n_experts=16, routing="last").shaped(5, 192)),
    },
    "cuda": {
        name: tuple(replace(workload, steps=12) for workload in shapes)
        for name, shapes in {
            "gpu-voxtral": (VOXTRAL_4, replace(VOXTRAL_4, padded=1024).shaped(5, 771, 53)),
            "gpu-ivme": (IVME.shaped(128, 1024), IVME.shaped(200, 328)),
            "gpu-dflash": (
                DFLASH_4B.shaped(1, 3072, 2048),
                DFLASH_4B.sized(block_size=8, anchors=192).shaped(5, 1000, 700),
            ),
            "gpu-fractus": (FRACTUS_1B, FRACTUS_1B.shaped(10, 192)),
        }.items()
    },
}

TINY_MODELS: dict[str, Table] = {
    "pretrained": {},
    "llama": {"vocab_size": 512, "hidden_size": 96, "num_hidden_layers": 2},
    "gpt2": {"n_layer": 2},
    "eagle_lite": {"anchors": 6},
    "eagle3": {"draft_vocab_size": 200, "target_layers": [0, 1, 2]},
    "dflash": {"num_hidden_layers": 2, "anchors": 6, "target_layers": [0, 2]},
    "dspark": {"num_hidden_layers": 2, "anchors": 6, "target_layers": [0, 2], "markov_rank": 8},
    "fractus": fractus(128, 2, 8, 96, 8) | {"vocab_size": 512},
}


def tiny(workload: Workload) -> Workload:
    """The same code paths in seconds, and with no download."""
    kind = workload.tables["model"]["kind"]
    small = workload.sized(**TINY_MODELS[kind]).shaped(2, 40, workload.answer and 24)
    family = {
        key: workload.target[key] for key in ("model_type", "architectures") if workload.target
    }
    tied = {"tie_word_embeddings": workload.target.get("tie_word_embeddings", True)}
    target = decoder(512, 64, 160, 4, 4, 2, 32) | family | tied
    if kind == "pretrained" and not workload.padded:
        small = small.having({"prune": {"keep_layers": [0, 3]}})
    return replace(small, target=target, steps=4, padded=workload.padded and 48)

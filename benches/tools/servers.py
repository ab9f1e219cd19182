"""Train drafts, serve each in llama.cpp and in vLLM, and print their acceptance beside runner's.

LLAMA_SERVER names a `llama-server`, and VLLM a `vllm`. Without one of them, that server is left
out. Both listen on loopback only. Exits 1 if an acceptance length is more than 5% from runner's.
"""

import argparse
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benches.harness.console import parse_with_runner, print_table, progress
from benches.harness.files import ROOT, Table
from benches.harness.process import Command, run_child, smollm2

TOLERANCE = 0.05
DRAFT_TOKENS = 3
NEW_TOKENS = 64
START_SECONDS = 900
# The quickstart's held-out prompts.
PROMPTS = (ROOT / "recipes/data/email_prompts.jsonl").read_bytes().splitlines(keepends=True)[-32:]

# For each kind: how it differs from the quickstart, and what llama.cpp and vLLM call it.
KINDS = {
    "eagle3": (["model.fc_norm=false"], "draft-eagle3", "eagle3"),
    "dflash": (
        [
            "model={kind='dflash',num_hidden_layers=1,anchors=48,target_layers=[1,14,26]}",
            f"model.block_size={DRAFT_TOKENS + 1}",
        ],
        "draft-dflash",
        "dflash",
    ),
    "dspark": (
        [
            "model={kind='dspark',num_hidden_layers=1,anchors=48,target_layers=[1,14,26]}",
            f"model={{block_size={DRAFT_TOKENS},sliding_window=32}}",
            "loss.confidence={}",
        ],
        "draft-dspark",
        "dspark",
    ),
    "pruned": (
        [
            "model={kind='pretrained',trainable=['layers.*'],draft_vocab_size=49152}",
            "prune.keep_layers=[0,29]",
            "loss={kl=false,cross_entropy={}}",
            "optimizer.muon=false",
        ],
        "draft-simple",
        "draft_model",
    ),
}


@contextmanager
def serving(command: Command, log: Path) -> Iterator[str]:
    """Start a server on a free port, and give its address once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as out, subprocess.Popen(words, stdout=out, stderr=out) as child:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(address):
                if child.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{words[0]} did not start: see {log}")
                time.sleep(0.5)
            yield address
        finally:
            child.terminate()


def is_healthy(address: str) -> bool:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/health")
    except OSError:
        return False
    return True


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.folder: Path = args.folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "prompts.jsonl").write_bytes(b"".join(PROMPTS[-args.limit :]))

    def runner(self, *words: str | int | Path) -> str:
        return run_child([self.args.runner, *words], self.folder).stdout

    def train(self, kind: str) -> Path:
        settings = [f"target.source={smollm2()}", "eval=false", f"train.steps={self.args.steps}"]
        flags = [f"--set={setting}" for setting in [*settings, *KINDS[kind][0]]]
        self.runner(ROOT / "recipes/quickstart.toml", *flags, "--out", self.folder / kind)
        return self.folder / kind

    def gguf(self, model: Path, name: str) -> Path:
        path = self.folder / f"{name}.{self.args.dtype}.gguf"
        if not path.exists():
            self.runner("export", model, "--format=gguf", "--dtype", self.args.dtype, "--out", path)
        return path

    def measure(self, *words: str | int | Path) -> Table:
        flags: Command = ["--prompts", self.folder / "prompts.jsonl", "--json"]
        row: Table
        [row] = json.loads(self.runner("eval", *words, *flags, "--max-new-tokens", NEW_TOKENS))
        return row

    def in_llama_cpp(self, program: str, run: Path) -> Table:
        plain: Command = [program, "-m", self.gguf(smollm2(), "target"), "-t", self.args.threads]
        plain = [*plain, "-c", 1024, "-np", 1, "--metrics"]
        drafted = [*plain, "-md", self.gguf(run, run.name), "--spec-type", KINDS[run.name][1]]
        drafted += ["--spec-draft-n-max", DRAFT_TOKENS, "--spec-draft-p-min", 0]
        with ExitStack() as servers:
            baseline = servers.enter_context(serving(plain, self.folder / "baseline.log"))
            server = servers.enter_context(serving(drafted, self.folder / "llama.log"))
            return self.measure("--server", server, "--baseline", baseline)

    def in_vllm(self, program: str, run: Path) -> Table:
        draft = {"method": KINDS[run.name][2], "model": str(run / "model")}
        config = json.dumps(draft | {"num_speculative_tokens": DRAFT_TOKENS})
        command: Command = [program, "serve", smollm2(), "--speculative-config", config]
        command = [*command, "--enforce-eager", "--max-model-len=256"]
        # In bf16 the target would write other answers, which adds the noise of other prompts.
        command.append("--dtype=float32")
        with serving(command, self.folder / "vllm.log") as server:
            return self.measure("--server", server, "--concurrency", self.args.concurrency)


def with_error(row: Table, name: str) -> str:
    known = (row[key] for key in (name, f"{name}_error") if row[key] is not None)
    return " ± ".join(f"{value:.3f}" for value in known)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the drafts, which a second run reuses")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--steps", type=int, default=120, help="training steps; default: 120")
    parser.add_argument("--limit", type=int, default=24, help="prompts, up to 32; default: 24")
    parser.add_argument("--dtype", default="f16", help="the GGUF files' dtype; default: f16")
    parser.add_argument("--concurrency", type=int, default=8, help="requests to vLLM; default: 8")
    bench = Bench(parse_with_runner(parser))
    servers = [("llama.cpp", "LLAMA_SERVER", bench.in_llama_cpp), ("vLLM", "VLLM", bench.in_vllm)]
    for name, variable, _ in servers:
        if not os.environ.get(variable):
            progress(f"{name} is left out, since {variable} is not set")
    table, agree = [], True
    for kind in bench.args.kinds:
        run = bench.train(kind)
        ours = bench.measure(smollm2(), "--draft", run, "--draft-tokens", DRAFT_TOKENS)
        rows = {"runner": ours}
        for name, variable, measure in servers:
            if program := os.environ.get(variable):
                rows[name] = measure(program, run)
        for name, row in rows.items():
            gap = row["acceptance_length"] / ours["acceptance_length"] - 1
            agree &= abs(gap) <= TOLERANCE
            cells = [
                with_error(row, "acceptance_length"),
                f"{gap:+.1%}",
                with_error(row, "speedup"),
            ]
            table.append([kind, name, *cells])
            progress(", ".join(table[-1]))
    print_table(["Draft", "In", "Acceptance length", "Against runner", "Speed-up"], table, labels=2)
    if not agree:
        raise SystemExit("an acceptance length is more than 5% from runner's")


if __name__ == "__main__":
    main()

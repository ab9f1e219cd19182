"""Follow pages of the manual word for word, and write their commands' real output into them.

Each page starts in an empty folder, with an empty runner cache. A TOML block whose first line is
`# NAME.toml` is written to that file. A shell block after `<!-- run -->` is run, each command in
a shell of its own. If the next block under the same heading is a `text` block, the commands'
standard output replaces its content. A marker takes options, as in `<!-- run stderr last=8 -->`:

  stderr           Show standard error too, where runner writes its progress.
  from=REGEX       Show the output from the first line that matches.
  omit=REGEX       Leave out the lines that match.
  first=N, last=N  Show only so many lines from the start, from the end, or from both.
  exit=N           Expect this exit code instead of 0.
  interrupt=REGEX  Press Ctrl-C at the first line that matches.
  no-test          Keep tests/cli/docs.rs from running the block on its stand-in models.

A block after `<!-- test -->` is run by that test alone.
"""

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from benches.harness.console import RELEASE_BUILD

BLOCK = re.compile(
    r"^(?:<!-- run(?P<options>(?: .*)?) -->\n)?```(?P<language>\w*)\n(?P<text>(?:.*\n)*?)```$",
    re.MULTILINE,
)
RECIPE_NAME = re.compile(r"# (\S+\.toml)\n")
DOWNLOAD = re.compile(r"curl (?:.* )?-o (\S+)")
OPTIONS = {"stderr", "from", "omit", "first", "last", "exit", "interrupt", "no-test"}
POLL_SECONDS = 0.02

Options = dict[str, str]


def parse_options(marker: str) -> Options:
    pairs = (word.partition("=") for word in shlex.split(marker))
    options = {name: value for name, _, value in pairs}
    if unknown := options.keys() - OPTIONS:
        raise SystemExit(f"<!-- run{marker} --> has unknown options: {', '.join(sorted(unknown))}")
    return options


def commands_in(block: str) -> list[str]:
    lines = block.replace("\\\n", "").splitlines()
    return [line for line in lines if line.strip() and not line.startswith("#")]


def excerpt(output: str, options: Options) -> str:
    """The lines that the options choose, with `...` where lines are cut off."""
    lines = [line.rstrip() for line in output.splitlines()]
    if "omit" in options:
        lines = [line for line in lines if not re.search(options["omit"], line)]
    if "from" in options:
        starts = [index for index, line in enumerate(lines) if re.search(options["from"], line)]
        if not starts:
            raise SystemExit(f"{output}\nno line matches from={options['from']}")
        if starts[0] > 0:
            lines = ["...", *lines[starts[0] :]]
    first, last = (int(options.get(name, 0)) for name in ("first", "last"))
    if 0 < first + last < len(lines):
        lines = [*lines[:first], "...", *lines[len(lines) - last :]]
    return "".join(f"{line}\n" for line in lines)


def interrupt(child: subprocess.Popen[bytes], log: Path, pattern: str) -> None:
    """Send SIGINT, as Ctrl-C does, once a line of the log matches."""
    while child.poll() is None:
        if re.search(pattern, log.read_text(errors="replace"), re.MULTILINE):
            child.send_signal(signal.SIGINT)
            return
        time.sleep(POLL_SECONDS)
    raise SystemExit(f"{log.read_text()}\nthe command ended before a line matched {pattern}")


@dataclass(frozen=True)
class Reader:
    """Someone who has installed runner, and types commands in a folder of their own."""

    runner: Path
    scratch: Path
    data: Path | None

    @property
    def folder(self) -> Path:
        return self.scratch / "project"

    def install(self) -> None:
        self.folder.mkdir()
        (self.scratch / "bin").mkdir()
        (self.scratch / "bin/runner").symlink_to(self.runner)

    def copy_download(self, command: str) -> bool:
        """Take the file of `curl -o FILE` from the data folder, and say whether it was there."""
        download = DOWNLOAD.match(command)
        if self.data is None or download is None:
            return False
        name = download[1]
        target = self.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        copies = [path for path in self.data.rglob(name) if path.is_file()]
        if len(copies) > 1:
            raise SystemExit(f"{self.data} has {len(copies)} files named {name}")
        if copies:
            shutil.copyfile(copies[0], target)
            return True
        unpacked = self.data / name.removesuffix(".tar.gz")
        if name.endswith(".tar.gz") and unpacked.is_dir():
            with tarfile.open(target, "w:gz", compresslevel=1) as archive:
                archive.add(unpacked, arcname=unpacked.name)
            return True
        return False

    def start(self, command: str, stdout: IO[str], stderr: IO[str]) -> subprocess.Popen[bytes]:
        env = {key: value for key, value in os.environ.items() if not key.startswith("RUNNER_")}
        env["RUNNER_CACHE"] = str(self.scratch / "cache")
        env["PATH"] = f"{self.scratch / 'bin'}{os.pathsep}{env['PATH']}"
        return subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=self.folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )

    def run(self, command: str, options: Options) -> str:
        """Run one command, and give the output that the page shows."""
        if self.copy_download(command):
            return ""
        shown, hidden = self.scratch / "shown", self.scratch / "hidden"
        with shown.open("w") as stdout, hidden.open("w") as stderr:
            if "interrupt" in options:
                child = self.start(f"exec {command}", stdout, stdout)
                interrupt(child, shown, options["interrupt"])
            else:
                child = self.start(command, stdout, stdout if "stderr" in options else stderr)
            code = child.wait()
        output = shown.read_text(errors="replace")
        expected = 128 + signal.SIGINT if "interrupt" in options else int(options.get("exit", 0))
        if code != expected:
            last_words = (output + hidden.read_text(errors="replace"))[-4000:]
            raise SystemExit(f"{last_words}\n`{command}` exited with {code}, not {expected}")
        return self.without_local_paths(output)

    def without_local_paths(self, output: str) -> str:
        placeholders = {
            self.folder: "/path/to/project",
            self.scratch / "cache": "~/.cache/runner",
            self.runner: "/path/to/runner",
        }
        for path, placeholder in placeholders.items():
            output = output.replace(str(path), placeholder)
        return output.replace(f"{Path.home()}/", "~/")


def follow(page: str, reader: Reader) -> list[str]:
    """Do what the page says, and give the output of each block that is marked to be run."""
    outputs = []
    for block in BLOCK.finditer(page):
        if block["language"] == "toml" and (name := RECIPE_NAME.match(block["text"])):
            (reader.folder / name[1]).write_text(block["text"])
        if block["options"] is None:
            continue
        options = parse_options(block["options"])
        output = ""
        for command in commands_in(block["text"]):
            start = time.perf_counter()
            output += reader.run(command, options)
            print(f"{time.perf_counter() - start:7.1f} s  {command}", flush=True)
        outputs.append(excerpt(output, options))
    return outputs


def with_outputs(page: str, outputs: list[str]) -> str:
    """The page, with each output in the `text` block that follows its commands."""
    blocks = list(BLOCK.finditer(page))
    marked = [index for index, block in enumerate(blocks) if block["options"] is not None]
    if len(marked) != len(outputs):
        raise SystemExit("the page's marked blocks changed while its commands ran")
    # From the end, so that the positions of the earlier blocks stay valid.
    for index, output in reversed(list(zip(marked, outputs, strict=True))):
        if index + 1 == len(blocks):
            continue
        commands, following = blocks[index : index + 2]
        has_heading = "\n#" in page[commands.end() : following.start()]
        if following["language"] == "text" and not has_heading:
            page = page[: following.start("text")] + output + page[following.end("text") :]
    return page


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runner", type=Path, default=RELEASE_BUILD, metavar="BIN")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="take the file of a `curl -o FILE` line from anywhere under this folder, if it is "
        "there; a folder NAME stands for NAME.tar.gz",
    )
    parser.add_argument("pages", type=Path, nargs="+", metavar="PAGE")
    args = parser.parse_args()
    for path in [args.runner, *args.pages]:
        if not path.is_file():
            parser.error(f"{path} does not exist")
    if args.data is not None and not args.data.is_dir():
        parser.error(f"{args.data} is not a folder")

    for path in args.pages:
        print(path, flush=True)
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as name:
            reader = Reader(args.runner.resolve(), Path(name).resolve(), args.data)
            reader.install()
            outputs = follow(path.read_text(), reader)
        # The page is read again, since its prose may have been edited in the meantime.
        path.write_text(with_outputs(path.read_text(), outputs))
        print(f"{time.perf_counter() - start:7.1f} s  in all", flush=True)


if __name__ == "__main__":
    main()

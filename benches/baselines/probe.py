"""Print, as JSON, this machine's rate at a large matmul."""

import argparse
import json
import platform
import statistics
import time
from pathlib import Path

import torch

SECONDS = 1.0


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.is_file() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("precision", choices=["f32", "bf16"])
    parser.add_argument("threads", type=int)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    on_gpu = args.device == "cuda"
    size, repeats = (8192, 10) if on_gpu else (2048, 1)
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    left, right, out = torch.randn(3, size, size, device=args.device, dtype=dtype)

    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            torch.mm(left, right, out=out)
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    seconds()
    times = [seconds()]
    while repeats * sum(times) < SECONDS:
        times.append(seconds())
    name = torch.cuda.get_device_name() if on_gpu else processor()
    rate = 2 * size**3 / statistics.median(times)
    print(json.dumps({"name": name, "torch": torch.__version__, "flops_per_second": rate}))


if __name__ == "__main__":
    main()

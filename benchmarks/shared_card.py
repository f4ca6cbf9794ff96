"""Times attention while another kernel holds some SMs, as NCCL's do in training. Needs a Hopper GPU."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch

import undivided as ud
from undivided.cli.bench import clocks
from undivided.cli.bench.steps import Step
from undivided.jit import cache, driver
from undivided.jit.source import Source

HELD_CYCLES = 40_000_000  # longer than any row takes
HOLDING = f"""
extern "C" __global__ void hold() {{
  for (long long start = clock64(); clock64() - start < {HELD_CYCLES};) __nanosleep(1000);
}}
"""
# Batch, length, heads and head size.
SHAPES = [(2, 8192, 16, 128), (1, 8192, 8, 128), (1, 16384, 4, 128), (8, 2048, 16, 64), (1, 8192, 8, 256)]


def microseconds(step: Callable[[], object], hold: Callable[[], None]) -> float:
    times = []
    for _ in range(6):
        hold()
        times.append(clocks.device_seconds(Step(step, list), 1, torch.device("cuda")) * 1e6)
        torch.cuda.synchronize()
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held", type=int, default=16, help="SMs that the other kernel takes")
    held, sms = parser.parse_args().held, torch.cuda.get_device_properties().multi_processor_count
    stream = torch.cuda.Stream()
    cubin = cache.cubin(Source("hold", HOLDING, (), ("--gpu-architecture=sm_90",)))
    holding = driver.Launch(driver.Kernel(cubin, "hold", stream.device_index, 32, 200 << 10, starts_early=False))
    print(
        f"A fair ratio is {sms / (sms - held):.2f}.\n\n| Case | Alone, µs | Beside it, µs | Ratio |\n|---|--:|--:|--:|"
    )
    for shape in SHAPES:
        inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
        forward = partial(ud.attention, *inputs, causal=True, backend="hopper")
        out = forward()
        backward = partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)
        for name, step in {"fwd": forward, "bwd": backward}.items():
            alone = microseconds(step, lambda: None)
            beside = microseconds(step, partial(holding, held, stream.cuda_stream))
            case = "B{} S{} H{} D{} causal".format(*shape)
            print(f"| {name} {case} | {alone:.0f} | {beside:.0f} | {beside / alone:.2f} |", flush=True)


if __name__ == "__main__":
    main()

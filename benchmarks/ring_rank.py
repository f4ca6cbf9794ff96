"""Time one rank of a causal ring, with its communication left out, against an equal share of the single-device call.

From those times and the links' nominal speeds, a model gives the lengths above which the communication hides.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import undivided as ud
from undivided import distributed
from undivided.distributed._ranks import Ranks

# In GB/s, one way, for each GPU.
LINKS = {"NVLink 4": 450, "PCIe 5 x16": 64, "400 Gb/s network": 50, "100 Gb/s network": 12.5}
PASSES = ("forward", "forward + backward")


class Silent(Ranks):
    """Receives what it sends, at no cost."""

    def pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        return lambda: list(tensors)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="where to run")
    parser.add_argument("--backend", help="force a back end")
    parser.add_argument("--seq", type=int, default=131072, help="tokens in the whole sequence")
    parser.add_argument("--ranks", type=int, default=8, help="in the ring")
    parser.add_argument("--heads", type=int, default=32, help="of Q")
    parser.add_argument("--kv-heads", type=int, default=8, help="of K and V")
    parser.add_argument("--head-size", type=int, default=128, help="of all three")
    parser.add_argument("--rounds", type=int, default=2, help="timings, of which the median counts")
    args = parser.parse_args()
    if args.ranks < 2 or args.seq % (2 * args.ranks):
        parser.error(f"--ranks must be at least 2 and --seq a multiple of twice that, got {args.ranks} and {args.seq}")
    return args


def measure(args: argparse.Namespace, whole: list[Tensor], backward: bool) -> dict[str, float]:
    """Seconds for one rank's share of the work.

    A rank runs once for each rank, so that every timing lasts about as long and meets the same power limit.
    """

    def job(function: Callable[..., Tensor], tensors: list[Tensor], **options: object) -> Callable[[], None]:
        inputs, d_out = [x.detach().requires_grad_(backward) for x in tensors[:3]], tensors[3]

        def run() -> None:
            out = function(*inputs, causal=True, backend=args.backend, **options)
            if backward:
                torch.autograd.grad(out, inputs, d_out)

        return run

    def seconds(run: Callable[[], None], times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            run()
        torch.get_device_module(args.device).synchronize()
        return (time.perf_counter() - start) / args.ranks

    jobs = {"single call / ranks": (job(ud.attention, whole), 1)}
    for rank in (0, args.ranks // 2, args.ranks - 1):
        group: Any = Silent(rank, args.ranks)
        shards = [distributed.shard(x, group) for x in whole]
        jobs[f"rank {rank}"] = job(distributed.attention, shards, group=group, strategy="ring"), args.ranks
    for run, _ in jobs.values():
        seconds(run, 1)  # compiles the kernels
    rounds = [{name: seconds(*timed) for name, timed in jobs.items()} for _ in range(args.rounds)]
    return {name: statistics.median(times[name] for times in rounds) for name in jobs}


def break_even(args: argparse.Namespace, seconds: float, bytes_per_element: int, speed: float) -> float:
    """The length at which a step's work, which is quadratic in it, takes as long as its transfer, which is linear."""
    transfer = args.seq / args.ranks * 2 * args.kv_heads * args.head_size * bytes_per_element / (speed * 1e9)
    return args.seq * transfer / (seconds / args.ranks)


def main() -> None:
    args = parse_arguments()
    whole = [
        torch.randn(1, args.seq, heads, args.head_size, dtype=torch.bfloat16, device=args.device)
        for heads in (args.heads, args.kv_heads, args.kv_heads, args.heads)
    ]
    print(
        f"{args.seq:,} causal tokens over {args.ranks} ranks, {args.heads}/{args.kv_heads} heads of size "
        f"{args.head_size}, bf16, {ud.explain(*whole[:3], causal=True, backend=args.backend).backend} on "
        f"{torch.cuda.get_device_name() if args.device == 'cuda' else 'the CPU'}, torch {torch.__version__}\n"
    )
    forward, both = (measure(args, whole, backward) for backward in (False, True))
    single, *ranks = forward
    print(f"{'':20}" + "".join(f"{name:>20}{'ratio':>8}" for name in PASSES))
    for name in forward:
        cells = (f"{times[name] * 1e3:17.2f} ms{times[name] / times[single]:8.3f}" for times in (forward, both))
        print(f"{name:20}" + "".join(cells))

    # The quickest rank has the least work to hide a transfer behind. Backward adds dK and dV in float32 to K and V.
    steps = (min(forward[name] for name in ranks), 2), (min(both[name] - forward[name] for name in ranks), 2 + 4)
    print(f"\nModel: tokens above which communication hides\n{'':20}{'GB/s':>8}{'forward':>12}{'backward':>12}")
    for link, speed in LINKS.items():
        print(f"{link:20}{speed:8}" + "".join(f"{break_even(args, *step, speed):12,.0f}" for step in steps))


if __name__ == "__main__":
    main()

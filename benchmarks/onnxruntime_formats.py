"""Times `multi_head_attention` in ONNX Runtime's three input formats, beside cuDNN through PyTorch.

Prints a Markdown table in microseconds a call. A loss is the throughput that a packed format gives up against Q,K,V.
"""

import argparse
from dataclasses import replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend

from undivided.cli.bench import clocks, ours, peers
from undivided.cli.bench.cases import Case, Inputs
from undivided.cli.bench.compare import compare
from undivided.cli.bench.steps import Step
from undivided.cli.bench.suites import SHORT
from undivided.compat.onnxruntime import multi_head_attention

FORMATS = {
    "Q,K,V": lambda q, k, v: (q.flatten(2), k.flatten(2), v.flatten(2)),
    "Q,KV": lambda q, k, v: (q.flatten(2), torch.stack([k, v], dim=3)),
    "QKV": lambda q, k, v: (torch.stack([q, k, v], dim=3),),
}


def adapter(name: str, case: Case, inputs: Inputs) -> Step:
    run = partial(multi_head_attention, *FORMATS[name](*inputs[:3]), num_heads=case.heads)
    return Step(run, lambda results: [results[0].unflatten(2, (case.heads, -1))])


def measure(case: Case, device: torch.device, peer: str) -> list[str]:
    contenders = {name: partial(adapter, name) for name in FORMATS}
    contenders[peer] = partial(peers.sdpa, kernel=SDPBackend.CUDNN_ATTENTION if device.type == "cuda" else None)
    row = compare(case, contenders, device)
    if row.refusals or max(row.errors.values()) > 2 * row.errors[peer]:
        raise SystemExit(f"{case} was refused or wrong: {row.refusals or row.errors}")
    seconds = row.figures
    host = compare(case, contenders | {"direct": ours.attention}, device, clocks.host_seconds).figures
    return [
        str(case),
        *(f"{seconds[name] * 1e6:.1f}" for name in contenders),
        f"{seconds[peer] / seconds['Q,K,V']:.2f}",
        *(f"{1 - seconds['Q,K,V'] / seconds[name]:.1%}" for name in ("Q,KV", "QKV")),
        " / ".join(f"{host[name] * 1e6:.0f}" for name in (*FORMATS, "direct", peer)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help="on a CPU, the peer is PyTorch's choice")
    parser.add_argument("--batch", type=int, help="in place of each shape's own")
    parser.add_argument("--seq", type=int, help="in place of each shape's own")
    args = parser.parse_args()

    peer = "cuDNN" if args.device.type == "cuda" else "PyTorch"
    host = f"On the host: the formats / `undivided.attention` / {peer}"
    header = ["Case", *FORMATS, peer, f"Speed over {peer}", "Q,KV loses", "QKV loses", host]
    print("|", " | ".join(header), "|\n|---|" + "--:|" * (len(header) - 1))
    for case in SHORT:
        case = replace(case, batch=args.batch or case.batch, seq=args.seq or case.seq)
        print("|", " | ".join(measure(case, args.device, peer)), "|", flush=True)


if __name__ == "__main__":
    main()

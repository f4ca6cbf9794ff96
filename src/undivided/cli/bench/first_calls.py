"""What a first call costs. As in `compare`, the rows' figures are seconds."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace

import torch

from undivided.cli.bench import clocks
from undivided.cli.bench.cases import Case, draw
from undivided.cli.bench.compare import noting_refusal
from undivided.cli.bench.report import Row
from undivided.cli.bench.steps import Contender, UnavailableError

# The kernel is loaded by a length close enough to share it, and longer, so that the allocator has the memory at hand.
WARM_UP_MARGIN = 64


def new_length(case: Case, contenders: Mapping[str, Contender], device: torch.device) -> Row:
    """Host time of the first call with this length, less that of a later call."""
    row = Row(str(case))
    longer = replace(case, seq=case.seq + WARM_UP_MARGIN)
    inputs = draw(case, device)
    for name, prepare in contenders.items():
        with noting_refusal(row, name):
            step = prepare(case, inputs)
            clocks.host_seconds(prepare(longer, draw(longer, device)), 2, device)
            first, *later = (clocks.host_seconds(step, 1, device) for _ in range(1 + clocks.ROUNDS))
            row.figures[name] = first - min(later)
    return row


def new_process(case: Case, contenders: Mapping[str, Contender], device: torch.device) -> Row:
    """Each contender's first call, to its result, in a process of its own. They share a cache that starts empty."""
    row = Row(str(case))
    with tempfile.TemporaryDirectory() as cache:
        environment = {
            **os.environ,
            "UNDIVIDED_CACHE_DIR": cache,
            "TRITON_CACHE_DIR": cache,
            "CUDA_CACHE_DISABLE": "1",  # NVRTC 12.9+ keeps a cache of its own, which would hide the compilation
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        for name, prepare in contenders.items():
            with noting_refusal(row, name):
                child = subprocess.run(
                    [sys.executable, "-c", f"import {__name__} as child; child.serve()"],
                    input=pickle.dumps((prepare, case, device)),
                    env=environment,
                    capture_output=True,
                    check=False,
                )
                if child.returncode:
                    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                    raise UnavailableError(f"exit status {child.returncode}: {last_line}")
                row.figures[name] = float(child.stdout.split()[-1])
    return row


def serve() -> None:
    """The child's side of `new_process`. Drawing the inputs initialises CUDA before the clock starts."""
    prepare, case, device = pickle.load(sys.stdin.buffer)
    step = prepare(case, draw(case, device))
    clocks.synchronize(device)
    start = time.perf_counter()
    step.results()
    clocks.synchronize(device)
    print(time.perf_counter() - start)

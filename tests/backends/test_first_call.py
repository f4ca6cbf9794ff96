"""What a process's first call with a score function imports. Without `.pyc` files, SymPy alone takes seconds."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import torch
import undivided as ud
from support.fake_gpu import fake_gpu
from undivided.backends.hopper import launch

def decay(score, b, h, p, j, table):
    return score + table[h, j - p] - torch.log(1.0 + (p - j).abs())

def call(dim, needs_grad, compiles):
    ready = threading.Event()
    first_with_room, launch._READ_SECONDS = launch.first_with_room, 0.01 if compiles else 60
    launch._cubin = lambda _: b"" if not compiles or ready.wait(60) else None
    launch.first_with_room = lambda choices: ready.set() or first_with_room(choices)
    q, table = (torch.zeros(x, dtype=torch.bfloat16, requires_grad=needs_grad) for x in ((1, 800, 1, dim), (1, 9)))
    return ud.attention(q, q, q, score=ud.scores.function(decay)(table), backend="hopper")

with fake_gpu():
    launch._compilers = ThreadPoolExecutor(8)
"""
SPARED = """
    call(64, needs_grad=False, compiles=True)
    call(128, needs_grad=True, compiles=False).sum().backward()
    assert not {"sympy", "torch._dynamo", "torch._inductor"} & sys.modules.keys()
"""
OVERLAPPED = """
    out = call(128, needs_grad=True, compiles=True)
    before = set(sys.modules)
    out.backward(torch.ones_like(out))
    assert not sys.modules.keys() - before, sys.modules.keys() - before
    assert not {"torch._dynamo", "torch._inductor"} & before
"""


@pytest.mark.parametrize("steps", [SPARED, OVERLAPPED], ids=["spared", "overlapped"])
def test_autograds_imports_come_only_while_a_forward_that_needs_gradients_compiles(steps):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", SCRIPT + steps], env=environment, check=True)

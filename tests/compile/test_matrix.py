"""A slice of `make matrix`, with the Triton that is installed. test_kernels.py is the slice for NVRTC."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_a_slice_compiles_what_it_names():
    pytest.importorskip("triton")
    slice_ = "triton-installed --arch sm_103 --match ^forward_bfloat16_d64_v64_16x --jobs 1"
    command = [sys.executable, ROOT / "tools" / "matrix.py", *slice_.split()]
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^triton +(sm_\d+) +[1-9]", done.stdout, re.MULTILINE) == ["sm_103"]

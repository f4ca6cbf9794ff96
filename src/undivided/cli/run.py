"""Run a Python program in which flash_attn and xformers import Undivided's adapters."""

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path

from undivided import compat
from undivided.cli.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--flex-attention] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--flex-attention", action="store_true", help="replace PyTorch's flex_attention too")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or the module, and its own arguments")


def run(arguments: argparse.Namespace) -> int:
    """The program's exceptions pass through, and with them its exit status."""
    if not arguments.program:
        raise UsageError("name a script, or a module after -m")
    name = arguments.program[0]
    # In place of the folder of this command, the one that Python would have searched first.
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = str(Path.cwd() if arguments.is_module else Path(name).resolve().parent)
    if not (importlib.util.find_spec(name.partition(".")[0]) if arguments.is_module else Path(name).exists()):
        raise UsageError(f"there is no {'module' if arguments.is_module else 'script'} {name!r}")
    sys.argv = arguments.program
    compat.install()
    if arguments.flex_attention:
        from torch.nn.attention import flex_attention as theirs

        from undivided.compat.flex_attention import flex_attention

        theirs.flex_attention = flex_attention  # type: ignore[assignment]
    if arguments.is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(str(Path(name).absolute()), run_name="__main__")  # `__file__` must outlast a change of folder
    return 0

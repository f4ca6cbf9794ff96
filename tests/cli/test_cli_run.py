"""`undivided run`."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from torch.nn.attention import flex_attention as flex

import undivided as ud
from undivided import cli, compat

PROGRAM = """
import json, sys
import neighbour
print(json.dumps([__name__, sys.modules["__main__"].__file__, *sys.argv]))
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    """A script that imports a module beside it. It runs in this process, without the adapters."""
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setattr(compat, "install", mock.Mock())
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", [*sys.argv])
    yield tmp_path / "program.py"
    sys.modules.pop("neighbour", None)


@pytest.mark.parametrize("given", [[], ["-m", "x", "--help"], ["--", "a b", "--", "-h"]], ids=str)
@pytest.mark.parametrize("as_module", [False, True])
def test_the_program_is_main_and_gets_all_its_arguments(program, given, as_module, capsys, monkeypatch):
    monkeypatch.chdir(program.parent)  # `__file__` is absolute even so
    assert cli.main(["run", *(["-m", "program"] if as_module else [program.name]), *given]) == 0
    assert json.loads(capsys.readouterr().out) == ["__main__", str(program), str(program), *given]
    compat.install.assert_called_once()


@pytest.mark.parametrize("flags", [[], ["--flex-attention"]], ids=str)
def test_flex_attention_is_replaced_only_on_request(program, flags, capsys, monkeypatch):
    monkeypatch.setattr(flex, "flex_attention", flex.flex_attention)  # to have it back afterwards
    program.write_text("from torch.nn.attention.flex_attention import flex_attention as f; print(f.__module__)")
    assert cli.main(["run", *flags, str(program)]) == 0
    assert capsys.readouterr().out.startswith("undivided." if flags else "torch.")


def test_an_exception_passes_through(program):
    program.write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        cli.main(["run", str(program)])


@pytest.mark.parametrize(
    ("given", "message"),
    [([], "name a script"), (["absent.py"], "no script 'absent.py'"), (["-m", "absent.x"], "no module 'absent.x'")],
)
def test_a_missing_program_is_named(program, given, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", *given])
    assert message in capsys.readouterr().err
    compat.install.assert_not_called()


def test_a_script_gets_the_adapters_and_gives_its_exit_status(program):
    program.write_text("""
import torch, flash_attn
q = torch.ones(1, 4, 2, 8)
print(flash_attn.__name__, flash_attn.flash_attn_func(q, q, q, causal=True).sum().item())
raise SystemExit(7)
""")
    variables = os.environ | {"PYTHONPATH": str(Path(ud.__file__).parents[1])}
    command = sys.executable, "-m", "undivided", "run", program
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (7, "undivided.compat.flash_attn 64.0\n"), done.stderr
    assert "xformers now import from undivided.compat" in done.stderr

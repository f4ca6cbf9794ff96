"""The wheel, as a user gets it: built from the source distribution and installed away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy, as building leaves files behind and picks up those of earlier builds."""
    copy = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info", ".*"))
    for path in [ROOT / "pyproject.toml", *ROOT.glob("README*"), *ROOT.glob("LICENSE*")]:
        shutil.copy(path, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(project):
    output_of(sys.executable, "-m", "build", "--no-isolation", cwd=project)
    (built,) = project.glob("dist/*.whl")
    return built


def test_the_wheel_is_pure_and_holds_every_source_file(project, wheel):
    source = project / "src"
    expected = {path.relative_to(source).as_posix() for path in source.glob("undivided/**/*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert wheel.name.endswith("-py3-none-any.whl")


def test_only_torch_is_required(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        requirements = message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    assert [requirement for requirement in requirements if "extra ==" not in requirement] == ["torch>=2.9"]


def test_the_installed_wheel_runs(wheel, tmp_path):
    site = tmp_path / "site"
    output_of(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    elsewhere = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}}

    probe = "import sys, undivided.cli; print(undivided.__file__); print(*sys.modules)"
    location, modules = output_of(sys.executable, "-c", probe, **elsewhere).splitlines()
    assert Path(location).is_relative_to(site)
    assert not {"rich", "matplotlib"} & set(modules.split())

    assert "geometric mean" in output_of(site / "bin" / "undivided", "bench", "--shape", "1,32,2,16", **elsewhere)
    assert "bench" in output_of(sys.executable, "-m", "undivided", "--help", **elsewhere)


def test_the_commands_need_only_torch(tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["rich", "matplotlib", "numpy", "triton", "cuda", "transformers"]))
from undivided.cli import main
assert main(["doctor"]) == main(["explain", "2,512,4,64", "--arch", "sm_90"]) == 0
try:
    main(["precompile", "--arch", "sm_90"])
except SystemExit as exit:
    assert exit.code == 2
"""
    variables = {"PYTHONPATH": str(ROOT / "src"), "CUDA_VISIBLE_DEVICES": "", "UNDIVIDED_CACHE_DIR": str(tmp_path)}
    printed = output_of(sys.executable, "-c", code, env=os.environ | variables)
    assert "nvrtc      NVRTC is not available" in printed
    assert "cudnn runs bfloat16 attention on sm_90" in printed
    assert "triton: Triton is not installed" in printed

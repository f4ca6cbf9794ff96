"""Runs Python with other releases of some packages: python tools/environments.py "torch==2.9.0" -m pytest

Each set of requirements gets a virtual environment under build/, which takes all other packages from the present one.
A folder on PYTHONPATH would not do, as NVIDIA's bindings look for NVRTC in site-packages only.
"""

import re
import site
import subprocess
import sys
import venv
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "build" / "environments"


def python_with(*requirements: str) -> str:
    """The interpreter. The packages are installed at the first request; delete the folder to get newer ones.

    The requirements are arguments of `pip install`. If one names a file, a change to it makes a new installation.
    """
    folder = FOLDER / re.sub(r"[^\w.]+", "-", " ".join(requirements)).strip("-.")
    listed = "".join(path.read_text("utf-8") for path in map(Path, requirements) if path.is_file())
    python = venv.EnvBuilder().ensure_directories(folder).env_exe
    if not (ready := folder / "ready").exists() or ready.read_text("utf-8") != listed:
        venv.EnvBuilder(clear=True).create(folder)
        # Before the present packages can be seen, or pip would be content with those.
        subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", *requirements], check=True)
        ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
        packages = Path(subprocess.check_output(ask, text=True).strip())
        lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
        (packages / "underneath.pth").write_text("".join(lines), encoding="utf-8")
        ready.write_text(listed, encoding="utf-8")
    return python


if __name__ == "__main__":
    raise SystemExit(subprocess.call([python_with(*sys.argv[1].split()), *sys.argv[2:]]))

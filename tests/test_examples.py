import re
import runpy
import sys
from pathlib import Path

import pytest

TRAIN = str(Path(__file__).parents[1] / "examples" / "train.py")


@pytest.fixture
def train(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [TRAIN, *arguments])
        runpy.run_path(TRAIN, run_name="__main__")
        output = capsys.readouterr().out
        assert "median step time" in output
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    return run


@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 1e-3), pytest.param("cuda", 5e-2, marks=pytest.mark.gpu)])
def test_the_loss_falls_as_with_pytorchs_attention(train, device, tolerance):
    ours, theirs = (
        train("--attention", name, "--device", device, "--steps", "20", "--seq", "96", "--layers", "2")
        for name in ("undivided", "torch")
    )
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(theirs, abs=tolerance)


def test_a_text_of_the_users(train, tmp_path, capsys):
    text = tmp_path / "text"
    text.write_text("abc" * 11)
    assert len(train("--text", str(text), "--seq", "32", "--steps", "2")) == 2
    with pytest.raises(SystemExit):
        train("--text", str(text), "--seq", "33")
    assert "must be longer than --seq" in capsys.readouterr().err

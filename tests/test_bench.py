"""`undivided bench`, with its GPU suites shrunk until they run on a CPU."""

import json
import math
import sys
import types
from dataclasses import replace
from importlib.machinery import ModuleSpec

import pytest
import torch
import torch.nn.functional as F

import undivided as ud
from undivided.cli import main
from undivided.cli.bench import accuracy, clocks, contenders, report, terminal
from undivided.cli.bench.cases import LAYOUTS, Case, draw
from undivided.cli.bench.compare import compare
from undivided.cli.bench.report import Results, Row
from undivided.cli.bench.suites import SUITES

CPU = torch.device("cpu")
TINY = Case(batch=3, seq=24, heads=4, kv_heads=2, dim=16, dim_v=16, causal=True, dtype="float32")
PACKED = replace(TINY, batch=1, lengths=(5, 7, 5, 7))


@pytest.fixture(autouse=True)
def brief_bursts(monkeypatch):
    monkeypatch.setattr(clocks, "MOST_REPEATS", 1)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def shrink(case):
    lengths = tuple(length // 256 + 2 for length in case.lengths[:12])
    group = case.heads // case.kv_heads
    return replace(case, batch=min(case.batch, 3), seq=sum(lengths) or 24, heads=2 * group, kv_heads=2, lengths=lengths)


def scaled(factor):
    """A contender that is off by this factor."""

    def prepare(case, inputs):
        step = contenders.sdpa(case, inputs)
        return replace(step, run=lambda: [result * factor for result in step.run()])

    return prepare


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SUITES)
def test_every_suite_runs(name, device):
    suite = replace(SUITES[name], device=device if SUITES[name].device == "cuda" else "cpu")
    subject = next(iter(suite.contenders))
    for case in dict.fromkeys(shrink(case) for case in (suite.cases[0], suite.cases[-1])):
        row = suite.measure(case)
        assert subject in row.figures, row.refusals
        assert {*row.figures, *row.refusals} == set(suite.contenders)
        assert all(math.isfinite(figure) for figure in row.figures.values())
        assert all(error < 1e-2 for error in row.errors.values())
        assert row.backend


def test_work_counts_visible_pairs():
    case = Case(batch=2, seq=100, heads=4, kv_heads=1, dim=192, dim_v=128)
    assert case.flops == 2 * 2 * 4 * 100 * 100 * 320
    assert replace(case, causal=True, backward=True).flops == case.flops * 1.25
    assert replace(case, lengths=(50, 50)).flops == case.flops / 2


def test_layouts_change_the_strides_and_not_the_values():
    drawn = [draw(replace(TINY, kv_heads=4, layout=layout), CPU) for layout in LAYOUTS]
    assert len({(inputs.q.stride(), inputs.k.stride()) for inputs in drawn}) == len(LAYOUTS)
    for inputs in drawn:
        torch.testing.assert_close(inputs, drawn[0], rtol=0, atol=0)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("case", "contender"),
    [
        (TINY, contenders.sdpa),
        (replace(TINY, dim_v=8, causal=False), contenders.sdpa),
        (replace(TINY, layout="bhsd"), contenders.ours),
        (replace(TINY, layout="bsh2d"), contenders.ours_contiguous),
        (PACKED, contenders.ours),
        (PACKED, contenders.ours_dense),
    ],
)
def test_contenders_agree_with_the_reference(case, contender, backward, monkeypatch):
    monkeypatch.setattr(accuracy, "MOST_SCORES", 30)
    case = replace(case, backward=backward)
    inputs = draw(case, CPU)
    assert accuracy.Reference(case, inputs).error(contender(case, inputs).results()) < 1e-5


def test_the_forward_only_flash_attention_3_is_called_only_for_what_it_has(monkeypatch):
    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal):
        assert max_seqlen_q == max_seqlen_k == 7
        return ud.attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal)

    module = types.ModuleType("fa3_fwd_interface")
    vars(module).update(
        __spec__=ModuleSpec(module.__name__, None), flash_attn_func=ud.attention, flash_attn_varlen_func=varlen
    )
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    monkeypatch.setattr(contenders, "_is_hopper", lambda device: True)
    for case in (TINY, PACKED):
        assert compare(case, {"fa3": contenders.fa3}, CPU).errors["fa3"] < 1e-5
    for case in (replace(TINY, backward=True), replace(TINY, dtype="float16")):
        assert "no backward and no float16" in compare(case, {"fa3": contenders.fa3}, CPU).refusals["fa3"]


@pytest.mark.parametrize(
    ("factors", "ratio", "inaccurate"),
    [
        ({"ours": 1.0015, "fast": 1.001, "slow": 1}, 0.5, False),
        ({"ours": 1.003, "fast": 1.001, "slow": 1.005}, None, True),
        ({"ours": math.nan, "fast": 1, "slow": 1}, None, True),
        ({"ours": 1, "fast": 1.1, "slow": 1}, 2, False),
        ({"ours": 1}, None, False),
        ({"ours": 1.1}, None, True),
    ],
)
def test_the_ratio_is_to_the_fastest_accurate_peer(factors, ratio, inaccurate, monkeypatch):
    seconds = {"ours": 2, "fast": 1, "slow": 4}
    monkeypatch.setattr(clocks, "take_turns", lambda steps, *_: {name: seconds[name] for name in steps})
    row = compare(TINY, {name: scaled(factor) for name, factor in factors.items()}, CPU)
    assert (row.ratio, row.inaccurate) == (ratio, inaccurate)


def test_a_result_that_is_right_only_once_is_wrong():
    def decaying(case, inputs):
        step = contenders.sdpa(case, inputs)
        factors = iter([1])
        return replace(step, run=lambda: [step.run()[0] * next(factors, 0)])

    assert compare(TINY, {"ours": decaying, "peer": contenders.sdpa}, CPU).inaccurate


def test_a_figure_is_the_median_of_rounds_in_changing_order():
    times = {"a": iter([1, 9, 2, 3, 4, 5, 6, 1]), "b": iter([1] * 8)}
    order = []

    def clock(name, repeats, device):
        order.append(name)
        return next(times[name])

    assert clocks.take_turns({"a": "a", "b": "b"}, clock, CPU) == {"a": 4, "b": 1}
    assert set(order[2::2]) == {"a", "b"}


def test_the_widest_table_keeps_each_row_on_one_line(capsys):
    suite = SUITES["backward"]
    figures = dict.fromkeys(suite.contenders, 1234.5)
    errors = dict.fromkeys(suite.contenders, 2.3e-3)
    rows = [Row(str(case), figures, errors, backend="blockwise", ratio=1.25) for case in suite.cases]
    rows[0].ratio = 0.5
    rows[1].ratio = None
    terminal.show(Results("backward", suite.title, suite.unit, "a GPU", list(suite.contenders), rows))
    lines = capsys.readouterr().out.splitlines()
    for row in rows:
        assert any(line.startswith(row.case) and line.count("1234 (2.3e-3)") == 5 for line in lines)
    assert "a GPU; our back end: blockwise" in lines
    assert f"geometric mean 1.191 over 19 of 20 rows, worst 0.500 ({rows[0].case})" in lines


@pytest.mark.usefixtures("no_gpu")
def test_results_are_saved_shown_again_and_plotted(tmp_path, capsys):
    saved, picture = tmp_path / "results.json", tmp_path / "chart.png"
    assert main(["bench", "--shape", "2,32,4/2,16/8", "--causal", "--backward", "--json", str(saved)]) == 0
    table = capsys.readouterr().out
    assert "bwd B2 S32 H4/2 D16/8 causal float32" in table
    assert set(json.loads(saved.read_text())[0]["rows"][0]["figures"]) == {"undivided", "pytorch"}

    assert main(["bench", "--load", str(saved), "--plot", str(picture)]) == 0
    assert capsys.readouterr().out == table
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("no_gpu")
def test_a_wrong_result_fails_the_command(monkeypatch, capsys):
    def unscaled(q, k, v, **options):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=1).transpose(1, 2)

    monkeypatch.setattr(ud, "attention", unscaled)
    assert main(["bench", "--shape", "1,32,2,16"]) == 1
    assert "wrong" in capsys.readouterr().out


def test_a_name_selects_all_of_its_parts(tmp_path, capsys):
    path = tmp_path / "results.json"
    report.save([Results(name, "", "TFLOP/s", "", ["undivided"]) for name in SUITES], path)
    main(["bench", "packed", "latency/host", "--load", str(path)])
    shown = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if "TFLOP/s" in line]
    assert shown == ["packed/peers", "packed/dense", "latency/host"]


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("foward", "no suite 'foward'; choose from short, forward"),
        ("cpu forward", "forward needs a CUDA GPU"),
        ("--shape 1,2,3", "not four positive sizes"),
        ("--shape 0,8,2,16", "not four positive sizes"),
        ("--shape 1,1,2,16", "at least 2"),
        ("--shape 1,8,4/3,16", "4 heads are not a multiple of 3"),
        ("--causal", "need --shape"),
        ("--plot chart.txt", "must end in one of .png"),
        ("--plot absent/chart.png", "cannot write"),
        ("--load results.json", "nothing to save"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--json", "results.json", *arguments.split()])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["", "[]", "[1]", '{"rows": []}', '[{"rows": []}]'])
def test_other_files_do_not_load(text, tmp_path, capsys):
    path = tmp_path / "other.json"
    path.write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--load", str(path)])
    assert str(path) in capsys.readouterr().err


@pytest.mark.parametrize("module", ["rich", "matplotlib"])
def test_a_missing_extra_is_one_line(module, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--plot", str(tmp_path / "chart.png")])
    (line,) = capsys.readouterr().err.splitlines()
    assert f"pip install {module}" in line

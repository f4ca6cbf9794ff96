"""`undivided bench`, with its GPU suites shrunk until they run on a CPU."""

import json
import math
import sys
import types
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import undivided as ud
from undivided.backends import dispatch
from undivided.cli import main
from undivided.cli.bench import accuracy, clocks, first_calls, graphs, ours, patterns, peers, report, terminal
from undivided.cli.bench.cases import FP8, LATENT, LAYOUTS, Case, draw, paginate
from undivided.cli.bench.compare import compare
from undivided.cli.bench.measuring import Suite
from undivided.cli.bench.report import Results, Row
from undivided.cli.bench.steps import Step
from undivided.cli.bench.suites import SUITES

FIRST_CALLS = (first_calls.new_length, first_calls.new_process)
CPU, GPU = torch.device("cpu"), torch.device("cuda")
TINY = Case(batch=3, seq=24, heads=4, kv_heads=2, dim=16, dim_v=16, causal=True, dtype="float32")
PACKED = replace(TINY, batch=1, lengths=(5, 7, 5, 7))
FULL = replace(TINY, causal=False)
PAIR_BIAS = replace(FULL, batch=6, groups=2, bias="learned", mask="padding")
DECODE = replace(FULL, decode=True)
RAGGED = replace(DECODE, cached=(2, 24, 9))
LATENT_PAGES = replace(RAGGED, kv_heads=1, dim=24, layout=LATENT, page=4)


@pytest.fixture(autouse=True)
def brief_bursts(monkeypatch):
    monkeypatch.setattr(clocks, "MOST_REPEATS", 1)
    for name, value in {"MOST_LAYERS": 2, "LEAST_CALLS": 2, "WIDTH": 8}.items():
        monkeypatch.setattr(graphs, name, value)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(autouse=True)
def compile_modes(monkeypatch):
    """FlexAttention is traced but no kernel is built, which would take a minute. Gives the modes asked for."""
    modes, trace = [], partial(torch.compile, backend="eager")

    def record(function, **options):
        if "mode" in options:
            modes.append(options.pop("mode"))
        return trace(function, **options)

    monkeypatch.setattr(torch, "compile", record)
    with torch._functorch.config.patch(donated_buffer=True):  # restores it after the benchmark has cleared it
        yield modes


def shrink(case):
    lengths = tuple(length // 256 + 2 for length in case.lengths[:12])
    group = case.heads // case.kv_heads
    batch = min(case.batch, 3 * case.groups)
    case = replace(case, cached=RAGGED.cached if case.cached else (), page=min(case.page, 8))
    return replace(case, batch=batch, seq=sum(lengths) or 24, heads=2 * group, kv_heads=2, lengths=lengths)


def scaled(factor):
    """A contender that is off by this factor."""

    def prepare(case, inputs):
        step = peers.sdpa(case, inputs)
        return replace(step, run=lambda: [result * factor for result in step.run()])

    return prepare


@pytest.mark.parametrize(
    "name", [name for name, suite in SUITES.items() if isinstance(suite, Suite) and not suite.cases[0].score]
)
def test_every_suite_runs(name):
    """Those with score functions have tests of their own."""
    suite = replace(SUITES[name], device="cpu")
    subject = next(iter(suite.contenders))
    for case in dict.fromkeys(shrink(case) for case in (suite.cases[0], suite.cases[-1])):
        row = suite.measure(case)
        assert subject in row.figures, row.refusals
        assert {*row.figures, *row.refusals} == set(suite.contenders)
        assert all(math.isfinite(figure) for figure in row.figures.values())
        assert all(error < 1e-2 for error in row.errors.values())
        assert bool(row.errors) == (suite.method not in FIRST_CALLS and not case.dropout)
        assert row.backend


def test_work_counts_visible_pairs():
    case = Case(batch=2, seq=100, heads=4, kv_heads=1, dim=192, dim_v=128)
    assert case.flops(CPU) == 2 * 2 * 4 * 100 * 100 * 320
    assert replace(case, causal=True, backward=True).flops(CPU) == case.flops(CPU) * 1.25
    assert replace(case, keys=25).flops(CPU) == case.flops(CPU) / 4
    assert replace(case, lengths=(50, 50)).flops(CPU) == case.flops(CPU) / 2
    assert replace(case, mask="triangle").flops(CPU) == pytest.approx(case.flops(CPU) * 5050 / 100**2)
    assert replace(case, mask="padding").flops(CPU) == pytest.approx(case.flops(CPU) * (100 + 60) / 200)


def test_decoding_counts_the_bytes_that_must_be_read():
    assert DECODE.cache_bytes() == 3 * 24 * 2 * (16 + 16) * 4
    assert replace(DECODE, fp8_cache=True).cache_bytes() == DECODE.cache_bytes() / 4
    assert LATENT_PAGES.cache_bytes() == (2 + 24 + 9) * 24 * 4


@pytest.mark.parametrize(("name", "baseline"), [("serving/lengths", "equal"), ("serving/latent", "ordinary")])
def test_a_baseline_reads_as_many_bytes_as_its_row(name, baseline):
    change = SUITES[name].contenders[baseline].keywords["change"]
    for case in SUITES[name].cases:
        assert change(case) != case
        assert change(case).cache_bytes() == pytest.approx(case.cache_bytes(), rel=1e-4)


def test_pages_are_shuffled_and_keep_v_a_view_of_k():
    inputs = draw(LATENT_PAGES, CPU)
    paged, table = paginate(LATENT_PAGES, inputs)
    assert paged.k.shape == (18, 4, 1, 24)
    assert torch.equal(paged.v[table].flatten(1, 2), inputs.v)
    assert (table.diff() == 1).float().mean() < 0.5
    assert paged.v.data_ptr() == paged.k.data_ptr()
    assert inputs.v.data_ptr() == inputs.k.data_ptr()


@pytest.mark.parametrize(
    ("name", "query", "runs"),
    [
        ("prefix", 10, [(0, 2457)]),
        ("prefix", 5000, [(0, 5001)]),
        ("window", 5000, [(3976, 5001)]),
        ("documents", 5000, [(3359, 5001)]),
        ("shared-prompt", 5000, [(0, 2457), (3359, 5001)]),
        ("global-window", 63, [(0, 8192)]),
        ("global-window", 5000, [(0, 64), (4488, 5513)]),
    ],
)
def test_what_a_query_sees_of_8192_keys(name, query, runs):
    visible = patterns.predicate(name, 2, 8192, CPU)(0, 0, torch.tensor(query), torch.arange(8192))
    assert visible.nonzero().flatten().tolist() == [key for run in runs for key in range(*run)]


def test_layouts_change_the_strides_and_not_the_values():
    drawn = [draw(replace(TINY, kv_heads=4, layout=layout), CPU) for layout in LAYOUTS]
    assert len({(inputs.q.stride(), inputs.k.stride()) for inputs in drawn}) == len(LAYOUTS)
    for inputs in drawn:
        torch.testing.assert_close(inputs, drawn[0], rtol=0, atol=0)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("case", "contender"),
    [
        (TINY, peers.sdpa),
        (replace(TINY, dim_v=8, causal=False), peers.sdpa),
        (replace(TINY, layout="bhsd"), ours.attention),
        (replace(TINY, layout="bsh2d"), ours.contiguous),
        (replace(FULL, keys=7), ours.attention),
        (replace(FULL, keys=77), peers.sdpa),
        (PACKED, ours.attention),
        (PACKED, ours.dense),
        (replace(FULL, mask="shared-prompt"), ours.attention),
        (replace(FULL, mask="shared-prompt"), peers.sdpa),
        (replace(FULL, bias="fixed"), peers.sdpa),
        (replace(FULL, bias="learned"), ours.attention),
        (PAIR_BIAS, ours.attention),
        (PAIR_BIAS, peers.sdpa),
        *((replace(TINY, option=option), ours.attention) for option in ("alibi", "softcap", "sinks")),
    ],
)
def test_contenders_agree_with_the_reference(case, contender, backward, monkeypatch):
    monkeypatch.setattr(accuracy, "MOST_SCORES", 30)
    case = replace(case, backward=backward)
    inputs = draw(case, CPU)
    assert accuracy.Reference(case, inputs).error(contender(case, inputs).results()) < 1e-5


@pytest.mark.parametrize(
    ("case", "contender"),
    [
        (DECODE, peers.sdpa),
        (DECODE, ours.attention),
        (RAGGED, ours.attention),
        (replace(RAGGED, page=1), ours.attention),
        (replace(RAGGED, page=8), ours.contiguous),
        (LATENT_PAGES, ours.attention),
    ],
)
def test_decoding_agrees_with_the_reference(case, contender):
    assert compare(case, {"it": contender}, CPU).errors["it"] < 1e-5


def test_ignoring_a_cache_length_or_a_descale_is_wrong():
    def without_descale(case, inputs):
        return ours.attention(case, inputs._replace(descale=None))

    assert compare(RAGGED, {"ignoring": peers.sdpa}, CPU).inaccurate
    quantised = replace(DECODE, dtype="bfloat16", fp8_cache=True)
    errors = compare(quantised, {"ignoring": without_descale, "heeding": ours.attention}, CPU).errors
    assert errors["heeding"] < 1e-2 < 1 < errors["ignoring"]


def test_a_short_cache_does_not_hide_the_error_of_a_long_one():
    case = replace(RAGGED, seq=2048, cached=(1, 2048, 1))
    inputs = draw(case, CPU)
    (out,) = ours.attention(case, inputs).results()
    out[1] *= 1.1
    assert accuracy.Reference(case, inputs).error([out]) == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize(("dtype", "ratio"), [(FP8, 1), ("bfloat16", None)])
def test_only_in_fp8_does_a_peer_that_is_3_percent_off_set_the_mark(dtype, ratio, monkeypatch):
    def coarse(case, inputs):
        return scaled(1.03)(case, inputs.map(torch.Tensor.float))

    monkeypatch.setattr(clocks, "take_turns", lambda steps, *_: dict.fromkeys(steps, 1))
    assert compare(replace(TINY, dtype=dtype), {"ours": coarse, "peer": coarse}, CPU).ratio == ratio


def skip_if_flex_cannot_be_traced(shares_a_bias):
    if shares_a_bias and torch.__version__ < "2.10":
        pytest.skip("torch 2.9's eager back end cannot trace a score_mod that indexes with a constant")


@pytest.mark.parametrize("case", [replace(FULL, mask="documents"), replace(FULL, bias="fixed"), PAIR_BIAS], ids=str)
def test_flex_agrees_with_the_reference(case):
    skip_if_flex_cannot_be_traced(case.bias and case.groups == 1)
    assert compare(case, {"flex": peers.flex}, CPU).errors["flex"] < 1e-5


@pytest.mark.parametrize("option", ["alibi", "softcap", "sinks"])
def test_an_ignored_option_is_wrong_except_in_the_plain_baseline(option):
    row = compare(replace(TINY, seq=256, option=option), {"ignoring": peers.sdpa, "plain": ours.plain}, CPU)
    assert row.inaccurate
    assert row.errors["ignoring"] > 1e-2
    assert row.errors["plain"] < 1e-5


def test_a_wrong_bias_gradient_is_wrong():
    case = replace(PAIR_BIAS, backward=True)
    inputs = draw(case, CPU)
    *others, d_bias = peers.sdpa(case, inputs).results()
    assert accuracy.Reference(case, inputs).error([*others, d_bias * 1.5]) == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize("contender", [ours.attention, peers.sdpa])
def test_dropout_is_on_where_it_is_timed(contender):
    case = replace(TINY, option="dropout")
    step = contender(case, draw(case, CPU))
    assert not torch.equal(*step.results(), *step.results())


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("case", [PACKED, replace(FULL, mask="documents"), replace(FULL, mask="window")], ids=str)
def test_flash_attention_2_gets_documents_and_windows_in_its_own_terms(case, backward, monkeypatch):
    def operator(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **window):
        if cu_q is None:
            sides = window["window_size_left"], window["window_size_right"]
            return [ud.attention(q, k, v, causal=causal, window=sides)]
        assert max_q == max_k == cu_q.diff().max()
        return [ud.attention_varlen(q, k, v, cu_q, cu_k, causal=causal)]

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", operator)
    assert compare(replace(case, backward=backward), {"fa2": peers.fa2}, CPU).errors["fa2"] < 1e-5


def test_the_forward_only_flash_attention_3_is_called_only_for_what_it_has(monkeypatch):
    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal):
        assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
        return ud.attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal)

    def with_cache(q, k_cache, v_cache, *, cache_seqlens, causal):
        return ud.attention(q, k_cache, v_cache, kv_lengths=cache_seqlens, causal=causal)

    module = types.ModuleType("fa3_fwd_interface")
    module.__spec__ = ModuleSpec(module.__name__, None)
    vars(module).update(flash_attn_func=ud.attention, flash_attn_varlen_func=varlen, flash_attn_with_kvcache=with_cache)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    monkeypatch.setattr(peers, "is_hopper", lambda device: True)
    for case in (TINY, PACKED, RAGGED, replace(FULL, mask="documents")):
        assert compare(case, {"fa3": peers.fa3}, CPU).errors["fa3"] < 1e-5
    for case in (replace(TINY, backward=True), replace(TINY, dtype="float16"), replace(FULL, mask="window")):
        assert "wheel has no" in compare(case, {"fa3": peers.fa3}, CPU).refusals["fa3"]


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


def test_a_wrong_peer_is_named_under_the_table(capsys):
    contenders = {"ours": scaled(1), "off": scaled(1.1), "right": scaled(1)}
    terminal.show(Results("shape", "", "TFLOP/s", "a GPU", list(contenders), [compare(TINY, contenders, CPU)]))
    notes = [line for line in capsys.readouterr().out.splitlines() if "wrong" in line]
    assert notes == [f"off does not count in {TINY}: wrong, with an error of 0.01 or more"]


def test_a_result_that_is_right_only_once_is_wrong():
    def decaying(case, inputs):
        step = peers.sdpa(case, inputs)
        factors = iter([1])
        return replace(step, run=lambda: [step.run()[0] * next(factors, 0)])

    assert compare(TINY, {"ours": decaying, "peer": peers.sdpa}, CPU).inaccurate


def test_a_figure_is_the_median_of_rounds_in_changing_order():
    times = {"a": iter([1, 9, 2, 3, 4, 5, 6, 1]), "b": iter([1] * 8)}
    order = []

    def clock(name, repeats, device):
        order.append(name)
        return next(times[name])

    assert clocks.take_turns({"a": "a", "b": "b"}, clock, CPU) == {"a": 4, "b": 1}
    assert set(order[2::2]) == {"a", "b"}


def test_sustained_turns_cancel_a_steady_warming(monkeypatch):
    bursts, turns = {"a": 1 / 64, "b": 1 / 32, "c": 1 / 8}, []

    def warming(name, repeats, device, lead_in):
        turns.append((name, lead_in, repeats))
        return bursts[name] * (1 + len(turns) / 7)

    monkeypatch.setattr(clocks, "device_seconds", warming)
    means = clocks.sustain({name: name for name in bursts}, bursts, 1.5, CPU)
    assert means == pytest.approx({name: 1.5 * seconds for name, seconds in bursts.items()})
    assert turns[:3] == [("a", 16, 32), ("b", 8, 16), ("c", 2, 4)]


@pytest.mark.parametrize(("lead_in", "before"), [(0, ["delay"]), (3, ["run"] * 3)])
def test_what_the_gpu_is_given_before_and_between_the_events(lead_in, before, monkeypatch):
    queued = []
    event = mock.Mock(record=lambda: queued.append("event"), elapsed_time=lambda end: 8)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: queued.append("delay"))
    assert clocks.device_seconds(Step(lambda: queued.append("run"), list), 2, GPU, lead_in) == 4e-3
    assert queued == [*before, "event", "run", "run", "event"]


def test_a_step_that_the_host_cannot_feed_is_not_sustained(monkeypatch):
    monkeypatch.setattr(clocks, "host_seconds", lambda *_: 5e-5)
    monkeypatch.setattr(clocks, "device_seconds", lambda *_: 2e-4)
    bursts = {"quick": 4e-5, "slow": 1e-4}
    assert clocks.sustain(dict.fromkeys(bursts), bursts, 1.5, GPU) == {"slow": 2e-4}


@pytest.mark.parametrize(
    ("sustained", "ratio", "shown"),
    [
        ({"ours": 2, "fast": 6, "slow": 5, "wrong": 1}, 2.5, "0.50 / 2.50"),
        ({"ours": 2, "slow": 5, "wrong": 1}, None, "0.50 / -"),
        ({}, None, "0.50 / -"),
    ],
)
def test_the_sustained_ratio_needs_every_accurate_peer(sustained, ratio, shown, monkeypatch, capsys):
    monkeypatch.setattr(clocks, "take_turns", lambda *_: {"ours": 2, "fast": 1, "slow": 4, "wrong": 1})
    monkeypatch.setattr(clocks, "sustain", lambda *_: sustained)
    contenders = dict.fromkeys(("ours", "fast", "slow"), scaled(1)) | {"wrong": scaled(2)}
    row = compare(TINY, contenders, CPU, sustained_seconds=1)
    assert row.sustained_ratio == ratio
    terminal.show(Results("shape", "", "TFLOP/s", "a GPU", list(contenders), [row]))
    table = capsys.readouterr().out
    assert shown in table
    assert ("sustained: geometric mean 2.500" if ratio else "the host cannot issue calls") in table


def test_sustained_figures_are_saved_in_the_unit_of_the_bursts(no_gpu, tmp_path, capsys):
    path = tmp_path / "results.json"
    assert main(["bench", "--shape", "2,32,4,16", "--sustained", "--seconds", "0.02", "--json", str(path)]) == 0
    table = capsys.readouterr().out
    (row,) = report.load(path)[0].rows
    assert all(1e-3 < row.sustained[name] / figure < 1e3 for name, figure in row.figures.items())
    assert row.sustained_ratio == pytest.approx(row.sustained["undivided"] / row.sustained["pytorch"])
    main(["bench", "--load", str(path)])
    assert capsys.readouterr().out == table
    assert "burst / sustained" in table


def test_a_file_without_sustained_fields_loads(tmp_path, capsys):
    path = tmp_path / "results.json"
    row = {"case": "a case", "figures": {"a": 500, "b": 400}, "ratio": 1.25}
    results = {"name": "", "title": "", "unit": "GB/s", "machine": "", "contenders": ["a", "b"], "rows": [row]}
    path.write_text(json.dumps([results]))
    assert main(["bench", "--load", str(path)]) == 0
    assert "a case 500 400 1.25 geometric" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", ["special", "options/bias"])
def test_long_names_and_many_peers_fit_a_line(name, capsys):
    suite = SUITES[name]
    figures, errors = dict.fromkeys(suite.contenders, 567.8), dict.fromkeys(suite.contenders, 2.3e-3)
    rows = [Row(str(case), figures, errors, ratio=1.25) for case in suite.cases]
    terminal.show(Results(name, suite.title, suite.unit, "a GPU", list(suite.contenders), rows))
    lines = capsys.readouterr().out.splitlines()
    for row in rows:
        assert any(line.startswith(row.case) and line.count("568 (2.3e-3)") == len(figures) for line in lines)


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
        assert any(line.startswith(row.case) and line.count("1234 (2.3e-3)") == 6 for line in lines)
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


@pytest.mark.parametrize(
    ("arguments", "columns", "modes"),
    [
        ("bias --peers flex", ["undivided", "flex"], [None]),
        ("bias --peers flex,fa2 --tune-flex", ["undivided", "flex-tuned"], ["max-autotune-no-cudagraphs"]),
        ("bias --peers none --tune-flex", ["undivided"], []),
        ("options/scores --peers none", ["with option", "plain"], []),
    ],
)
def test_reports_name_the_peers_that_ran(arguments, columns, modes, compile_modes, tmp_path, monkeypatch, capsys):
    name, path = arguments.split()[0], tmp_path / "results.json"
    skip_if_flex_cannot_be_traced(name == "bias" and modes)
    monkeypatch.setitem(SUITES, name, replace(SUITES[name], cases=[shrink(SUITES[name].cases[0])], device="cpu"))
    assert main(["bench", *arguments.split(), "--json", str(path)]) == 0
    (results,) = report.load(path)
    assert results.contenders == results.columns == columns
    assert f"case {' '.join(columns)} ratio" in " ".join(capsys.readouterr().out.split())
    assert compile_modes == modes


@pytest.mark.parametrize("name", ["between/backward", "packed/dense", "serving/latent"])
def test_the_chosen_back_end_runs_every_column_of_ours(name, tmp_path, monkeypatch):
    candidates, asked = dispatch.candidates, set()
    monkeypatch.setattr(dispatch, "candidates", lambda backend: asked.add(backend) or candidates(backend))
    monkeypatch.setitem(SUITES, name, replace(SUITES[name], cases=[shrink(SUITES[name].cases[0])], device="cpu"))
    path = tmp_path / "results.json"
    assert main(["bench", name, "--backend", "math", "--peers", "none", "--json", str(path)]) == 0
    (results,) = report.load(path)
    assert results.columns == results.contenders
    assert asked == {results.rows[0].backend} == {"math"}


def test_chosen_rows_of_saved_results_become_markdown(tmp_path):
    rows = [
        Row("Llama short", {"undivided": 123.4, "sdpa": 4.567}, backend="automatic", ratio=27),
        Row("BERT", {"undivided": 1, "sdpa": 1}, backend="automatic", ratio=1),
        Row("Llama long", failure="out of memory"),
    ]
    saved, tables = tmp_path / "results.json", tmp_path / "tables.md"
    report.save([Results("models", "Steps", "steps/s", "a GPU", ["undivided", "sdpa"], rows)], saved)
    assert main(["bench", "--load", str(saved), "--rows", "llama", "--markdown", str(tables)]) == 1
    assert tables.read_text().splitlines()[4:] == [
        "| Case | `undivided` | `sdpa` | Ratio |",
        "|---|--:|--:|--:|",
        "| Llama short | 123 | 4.57 | 27.00 |",
        "| Llama long | - | - | failed |",
        "",
        "- geometric mean 27.000 over 1 of 2 rows, worst 27.000 (Llama short)",
        "- 1 of 2 rows failed",
        "- failed in Llama long: out of memory",
    ]


def test_a_name_selects_all_of_its_parts(tmp_path, capsys):
    path = tmp_path / "results.json"
    report.save([Results(name, "", "TFLOP/s", "", ["undivided"]) for name in SUITES], path)
    main(["bench", "packed", "latency/host", "--load", str(path)])
    shown = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if "TFLOP/s" in line]
    assert shown == ["packed/peers", "packed/tiny", "packed/dense", "latency/host"]


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("foward", "no suite 'foward'; choose from short, forward"),
        ("cpu forward", "forward needs a CUDA GPU"),
        ("--shape 1,2,3", "not four sizes"),
        ("--shape 0,8,2,16", "'0' is not a positive integer"),
        ("--shape 1,8/16,2,16", "must have one length, got 8/16"),
        ("--shape 1,1,2,16", "at least 2"),
        ("--shape 1,8,4/3,16", "4 heads are not a multiple of 3"),
        ("--peers cudnn,fa5", "no peer 'fa5'; choose from cudnn"),
        ("--backend fastest", "invalid choice: 'fastest'"),
        ("--seconds 2", "needs --sustained"),
        ("--sustained --seconds 0", "must be a positive number"),
        ("--sustained --seconds nan", "must be a positive number"),
        ("latency --sustained", "latency/host times the host"),
        ("models-long --sustained", "models-long times the host"),
        ("models-short", "needs a CUDA GPU, and PyTorch finds none; try --tiny"),
        ("host forward --tiny", "forward has no --tiny form"),
        ("--tiny --shape 1,8,2,16", "neither --load nor --shape"),
        ("cpu --rows causal --rows llama", "no row of these suites has 'llama'"),
        ("--markdown absent/tables.md", "cannot write"),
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

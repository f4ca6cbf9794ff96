"""The suites of `undivided bench` for score functions and `return_max`, shrunk until they run on a CPU."""

import gc
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.attention.flex_attention as flex_module

import undivided as ud
from undivided.cli import main
from undivided.cli.bench import accuracy, clocks, ours, peers, report
from undivided.cli.bench.cases import Case, draw
from undivided.cli.bench.compare import compare
from undivided.cli.bench.score_functions import FUNCTIONS, LEARNED, RELATIVE
from undivided.cli.bench.suites import SUITES
from undivided.scores import tracing

CPU = torch.device("cpu")
PARTS = [f"scores/{part}" for part in ("functions", "gates", "relative", "maximum", "builtin")]
TINY = Case(batch=3, seq=24, heads=4, kv_heads=2, dim=16, dim_v=16, causal=True, dtype="float32")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(clocks, "take_turns", lambda steps, *_: dict.fromkeys(steps, 1e-9))


@pytest.fixture
def traced_flex(monkeypatch):
    """FlexAttention is traced but no kernel is built, and so it has a backward on the CPU too."""
    trace = partial(torch.compile, backend="eager")
    monkeypatch.setattr(torch, "compile", lambda function, mode=None, **options: trace(function, **options))
    monkeypatch.setattr(flex_module, "_validate_device", lambda *_: None)
    with torch._functorch.config.patch(donated_buffer=True):  # restores it after the benchmark has cleared it
        yield


def shrink(case):
    return replace(case, seq=24, heads=4, kv_heads=4, columns=min(case.columns, 9))


def on_the_cpu(name, monkeypatch, rows=slice(None)):
    suite = SUITES[name]
    monkeypatch.setitem(SUITES, name, replace(suite, cases=[*map(shrink, suite.cases[rows])], device="cpu"))


def test_one_name_runs_every_row(tmp_path, monkeypatch):
    for name in PARTS:
        on_the_cpu(name, monkeypatch)
    path = tmp_path / "results.json"
    assert main(["bench", "scores", "--peers", "none", "--json", str(path)]) == 0
    found = report.load(path)
    assert [(results.name, len(results.rows)) for results in found] == list(zip(PARTS, (8, 4, 6, 4, 8), strict=True))
    for results in found:
        assert len({row.case for row in results.rows}) == len(results.rows)
        for row in results.rows:
            assert list(row.figures) == list(row.errors) == results.contenders, row.refusals
            assert row.backend == "blockwise"
            assert row.ratio == (1 if len(results.contenders) > 1 else None)


def test_a_refusal_is_a_result(monkeypatch, capsys):
    for name in PARTS:
        on_the_cpu(name, monkeypatch, slice(-1, None))
    assert main(["bench", "scores", "--peers", "none", "--backend", "flash"]) == 0
    assert capsys.readouterr().out.count("our back end: none ran") == len(PARTS)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("score", "columns"), [*((name, 0) for name in FUNCTIONS), (RELATIVE, 0), (RELATIVE, 9)])
def test_ours_agrees_with_the_reference_and_plain_attention_does_not(score, columns, backward, monkeypatch):
    monkeypatch.setattr(accuracy, "MOST_SCORES", 300)
    case = replace(TINY, score=score, columns=columns, backward=backward)
    inputs = draw(case, CPU)
    reference, results = accuracy.Reference(case, inputs), ours.attention(case, inputs).results()
    assert len(results) == len(reference.expected) == (3 + (score in LEARNED) if backward else 1)
    assert reference.error(results) < 1e-5
    assert reference.error([*ours.plain(case, inputs).results(), *results[3:]]) > 1e-4


@pytest.mark.usefixtures("traced_flex")
@pytest.mark.parametrize("score", ["tanh", "decay", "table", "gate", "slopes"])
def test_flex_agrees_with_the_reference(score):
    case = replace(TINY, score=score, causal=score in ("gate", "slopes"), backward=score in LEARNED)
    row = compare(case, {"undivided": ours.attention, "flex": partial(peers.flex, tuned=True)}, CPU)
    assert not row.refusals
    assert row.errors["flex"] < 1e-5
    assert row.ratio


@pytest.mark.parametrize("score", LEARNED)
def test_a_wrong_gradient_of_a_learned_tensor_loses_the_ratio(score):
    def wrong(case, inputs):
        step = ours.attention(case, inputs)
        return replace(step, restore=lambda results: [*results[:3], results[3] * 1.1])

    row = compare(replace(TINY, score=score, backward=True), {"wrong": wrong, "plain": ours.plain}, CPU)
    assert (row.fault, row.ratio) == ("wrong", None)
    assert row.errors["wrong"] == pytest.approx(0.1, abs=1e-4)


def test_a_wrong_maximum_loses_the_ratio(monkeypatch):
    attend = ud.attention

    def in_base_two(*qkv, **options):
        results = attend(*qkv, **options)
        return (results[0], results[1] * 1.4427) if options.get("return_max") else results

    suite, case = replace(SUITES["scores/maximum"], device="cpu"), replace(TINY, option="return_max")
    assert suite.measure(case).errors["with maximum"] < 1e-5
    monkeypatch.setattr(ud, "attention", in_base_two)
    row = suite.measure(case)
    assert (row.fault, row.ratio) == ("wrong", None)


@pytest.mark.parametrize(("score", "option"), [("softcap", "softcap"), ("alibi", "alibi_slopes")])
def test_the_built_in_column_passes_the_option_and_no_function(score, option, monkeypatch):
    monkeypatch.setattr(ud, "attention", lambda *_, **options: {name for name in options if options[name] is not None})
    case = replace(TINY, score=score)
    for contender, expected in ((ours.attention, "score"), (ours.built_in, option)):
        (given,) = contender(case, draw(case, CPU)).run()
        assert given & {"score", option} == {expected}


def test_a_reference_is_freed_without_the_collector():
    """It holds the row's tensors."""
    case = replace(TINY, score="table", backward=True)
    gc.disable()
    try:
        alive = weakref.ref(accuracy.Reference(case, draw(case, CPU)))
        assert alive() is None
    finally:
        gc.enable()


def test_a_first_call_includes_the_trace_and_both_passes(monkeypatch):
    traces, trace = [], tracing.of_function
    monkeypatch.setattr(tracing, "of_function", lambda *arguments: traces.append(arguments) or trace(*arguments))
    case = replace(TINY, score="table", backward=True)
    inputs = draw(case, CPU)
    step = ours.from_scratch(case, inputs)
    assert not traces
    assert accuracy.Reference(case, inputs).error(step.results()) < 1e-5
    assert len(traces) == 1


def test_a_first_call_is_timed_in_a_new_process(tmp_path, monkeypatch):
    on_the_cpu("latency/score", monkeypatch, slice(-1, None))
    path = tmp_path / "results.json"
    assert main(["bench", "latency/score", "--json", str(path)]) == 0
    (row,) = report.load(path)[0].rows
    assert not row.refusals
    assert row.figures["empty cache"] > 1

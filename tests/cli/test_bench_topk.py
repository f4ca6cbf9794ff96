"""The `topk` suites of `undivided bench`, shrunk until they run on a CPU."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import undivided as ud
from undivided.cli import main
from undivided.cli.bench import clocks, graphs, limits, report
from undivided.cli.bench.suites import SUITES
from undivided.cli.bench.topk import layers, ours, rows, timing
from undivided.cli.bench.topk.accuracy import Reference
from undivided.cli.bench.topk.cases import TopKCase
from undivided.cli.bench.topk.layers import Layer

CPU = torch.device("cpu")
PARTS = [f"topk/{part}" for part in ("tokens", "tokens-backward", "blocks", "decode", "ordinary")]
TINY = TopKCase(queries=10, keys=32, heads=4, kv_heads=2, dim=16, dim_v=16, chosen=4)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(graphs, "LEAST_CALLS", 2)
    monkeypatch.setattr(graphs, "WIDTH", 8)
    monkeypatch.setattr(timing, "MOST_LAYERS", 2)
    monkeypatch.setattr(layers, "CHECKED_QUERIES", 4)
    monkeypatch.setattr(clocks, "ROUNDS", 1)
    monkeypatch.setattr(clocks, "MOST_REPEATS", 1)
    monkeypatch.setattr(limits, "measure", lambda device: limits.Rates(1e9, 1e10))
    for name in PARTS:
        suite = SUITES[name]
        monkeypatch.setitem(SUITES, name, replace(suite, cases=[*map(shrink, suite.cases)], device="cpu"))


def shrink(case):
    kv_heads = min(case.kv_heads, 2)
    sizes = {"queries": min(case.queries, 10), "batch": min(case.batch, 3), "heads": 3 * kv_heads, "kv_heads": kv_heads}
    sizes |= {"dim": case.dim // 8, "dim_v": case.dim_v // 8}
    return replace(case, keys=32, chosen=5, block=min(case.block, 4), page=min(case.page, 8), **sizes)


def test_one_name_runs_every_row_and_says_what_the_baselines_are(tmp_path, capsys):
    path = tmp_path / "results.json"
    assert main(["bench", "topk", "--json", str(path)]) == 0
    found = report.load(path)
    assert [(results.name, len(results.rows)) for results in found] == list(zip(PARTS, (4, 2, 4, 6, 4), strict=True))
    for results in found:
        for row in results.rows:
            assert row.errors["undivided"] < 6e-3
            assert row.ratio == pytest.approx(row.figures["undivided"] / row.figures[results.contenders[1]])
            assert row.backend == "blockwise"
        assert results.columns == results.contenders
    assert [results.rows[0].figures[results.contenders[1]] for results in found[:3]] == pytest.approx([640, 100, 9])
    case, figures = SUITES["topk/ordinary"].cases[0], found[-1].rows[0].figures
    assert figures["limit"] == pytest.approx(case.all_bytes() / 1e3)
    assert figures["gathering"] == pytest.approx(case.gathered_bytes() / 1e3)

    table, tables = capsys.readouterr().out, tmp_path / "tables.md"
    assert main(["bench", "--load", str(path), "--markdown", str(tables)]) == 0
    assert capsys.readouterr().out == table
    for text in (table, tables.read_text()):
        assert text.count("published figure from an H800") == 2
        assert "against the memory limit" in text


def test_a_refusal_is_a_result(tmp_path):
    path = tmp_path / "results.json"
    assert main(["bench", "topk", "--backend", "flash", "--json", str(path)]) == 0
    for results in report.load(path):
        assert results.columns == results.contenders[1:]
        assert all("indices" in row.refusals["undivided"] and row.ratio is None for row in results.rows)


@pytest.mark.parametrize("name", PARTS)
def test_other_keys_than_the_chosen_lose_the_ratio(name, monkeypatch):
    suite = SUITES[name]
    case = suite.cases[-1]
    function = "attention_with_cache" if case.page else "attention"
    attend = getattr(ud, function)
    monkeypatch.setattr(ud, function, lambda *qkv, indices, **rest: attend(*qkv, indices=indices[..., 1:], **rest))
    row = suite.measure(case)
    assert (row.fault, row.ratio) == ("wrong", None)


@pytest.mark.parametrize(("dim_v", "results"), [(16, 4), (8, 3)])
def test_the_output_and_every_gradient_are_checked(dim_v, results):
    case = replace(TINY, dim_v=dim_v, backward=True)
    layer = Layer(case, CPU)
    reference, right = Reference(case, layer), ours.attention(case, layer).results()
    assert len(right) == results
    for index, result in enumerate(right):
        for factor, error in ((1.5, 0.5), (torch.nan, 1)):
            wrong = [*right[:index], result * factor, *right[index + 1 :]]
            assert reference.error(wrong) == pytest.approx(error, abs=1e-2)


def test_the_timed_backward_has_a_gradient_for_every_query():
    case = replace(TINY, backward=True)
    step = ours.attention(case, Layer(case, CPU))
    timed, checked = (dq[0].flatten(1).any(1).tolist() for dq in (step.run()[0], step.results()[1]))
    assert all(timed)
    assert checked == [query % 3 == 0 for query in range(10)]


def test_pages_are_shuffled_and_v_is_a_view_of_k():
    layer = Layer(replace(TINY, batch=3, queries=1, dim_v=8, page=2), CPU)
    assert sorted(layer.table.flatten().tolist()) == list(range(48))
    assert (layer.table.diff() == 1).float().mean() < 0.5
    assert layer.v.data_ptr() == layer.k.data_ptr()


def test_work_counts_what_is_chosen():
    case = replace(TINY, batch=3, queries=2, block=2)
    per_key, per_query, per_list = 2 * 32 * 2, 4 * 32 * 2, 2 * 4 * 4
    assert case.flops() == 2 * 6 * 4 * 8 * 32
    assert replace(case, backward=True).flops() == 2.5 * case.flops()
    assert case.gathered_bytes() == 6 * 8 * per_key
    assert case.cache_bytes() == 3 * 14 * per_key  # two lists of 8 among 32 share 2
    assert replace(case, dim_v=8).cache_bytes() == case.cache_bytes() / 2
    assert case.all_bytes() == case.cache_bytes() + 6 * (per_query + per_list)
    assert replace(case, backward=True).all_bytes() == 2 * case.all_bytes() - 6 * per_list
    assert {rows.memory_limit(case) for case in rows.BLOCKS} == {48e12}


def test_rows_have_names_of_their_own():
    cases = [*rows.TOKENS, *rows.TOKENS_BACKWARD, *rows.BLOCKS, *rows.DECODE, *rows.ORDINARY]
    assert len(set(map(str, cases))) == len(cases)


def test_every_decoding_row_overflows_l2(monkeypatch):
    monkeypatch.undo()
    for size in (case.cache_bytes() for case in rows.DECODE):
        assert graphs.count_layers(size, timing.MOST_LAYERS) * size > 100e6


@pytest.mark.parametrize("case", [replace(TINY, backward=True), replace(TINY, queries=1, page=8)], ids=str)
def test_a_row_is_freed_without_the_collector(case, monkeypatch):
    drawn = []
    monkeypatch.setattr(timing, "Layer", lambda *given: drawn.append(weakref.ref(layer := Layer(*given))) or layer)
    timing.measure(case, CPU)  # a first call's imports leave cycles
    drawn.clear()
    gc.disable()
    try:
        timing.measure(case, CPU)
        assert {layer() for layer in drawn} == {None}
    finally:
        gc.enable()


@pytest.mark.parametrize(("name", "message"), [("topk/tokens", "not measured here"), ("topk/decode", "from bursts")])
def test_there_is_no_sustained_figure(name, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", name, "--sustained"])
    assert message in capsys.readouterr().err

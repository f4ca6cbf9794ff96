"""The suites of `undivided bench` that are timed in graphs, shrunk until they run on a CPU."""

import contextlib
import gc
import sys
import types
import weakref
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend

import undivided as ud
from support.fake_gpu import fake_gpu
from undivided.cli import main
from undivided.cli.bench import clocks, graphs, limits, peers, report
from undivided.cli.bench import ours as dense_ours
from undivided.cli.bench.cases import Case
from undivided.cli.bench.compare import compare
from undivided.cli.bench.engine import ours, rows, timing
from undivided.cli.bench.engine import peers as engine_peers
from undivided.cli.bench.engine.accuracy import Reference
from undivided.cli.bench.engine.cases import EngineCase, Requests
from undivided.cli.bench.engine.layers import Layer, ancestors
from undivided.cli.bench.report import Results, Row
from undivided.cli.bench.steps import Step
from undivided.cli.bench.suites import SUITES

CPU, GPU = torch.device("cpu"), torch.device("cuda")
ENGINE = [name for name in SUITES if name.startswith("engine/")]
ENGINE_ROWS = [case for name in ENGINE for case in SUITES[name].cases]
MIXED = EngineCase((Requests(1, 5, 21), Requests(2, 1, 9)), heads=4, kv_heads=2, dim=16, dim_v=16, page=4)
DRAFTS = replace(MIXED, requests=(Requests(2, 7, 12),))


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in {"MOST_LAYERS": 2, "LEAST_CALLS": 2, "WIDTH": 8}.items():
        monkeypatch.setattr(graphs, name, value)
    monkeypatch.setattr(clocks, "ROUNDS", 1)
    monkeypatch.setattr(limits, "BUFFER_BYTES", 1024)
    monkeypatch.setattr(limits, "MATRIX_SIDE", 8)
    yield
    limits.measure.cache_clear()


@pytest.fixture
def fa3(monkeypatch):
    """What the `fa3-fwd` wheel computes, from the arguments that it has."""

    def with_cache(q, k, v, *, cache_seqlens, causal, softmax_scale, qv=None, cu_seqlens_q=None, max_seqlen_q=None):
        assert q.dtype == k.dtype == v.dtype
        assert cache_seqlens.dtype == torch.int32
        assert cache_seqlens.max() <= k.shape[1]
        if qv is not None:
            q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
        options = {"kv_lengths": cache_seqlens, "causal": causal, "scale": softmax_scale}
        if cu_seqlens_q is None:
            return ud.attention(q, k, v, **options)
        assert max_seqlen_q == cu_seqlens_q.diff().max()
        return ud.attention_varlen(q, k, v, cu_seqlens_q, block_table=torch.arange(len(k))[:, None], **options)

    module = types.ModuleType("fa3_fwd_interface")
    module.__spec__ = ModuleSpec(module.__name__, None)
    module.flash_attn_with_kvcache = with_cache
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    monkeypatch.setattr(peers, "is_hopper", lambda device: True)


def shrink(case):
    requests = [Requests(min(count, 2), min(queries, 6), 19 + keys % 23) for count, queries, keys in case.requests[:4]]
    kv_heads = min(case.kv_heads, 2)
    heads = kv_heads * min(case.heads // case.kv_heads, 3)
    return replace(case, requests=tuple(requests), heads=heads, kv_heads=kv_heads, window=min(case.window, 8))


def on_the_cpu(name, monkeypatch):
    suite = SUITES[name]
    monkeypatch.setitem(SUITES, name, replace(suite, cases=[shrink(suite.cases[-1])], device="cpu"))


@pytest.mark.usefixtures("fa3")
@pytest.mark.parametrize("case", ENGINE_ROWS, ids=str)
def test_every_contender_is_right_in_every_engine_row(case):
    sdpa = partial(engine_peers.sdpa, kernel=SDPBackend.MATH)
    row = timing.compare(shrink(case), {"undivided": ours.attention, "fa3": engine_peers.fa3, "cudnn": sdpa}, CPU)
    decodes = len(case.requests) == 1 and case.queries[0] == 1 and not case.latent
    assert list(row.figures) == ["undivided", "fa3", "cudnn"][: 2 + decodes], row.refusals
    assert max(row.errors.values()) < 6e-3
    assert row.ratio
    assert row.backend


def test_every_cliff_is_right():
    suite = replace(SUITES["cliffs"], device="cpu")
    for case in dict.fromkeys(map(shrink, suite.cases)):
        row = suite.measure(case)
        assert row.errors["undivided"] < 6e-3, case
        assert row.ratio == pytest.approx(row.figures["undivided"] / row.figures["limit"])


def test_our_kernels_take_every_cliff():
    with fake_gpu() as gpu:
        for case in dict.fromkeys(map(shrink, rows.CLIFFS)):
            gpu.launches.clear()
            ours.attention(replace(case, backend="hopper"), Layer(case, CPU)).run()
            assert gpu.launches


@pytest.mark.parametrize("name", [*ENGINE, "cliffs"])
def test_rows_have_names_of_their_own_and_overflow_l2(name, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_LAYERS", 16)
    cases = SUITES[name].cases
    assert len(set(map(str, cases))) == len(cases)
    assert all(graphs.count_layers(case.cache_bytes()) * case.cache_bytes() > 100e6 for case in cases)


def test_the_largest_contiguous_cache_is_drawn_once():
    (case,) = SUITES["serving/peers"].cases
    assert graphs.count_layers(case.cache_bytes()) == 1


def test_pages_are_shuffled_and_only_those_in_use_are_drawn():
    layer = Layer(replace(MIXED, requests=(Requests(1, 1, 400), Requests(1, 1, 5)), latent=True, dim=24), CPU)
    assert layer.k.shape == (102, 4, 2, 24)
    assert sorted([*layer.table[0].tolist(), *layer.table[1, :2].tolist()]) == list(range(102))
    assert (layer.table[0].diff() == 1).float().mean() < 0.5
    for k, v in ((layer.k, layer.v), layer.contiguous):
        assert v.data_ptr() == k.data_ptr()


def test_a_node_sees_its_ancestors():
    seen = [row.nonzero().flatten().tolist() for row in ancestors(6, CPU)]
    assert seen == [[0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 4], [0, 2, 5]]


@pytest.mark.parametrize(
    ("case", "ignored"),
    [
        (MIXED, "causal"),
        (replace(MIXED, window=4), "window"),
        (replace(MIXED, fp8="cache"), "descale"),
        (replace(MIXED, fp8="all"), "descale"),
        (replace(DRAFTS, tree=True), "tree_mask"),
        (replace(DRAFTS, page=0, bias=True), "bias"),
        (replace(MIXED, requests=(Requests(1, 2, 21), Requests(1, 2, 9)), page=0, padding=True), "mask"),
    ],
    ids=str,
)
def test_an_ignored_argument_is_wrong_and_has_no_ratio(case, ignored, monkeypatch):
    name = "attention_varlen" if case.page else "attention"
    attend = getattr(ud, name)

    def ignoring(*qkv, **keywords):
        del keywords[ignored]
        return attend(*qkv, **keywords)

    suite = replace(SUITES["cliffs"], device="cpu")
    assert suite.measure(case).ratio
    monkeypatch.setattr(ud, name, ignoring)
    row = suite.measure(case)
    assert (row.fault, row.ratio) == ("wrong", None)


def test_the_longest_sequence_is_checked_on_its_own():
    case = replace(MIXED, requests=(Requests(1, 1, 1), Requests(1, 1, 2048), Requests(1, 1, 1)))
    layer = Layer(case, CPU)
    (out,) = ours.attention(case, layer).results()
    out[1] *= 1.1
    assert Reference(case, layer).error(out) == pytest.approx(0.1, abs=5e-3)


def test_work_counts_what_is_visible():
    per_pair, per_key, per_query = 2 * 4 * 32, 2 * 32 * 2, 4 * 32 * 2
    assert MIXED.flops() == (17 + 18 + 19 + 20 + 21 + 2 * 9) * per_pair
    assert MIXED.all_bytes() == (21 + 2 * 9) * per_key + 7 * per_query
    assert replace(MIXED, window=10).flops() == (5 * 10 + 2 * 9) * per_pair
    assert replace(MIXED, window=10).cache_bytes() == (14 + 2 * 9) * per_key
    assert replace(MIXED, fp8="cache", latent=True).cache_bytes() == MIXED.cache_bytes() / 4
    assert replace(DRAFTS, padding=True).flops() == 2 * 7 * 12 * per_pair
    assert replace(DRAFTS, bias=True).all_bytes() == DRAFTS.all_bytes() + 4 * 7 * 12 * 2


def test_a_limit_is_the_slower_of_memory_and_products(monkeypatch):
    monkeypatch.setattr(clocks, "take_turns", lambda *_: {"copy": 4, "read": 1, "product": 2})
    rates = limits.measure(CPU)
    assert rates == (1024, 512)
    assert (rates.limit(2048, 512), rates.limit(1024, 1536)) == (2, 3)


def test_a_graph_has_a_product_before_each_layers_call(monkeypatch):
    events, out = [], torch.zeros(1)

    @contextlib.contextmanager
    def noting(name):
        events.append(name)
        yield
        events.append(f"end of {name}")

    monkeypatch.setattr(graphs, "LEAST_CALLS", 3)
    model = graphs.Model(2, CPU)
    model.device = GPU
    monkeypatch.setattr(torch, "mm", lambda *_: events.append("product"))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: mock.Mock(replay=lambda: events.append("replay")))
    monkeypatch.setattr(torch.cuda, "graph", lambda graph: noting("capture"))
    layers = [Step(lambda name=name: events.append(name) or [out], list, partial(noting, "scope")) for name in "ab"]
    replay = model.capture(layers)
    captured = ["product", "a", "product", "b"] * 2
    assert events == ["scope", "product", "a", "capture", *captured, "end of capture", "end of scope"]
    assert replay.layers == layers

    events.clear()
    assert replay.results()[0].isnan().all()  # since this graph writes nothing
    assert "product" not in events


def test_a_figure_is_without_the_products(monkeypatch):
    model, replay = graphs.Model(2, CPU), Step(list, list)
    times = {id(model.products): iter([1, 3, 2]), id(replay): iter([7, 9, 50])}
    monkeypatch.setattr(clocks, "ROUNDS", 3)
    monkeypatch.setattr(clocks, "device_seconds", lambda step, *_: next(times[id(step)]))
    monkeypatch.setattr(clocks, "sustain", lambda *_: {"ours": 12})
    assert model.time({"ours": replay}, sustained_seconds=1) == ({"ours": 3}, {"ours": 5})


def test_decoding_rows_run_in_graphs_over_layers_of_their_own(monkeypatch):
    caches = []

    def contender(case, inputs):
        caches.append(inputs.k)
        return dense_ours.attention(case, inputs)

    monkeypatch.setattr(graphs.Model, "time", lambda *_: ({"ours": 5}, None))
    row = compare(Case(2, 24, 4, 2, 16, 16, decode=True), {"ours": contender}, CPU)
    assert (row.figures, row.inaccurate) == ({"ours": 5}, False)
    assert not torch.equal(*caches)


def test_no_garbage_is_left_for_a_capture(monkeypatch):
    earlier = mock.Mock()
    earlier.itself, alive = earlier, weakref.ref(earlier)
    gc.collect()  # which makes it old, so that no ordinary collection comes by
    del earlier
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock)
    monkeypatch.setattr(torch.cuda, "graph", contextlib.nullcontext)
    assert graphs._record(lambda: [alive()])() == [None]


def test_a_row_is_freed_without_the_collector():
    """Its caches take gigabytes, and collecting a graph would break a later capture."""
    layers = []

    def contender(case, layer):
        layers.append(weakref.ref(layer))
        return ours.attention(case, layer)

    contenders = {"undivided": contender, **engine_peers.PEERS}
    timing.compare(MIXED, contenders, CPU)  # a first call's imports leave cycles
    gc.collect()
    gc.disable()
    try:
        timing.compare(MIXED, contenders, CPU)
        assert not any(layer() for layer in layers)
    finally:
        gc.enable()


@pytest.mark.usefixtures("fa3")
def test_one_name_runs_all_six_with_the_usual_options(tmp_path, monkeypatch):
    for name in ENGINE:
        on_the_cpu(name, monkeypatch)
    path = tmp_path / "results.json"
    options = ["--peers", "fa3", "--backend", "math", "--sustained", "--seconds", "0.001", "--json", str(path)]
    assert main(["bench", "engine", *options]) == 0
    found = report.load(path)
    parts = ["steps", "mixed", "drafts", "fp8-serving", "small-pages", "latent"]
    assert [results.name for results in found] == [f"engine/{part}" for part in parts]
    for results in found:
        assert results.contenders == results.columns == ["undivided", "fa3"]
        assert results.rows[0].backend == "math"
        assert results.rows[0].sustained_ratio


def test_cliffs_are_saved_with_the_rates_and_shown_again(tmp_path, monkeypatch, capsys):
    on_the_cpu("cliffs", monkeypatch)
    path = tmp_path / "results.json"
    assert main(["bench", "cliffs", "--json", str(path)]) == 0
    table = capsys.readouterr().out
    assert "case undivided limit ratio" in " ".join(table.split())
    assert "GB/s" in table
    assert main(["bench", "--load", str(path), "--plot", str(tmp_path / "chart.png")]) == 0
    assert capsys.readouterr().out == table


def test_rows_over_the_allowance_stand_out(tmp_path, capsys):
    found = [Row(name, {"undivided": 10 * ratio, "limit": 10}, ratio=ratio) for name, ratio in (("a", 1.5), ("b", 6))]
    saved, tables = tmp_path / "results.json", tmp_path / "tables.md"
    report.save([Results("cliffs", "", "microseconds", "a GPU", ["undivided", "limit"], found, 1.5)], saved)
    assert main(["bench", "--load", str(saved), "--markdown", str(tables)]) == 0
    assert "a 15.0 10.0 1.50 b 60.0 10.0 (!) 6.00" in " ".join(capsys.readouterr().out.split())
    assert tables.read_text().splitlines()[6:] == [
        "| a | 15.0 | 10.0 | 1.50 |",
        "| b | 60.0 | 10.0 | (!) 6.00 |",
        "",
        "- geometric mean 3.000 over 2 of 2 rows, worst 6.000 (b)",
        "- 1 of 2 rows take over 1.5 times their limit (!)",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("engine", "needs a CUDA GPU"), ("cliffs --tiny", "no --tiny form"), ("cliffs --sustained", "come from bursts")],
)
def test_what_cannot_run_is_refused(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments.split()])
    assert message in capsys.readouterr().err

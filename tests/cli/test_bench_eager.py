"""The host and model suites, shrunk to run on a CPU."""

import sys
from itertools import count

import pytest
import torch
from torch.testing import assert_close

import undivided as ud
from support.spies import forward_problems
from undivided.cli import main
from undivided.cli.bench import host, report
from undivided.cli.bench.models import caches, rows, timing, topk_rows
from undivided.cli.bench.models.cases import ModelCase
from undivided.cli.bench.models.running import Workload
from undivided.cli.bench.suites import SUITES

CPU = torch.device("cpu")
MODELS = SUITES["models-short"].shrunk("cpu")
PADDED_BERT = ModelCase(rows.BERT, "infer", 32, 128, "right-padded")
# Rows that differ only in size are the same once shrunk.
DISTINCT = {
    (case.model.architecture, case.task, case.layout, case.dtype): case for case in (*rows.SHORT, *rows.LONG)
}.values()


@pytest.fixture(autouse=True)
def one_core_and_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads slow such small steps down many times over
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def transformers():
    transformers = pytest.importorskip("transformers")
    verbosity = transformers.logging.get_verbosity()
    yield transformers
    transformers.logging.set_verbosity(verbosity)


def run(arguments, folder):
    status = main(["bench", *arguments, "--tiny", "--json", str(folder / "results.json")])
    return status, *report.load(folder / "results.json")


def test_every_host_row_has_a_ratio(tmp_path):
    status, results = run(["host"], tmp_path)
    assert status == 0
    assert [row.case for row in results.rows] == list(host.CASES)
    assert all(row.ratio == row.figures["sdpa"] / row.figures["undivided"] for row in results.rows)


def test_host_calls_alternate_and_no_query_address_recurs(monkeypatch):
    calls = []

    def contender(name):
        return lambda q, number: calls.append((name, number, q.data_ptr())) or q

    monkeypatch.setitem(host.CASES, "plain", lambda device: (contender("ours"), contender("sdpa")))
    host.measure("plain", CPU, tiny=True)
    names, numbers, addresses = zip(*calls[:-2], strict=True)
    assert names == ("ours", "ours", "sdpa", "sdpa") * 2
    assert numbers == (0, 1, 0, 1, 2, 3, 2, 3)
    assert len(set(addresses)) == 8


@pytest.mark.parametrize(
    ("result", "shown"), [(torch.clone, "wrong"), (lambda q: q * torch.nan, "wrong"), (lambda q: 1 / 0, "failed")]
)
def test_a_host_row_without_a_ratio_fails_and_the_others_go_on(result, shown, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ud, "attention_varlen", lambda q, *_, **__: result(q))
    status, results = run(["latency/host", "--rows", "ENGINE", "--rows", "plain"], tmp_path)
    assert status == 1
    assert [(row.case, bool(row.ratio), row.fault) for row in results.rows] == [
        ("plain", True, ""),
        ("engine", False, shown),
    ]
    printed = capsys.readouterr().out
    assert "1 of 2 rows failed" in printed
    assert "failed in engine: " in printed


def test_the_chosen_back_end_runs_the_host_rows(tmp_path):
    status, results = run(["host", "--rows", "plain", "--backend", "hopper"], tmp_path)
    assert status == 1
    assert "hopper" in results.rows[0].failure


@pytest.mark.parametrize("case", DISTINCT, ids=str)
def test_every_model_row_has_a_ratio(case, transformers, monkeypatch):
    if case.model.from_timm:
        pytest.importorskip("timm")
    monkeypatch.setattr(timing, "WARM_UP_STEPS", 1)
    row = timing.measure(case, CPU, tiny=True)
    assert row.errors["undivided"] < 0.05, row.failure
    if case.model is rows.GEMMA and not transformers.Gemma2ForCausalLM._supports_sdpa:
        assert (row.ratio, row.failure) == (None, "sdpa did not run")
    else:
        assert row.ratio == row.figures["undivided"] / row.figures["sdpa"]


@pytest.mark.usefixtures("transformers")
def test_every_row_of_models_that_choose_their_keys_has_a_ratio(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "WARM_UP_STEPS", 1)
    status, results = run(["models-topk"], tmp_path)
    assert [(row.case, row.failure) for row in results.rows if not row.ratio] == []
    assert (status, len(results.rows)) == (0, len(topk_rows.ROWS))
    assert results.rows[-1].case == "DeepSeek V4 infer 1x8192 against eager"


@pytest.mark.usefixtures("transformers")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [case for case in topk_rows.ROWS if case.task == "decode"], ids=str)
def test_every_decoding_step_continues_the_same_cache(case, monkeypatch):
    monkeypatch.setattr(caches, "CHUNK", 24)
    workload, ran = Workload.build(case.shrunk(), CPU), forward_problems(monkeypatch)
    with workload.using("undivided"):
        first, *others = (workload.step() for _ in range(6))
    assert all(torch.equal(first, other) for other in others)
    ((seq_q, seq_k, gathers),) = {(x.q.shape[1], x.k.shape[1], x.indices is not None) for x in ran}
    if case.model is topk_rows.DEEPSEEK_V4:  # a window of 8, and a key for each 4 tokens, perhaps an unfinished one too
        assert (seq_q, gathers) == (1, False)
        assert seq_k in (24, 25)
    else:
        assert (seq_q, seq_k, gathers) == (1, 65, True)


def test_padded_and_packed_batches():
    padded = rows.LLAMA.draw(ModelCase(rows.LLAMA, "train", 3, 8, "right-padded"))
    assert padded["attention_mask"].sum(1).tolist() == [8, 6, 4]
    assert_close(padded["labels"] == -100, padded["attention_mask"] == 0)
    left = rows.LLAMA.draw(ModelCase(rows.LLAMA, "generate", 2, 4, "left-padded"))
    assert left["attention_mask"].tolist() == [[1, 1, 1, 1], [0, 0, 1, 1]]
    (positions,) = rows.LLAMA.draw(ModelCase(rows.LLAMA, "train", 1, 16384, "packed"))["position_ids"]
    assert (positions == 0).nonzero().flatten().tolist() == [0, 655, 3768, 4096, 6717, 11796, 12943, 15237]


def test_a_lost_mask_is_wrong(transformers, monkeypatch):
    def unmasked(module, q, k, v, *_, **__):
        return ud.attention(q, k, v, layout="bhsd").transpose(1, 2), None

    workload = Workload.build(PADDED_BERT.shrunk(), CPU)
    monkeypatch.setattr(Workload, "build", lambda *_: workload)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "undivided", unmasked)
    row = MODELS.measure(PADDED_BERT)
    assert (row.ratio, row.fault) == (None, "wrong")
    assert row.failure.startswith("differs from sdpa: attention")


def test_a_model_that_stays_on_sdpa_fails(transformers, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "set_attn_implementation", lambda *_: None)
    row = MODELS.measure(PADDED_BERT)
    assert (row.ratio, row.fault) == (None, "failed")
    assert "undivided did not take over" in row.failure


@pytest.mark.usefixtures("transformers")
def test_a_model_figure_is_the_median_of_rounds_in_alternating_order(monkeypatch):
    turns, slowing = [], count(1)

    def seconds(workload, name, steps, device):
        turns.append((name, steps))
        return next(slowing) if len(turns) > 4 else {"undivided": 0.05, "sdpa": 0.4}[name]

    monkeypatch.setattr(timing, "_seconds", seconds)
    row = timing.measure(PADDED_BERT.shrunk(), CPU, tiny=False)
    ours, sdpa = ("undivided", 3), ("sdpa", 1)
    assert turns[4:] == [ours, sdpa, sdpa, ours, ours, sdpa, sdpa, ours, ours, sdpa]
    assert row.figures == {"undivided": 1 / 5, "sdpa": 1 / 6}


@pytest.mark.parametrize(("task", "noise", "pairs"), [("decode", 1.01, 4), ("decode", 1.2, 16), ("train", 1.2, 4)])
def test_pairs_have_equal_turns_in_both_orders_and_go_on_while_decoding_ones_disagree(task, noise, pairs):
    turns = []

    def turn(name, steps):
        turns.append((name, steps))
        return noise if len(turns) == 1 else 1

    times = timing.in_pairs(ModelCase(topk_rows.GLM_5, task, 1, 8), turn, {"a": 0.01, "b": 0.03})
    assert turns == [("a", 5), ("b", 5), ("b", 5), ("a", 5)] * (pairs // 2)
    assert times == pytest.approx({"a": 1, "b": 1})


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize("slow_turns", [range(3), range(1, 4), range(3, 18), range(5, 32)])
def test_a_spell_of_a_slow_host_does_not_move_the_ratio_of_pairs(names, slow_turns):
    numbers, true = count(), {"a": 0.02, "b": 0.022}

    def turn(name, _steps):
        return true[name] * (1.5 if next(numbers) in slow_turns else 1)

    times = timing.in_pairs(ModelCase(topk_rows.GLM_5, "decode", 1, 8), turn, {name: true[name] for name in names})
    assert times["b"] / times["a"] == pytest.approx(1.1)


def test_without_timm_only_its_rows_fail(transformers, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "timm", None)
    status, results = run(["models-long", "models-short", "--rows", "base infer", "--rows", "swin"], tmp_path)
    assert status == 1
    assert [bool(row.ratio) for row in results.rows] == [True, False]
    assert f"transformers {transformers.__version__}" in results.machine
    assert "failed in Swin-T train 64x224: timm is not installed" in capsys.readouterr().out


def test_without_transformers_the_command_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "models-short", "--tiny"])
    assert 'pip install ".[bench-models]"' in capsys.readouterr().err

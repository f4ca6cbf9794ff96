"""A call that takes a shortcut must get what the checks would have made of it, be that a problem or an error."""

import contextlib
from unittest import mock

import pytest
import torch

import undivided as ud
from support.fake_gpu import fake_gpu
from support.spies import forward_problems
from undivided.api import shortcuts
from undivided.api.arguments import caches, problems
from undivided.backends import dispatch, hopper
from undivided.core import value_checks
from undivided.core.spec import TREES
from undivided.ops import appends


def zeros(*shape, dtype=torch.float16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


Q, KV, POOL, TABLE = zeros(2, 5, 4, 8), zeros(2, 6, 2, 8), zeros(4, 4, 2, 8), ints([0, 1], [2, 3])
NEW = zeros(2, 1, 2, 8)
DENSE = {"q": Q, "k": KV, "v": KV}
PACKED = {"q": Q[0], "k": KV[0, :5], "v": KV[0, :5], "cu_seqlens_q": ints(0, 2, 5)}
CACHED = {"q": Q, "k_cache": KV, "v_cache": KV, "cache_lengths": ints(1, 2)}
SHARED = {"causal": True, "window": (1, 0), "q_offset": 1, "scale": 1.0, "softcap": 1.0, "return_lse": True}
CALLS = {
    "plain": (ud.attention, DENSE),
    "options": (ud.attention, DENSE | SHARED | {"deterministic": True, "sinks": zeros(4), "alibi_slopes": zeros(4)}),
    "top_left": (ud.attention, DENSE | {"causal": "top_left", "dropout": 0.5}),
    "lengths": (ud.attention, DENSE | {"kv_lengths": ints(3, 6), "q_lengths": ints(1, 5), "q_offset": ints(0, 1)}),
    "mask": (ud.attention, DENSE | {"mask": zeros(2, 1, 5, 6, dtype=torch.bool), "bias": zeros(1, 4, 1, 6)}),
    "few_axes": (ud.attention, DENSE | {"mask": zeros(5, 6, dtype=torch.bool), "bias": zeros(4, 1, 6)}),
    "int64": (ud.attention_with_cache, CACHED | {"k": NEW, "v": NEW, "cache_lengths": ints(1, 2).long()}),
    "Mask": (ud.attention, DENSE | {"mask": ud.masks.from_dense(zeros(5, 6, dtype=torch.bool))}),
    "packed": (ud.attention_varlen, PACKED | {"max_seqlen_q": 3}),
    "paged": (ud.attention_varlen, PACKED | {"k": POOL, "v": POOL, "kv_lengths": ints(3, 8), "block_table": TABLE}),
    "cached": (ud.attention_with_cache, CACHED | {"k": NEW, "v": NEW, "bias": zeros(2, 1, 5, 6)}),
    "paged_cache": (ud.attention_with_cache, CACHED | {"k_cache": POOL, "v_cache": POOL, "block_table": TABLE}),
    "tree": (ud.attention_varlen, PACKED | {"tree_mask": zeros(5, 3, dtype=torch.bool)}),
    "out": (ud.attention_with_cache, CACHED | {"out": torch.zeros_like(Q)}),
    "score": (ud.attention, DENSE | {"score": ud.scores.relative(zeros(4, 3), 1), "return_max": True}),
    "indices": (ud.attention, DENSE | {"indices": ints(0, -1).expand(2, 5, 2, 2), "index_block": 2}),
    "write": (ud.write_cache, {"k_cache": POOL, "v_cache": POOL, "slots": ints(0, 5), "k": NEW[:, 0], "v": NEW[:, 0]}),
}
MODES = [torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16), lambda: ud.use_backends("math")]


def others(value):
    """Values near this one, valid or not."""
    yield from (None, "a", 0, 1, -1, 2, 2**40, 1.0, True, False, (1.0, 0), (True, 0), [1, 0], (2, 0), ints(1, 1))
    if isinstance(value, ud.masks.Mask):
        yield from (ud.masks.from_dense(zeros(*shape, dtype=torch.bool)) for shape in ((5, 7), (3, 5, 6), (5, 6)))
        yield ud.masks.prefix(ints(2))
    if isinstance(value, ud.scores.Score):
        tables = zeros(4, 2), zeros(4, 0), zeros(5, 3), zeros(1, 3), zeros(4, 3, device="meta"), zeros(4, 3).float()
        yield from (ud.scores.relative(x, 2) for x in (*tables, zeros(4, 3, requires_grad=True)))
        yield ud.scores.function(lambda score, b, h, p, j, x, y: score + y)(*value._tensors)
    if not isinstance(value, torch.Tensor):
        return
    yield from (value.clone(), value.double(), value.long(), value.to("meta"), value[None], value[..., None], value[0])
    yield torch.stack([value, value], -1)[..., 0]
    if value.is_floating_point():
        yield value.clone().requires_grad_()
    for axis, size in enumerate(value.shape):
        yield from (value.index_select(axis, torch.arange(n) % size) for n in (0, 1, size - 1, size + 1))
        yield value.narrow(axis, 0, 1).expand_as(value)


def outline(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.is_contiguous(), value.grad_fn is None
    return (*map(outline, value),) if isinstance(value, tuple) else (type(value), value)


@pytest.fixture(params=["hopper", "blockwise"])
def outcome(request, monkeypatch):
    """Of a call: its error, or its result and the problems that ran. Values go unread, as on a GPU."""
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)
    monkeypatch.setattr(dispatch, "_PROCESS_CANDIDATES", f"{request.param},math")
    # A bound on the lengths says nothing once it is beyond them.
    ran = forward_problems(monkeypatch, lambda problem: problem._replace(max_seqlen_q=None, max_seqlen_k=None))

    def outcome(function, arguments):
        ran.clear()
        try:
            return outline((function(**arguments), *ran))
        except (TypeError, ValueError, AttributeError) as error:
            return type(error), str(error)

    with fake_gpu():
        yield outcome


@pytest.mark.parametrize(("function", "arguments"), CALLS.values(), ids=CALLS)
def test_a_call_near_a_known_one_fares_as_it_would_alone(outcome, function, arguments):
    changes = [({name: other}, contextlib.nullcontext) for name, value in arguments.items() for other in others(value)]
    if "k" in arguments and function is not ud.attention_with_cache:
        changes += [({"k": other, "v": other}, contextlib.nullcontext) for other in others(arguments["k"])]
    for change, mode in (*changes, *(({}, mode) for mode in MODES)):
        shortcuts.forget()
        with mode():
            alone = outcome(function, arguments | change)
        shortcuts.forget()
        function(**arguments)
        with mode():
            assert outcome(function, arguments | change) == alone, change


@pytest.mark.parametrize(("function", "arguments"), CALLS.values(), ids=CALLS)
def test_a_known_call_runs_no_check(function, arguments, monkeypatch):
    monkeypatch.setattr(hopper, "FEATURES", hopper.FEATURES | TREES)  # no kernel runs
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)
    monkeypatch.setattr(dispatch, "_PROCESS_CANDIDATES", "hopper")
    with fake_gpu():
        first = outline(function(**arguments))
        for owner, name in ((problems, "dense"), (problems, "packed"), (caches, "cached"), (caches, "slotted")):
            monkeypatch.delattr(owner, name)
        monkeypatch.delattr(dispatch, "choose")
        assert outline(function(**arguments)) == first


@pytest.mark.parametrize("name", ["plain", "few_axes", "packed", "paged_cache"])
def test_a_known_call_under_autocast_is_cast_again(outcome, name):
    function, arguments = CALLS[name]
    arguments = arguments | {"q": arguments["q"].float().requires_grad_("cache" not in name)}
    with torch.autocast("cpu", torch.bfloat16):
        first = outcome(function, arguments)
        with mock.patch.object(problems, "_qkv", side_effect=AssertionError):
            assert outcome(function, arguments) == first
    assert first[0][1] in (torch.bfloat16, torch.float16)
    assert outcome(function, arguments)[0] in (TypeError, ValueError)


def test_the_append_of_a_known_call_gets_converted_integers(monkeypatch):
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)
    with fake_gpu(), mock.patch.object(appends, "run", wraps=appends.run) as run:
        for _ in range(2):
            given = {"k": NEW, "v": NEW, "block_table": TABLE.long(), "backend": "hopper"}
            ud.attention_with_cache(Q, POOL, POOL, ints(1, 2).long(), **given)
            (job,) = run.call_args.args
            assert job.starts.dtype == job.block_table.dtype == torch.int32


def test_a_growing_cache_is_checked_once_for_each_power_of_two():
    cache = zeros(2, 300, 2, 8)
    with fake_gpu(), mock.patch.object(problems, "dense", wraps=problems.dense) as checked:
        for length in range(64, 300):
            ud.attention(Q, cache[:, :length], cache[:, :length], q_offset=length, causal=True, backend="hopper")
    assert checked.call_count == 3


def test_values_on_the_cpu_are_checked_in_every_call():
    for backend in ("blockwise", "hopper"):
        with fake_gpu():
            ud.attention(**DENSE, kv_lengths=ints(3, 6), backend=backend)
            with pytest.raises(ValueError, match=r"kv_lengths\[1\] must be between 0 and 6"):
                ud.attention(**DENSE, kv_lengths=ints(3, 7), backend=backend)


def test_the_switch_for_determinism_is_read_in_every_call(monkeypatch):
    ran = forward_problems(monkeypatch)
    try:
        for switch in (False, True, False):
            torch.use_deterministic_algorithms(switch)
            ud.attention(**DENSE)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [problem.options.deterministic for problem in ran] == [False, True, False]


def test_lengths_that_a_back_end_refuses_take_no_shortcut_to_it():
    q = zeros(1, 1, 1, 8)
    with fake_gpu():
        ud.attention(q, *[q.expand(1, 2**29, 1, 8)] * 2, backend="hopper")
        with pytest.raises(ValueError, match=r"at most 2\^29 rows"):
            ud.attention(q, *[q.expand(1, 2**29 + 1, 1, 8)] * 2, backend="hopper")


@pytest.mark.parametrize("first", [0, 1])
def test_strided_slots_are_copied_after_a_call_with_too_few_to_need_that(first, monkeypatch):
    """A column of a table counts as contiguous while it has at most one entry."""
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)
    column, new = ints([0, 1], [2, 3], [4, 5])[:, 0], zeros(3, 2, 8)
    with mock.patch.object(appends, "run") as run:
        for tokens in (first, 3):
            ud.write_cache(POOL, POOL, column[:tokens], new[:tokens], new[:tokens])
    assert run.call_args.args[0].starts.is_contiguous()


def test_an_array_for_a_window_gets_the_error_of_the_checks():
    with pytest.raises(TypeError, match="window must be a pair"):
        ud.attention(**DENSE, window=torch.tensor([1, 0]).numpy())

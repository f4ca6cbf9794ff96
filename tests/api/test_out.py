"""`out=` gets what the call would have returned, and nothing beside it changes."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import undivided as ud
from support import targets
from support.cache_cases import LATENT, CacheCase, cached
from support.caches import Stored
from support.calls import arrange, build, integers
from support.cases import Case, packed
from support.fake_gpu import fake_gpu
from support.oracle import assert_identical
from support.targets import INTERPRETED, LSE, Target, on
from undivided.api.arguments import outputs
from undivided.core import value_checks

# They take every writer of the Hopper kernels: from registers, staged through TMA, and the merge of splits.
CASES = {
    "short": Case(seq_q=70, seq_k=75, q_lengths=(70, 9), kv_lengths=(75, 30)),
    "staged": Case(seq_q=150, seq_k=300, dim=128, q_lengths=(150, 70)),
    "bhsd": Case(seq_q=70, seq_k=300, dim=72, layout="bhsd", causal=True),
    "batch_axes": Case(batch=(2, 2), seq_q=5, seq_k=9),
    "packed": packed((130, 0, 7), spare=(5, 5), causal=True),
    "split": cached([1300, 3], seq_q=2, append=2, heads=4, kv_heads=1),
    "paged-mixed": cached((900, 20, 1), 16, queries=(1, 20, 0)),
    "fp8_q": cached([130], capacity=130, seq_q=70, heads=2, fp8="qkv", cache=False, causal=False),
    "latent": cached([600], **LATENT),
}
ALIGNED = ("contiguous", "wider", "heads_outside", "seq_outside", "fused_after_heads")
UNALIGNED = ("odd_row_pitch", "every_second_channel", "unaligned")
TARGETS = [Target("cpu", name) for name in ("blockwise", "flash")]
TARGETS += [targets.GENERAL, targets.SHORT, *(Target("cuda", name) for name in ("triton", "flash", "blockwise"))]


def call_of(case, device):
    return Stored(case, device).call if isinstance(case, CacheCase) else build(case, device)


def guarded(call, strides):
    """An output of NaN amid more NaN, and all its memory."""
    out = arrange(call.q.new_full((*call.q.shape[:-1], call.v.shape[-1]), torch.nan, dtype=call.out_dtype), strides)
    return out, out.new_empty(0).set_(out.untyped_storage())


def check(target, case, all_strides):
    call = call_of(case, target.device)
    expected = target.run(call, LSE, poison=False)
    for strides in all_strides:
        out, memory = guarded(call, strides)
        version = out._version
        assert_identical(expected, target.run_into(call, out))
        assert out._version > version
        assert memory.isnan().sum() == len(memory) - out.numel(), strides
    assert_identical(expected, target.run(call, LSE, poison=False))


@on(TARGETS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.usefixtures("no_gpu_but_hopper")
def test_out_alone_is_written(case, target):
    check(target, case, (*ALIGNED, *UNALIGNED) if target.device == "cuda" else ("wider", "every_second_channel"))


@pytest.mark.skipif(not INTERPRETED, reason="test_triton.py runs it under Triton's interpreter")
@pytest.mark.parametrize("case", [Case(seq_q=5, seq_k=9, q_lengths=(5, 2)), cached([600], heads=2, kv_heads=1, dim=16)])
def test_interpreted_kernels(case):
    check(Target("cpu", "triton"), case, ("wider", "odd_row_pitch"))


def hopper_outputs(launch):
    """The address and the three strides that each of its writers is given."""
    fields = {name.replace("call.out.", "out."): value for name, (value, _) in launch.fields().items()}
    if "out.data" in fields:
        yield fields["out.data"], [fields[f"out.{axis}_stride"] for axis in ("batch", "row", "head")]
        if fields.get("out_map.address"):
            row, head, batch = fields["out_map.geometry"][4:7]
            yield fields["out_map.address"], [batch // 2, row // 2, head // 2]


def triton_outputs(launch):
    strides = [launch.numbers[f"call.out.{axis}_stride"] for axis in ("batch", "row", "head")]
    yield launch.pointers["call.out.data"], strides


def fake_triton():
    return pytest.importorskip("support.fake_triton").fake_triton()


@pytest.mark.parametrize(
    ("backend", "fake", "read"),
    [("hopper", fake_gpu, hopper_outputs), ("triton", fake_triton, triton_outputs)],
    ids=["hopper", "triton"],
)
def test_our_kernels_are_given_out_if_its_rows_are_aligned(backend, fake, read, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(targets, "_on_hopper", lambda: True)
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)
    target, counts = Target("cpu", backend), {}
    for name, case in CASES.items():
        call = call_of(case, "cpu")
        with fake() as gpu:
            for strides in (*ALIGNED, *UNALIGNED, "wider", None) if not target.refusal(call, LSE) else ():
                gpu.launches.clear()
                out = target.run(call, LSE)["out"] if strides is None else guarded(call, strides)[0]
                if strides is not None:
                    target.run_into(call, out)
                given = [each for launch in gpu.launches for each in read(launch)]
                counts[name] = len(given)
                is_in_place = strides not in UNALIGNED
                flat = out[None] if out.ndim == 3 else out.flatten(0, -4)
                for address, steps in given:
                    assert (address == out.data_ptr()) == is_in_place, (name, strides)
                    for size, step, wanted in zip(flat.shape, steps, flat.stride(), strict=False):
                        assert step == wanted or size == 1 or not is_in_place, (name, strides)
    assert min(counts.values()) == 1
    assert (counts["split"], counts["staged"]) == (1 if backend == "hopper" else 2, 2)  # Triton merges in a launch


@pytest.mark.parametrize("function", [ud.attention, ud.attention_varlen, ud.attention_with_cache])
def test_a_new_out_keeps_the_shortcut(function, monkeypatch):
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)
    rank, rest = 4 - (function is ud.attention_varlen), [] if function is ud.attention else [integers([0, 1], "cpu")]
    k = torch.zeros((2, 4, 1, 8)[-rank:], dtype=torch.float16)
    with fake_gpu() as gpu, mock.patch.object(outputs, "check", wraps=outputs.check) as checked:
        for tokens in (4, 5, 7):
            q, out = torch.zeros((2, *(2, tokens, 1, 8)[-rank:]), dtype=torch.float16)
            assert function(q, k, k, *rest, out=out, backend="hopper") is out
            assert next(hopper_outputs(gpu.launches[-1]))[0] == out.data_ptr()
        assert checked.call_count == 1
        with pytest.raises(ValueError, match="overlaps q"):
            function(q, k, k, *rest, out=q, backend="hopper")


def test_batch_axes_that_do_not_merge():
    call = build(replace(CASES["batch_axes"], dtype=torch.float32), "cpu")
    out = torch.empty_like(call.q).transpose(0, 1)
    assert ud.attention(*call[:3], out=out) is out
    assert torch.equal(out, ud.attention(*call[:3]))


def test_a_call_without_keys_writes_zeros():
    q, k = torch.ones(1, 2, 1, 8), torch.ones(1, 0, 1, 8)
    assert not ud.attention(q, k, k, out=torch.ones_like(q)).any()


def step():
    q, k, v, out = torch.ones(4, 2, 1, 2, 8, dtype=torch.float16)
    k_cache, v_cache = (torch.zeros(2, 3, 2, 8, dtype=torch.float16) for _ in "kv")
    lengths = integers([0, 1], "cpu")
    return {"q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_lengths": lengths, "k": k, "v": v, "out": out}


ERRORS = [
    (lambda x: "a", TypeError, "out must be a tensor"),
    (lambda x: x["out"].float(), TypeError, "out must have dtype torch.float16"),
    (lambda x: x["out"].to_sparse(), TypeError, "out must be a plain tensor"),
    (lambda x: x["out"].to("meta"), ValueError, "out must be on the same device"),
    (lambda x: x["out"][..., :4], ValueError, r"out must have shape .* = \(2, 1, 2, 8\)"),
    (lambda x: x["out"].clone().requires_grad_(), ValueError, "a call with out has no gradient"),
    (lambda x: x["out"][:1].expand(2, -1, -1, -1), ValueError, "out must not overlap itself"),
    (lambda x: x["out"].as_strided((2, 1, 2, 8), (8, 8, 8, 1)), ValueError, "out must not overlap itself"),
    (lambda x: x["q"], ValueError, "overlaps q"),
    (lambda x: x["v"].transpose(0, 2), ValueError, "overlaps the new tokens"),
    (lambda x: x["v_cache"][:, 2:], ValueError, "overlaps v"),
]


@pytest.mark.parametrize("has_shortcut", [False, True])
@pytest.mark.parametrize(("make", "error", "message"), ERRORS)
def test_a_wrong_out_raises_before_the_append(make, error, message, has_shortcut, monkeypatch):
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)
    with fake_gpu():
        if has_shortcut:
            ud.attention_with_cache(**step(), backend="hopper")
        given = step()
        for function in (ud.attention_with_cache, ud.explain):
            with pytest.raises(error, match=message):
                function(**given | {"out": make(given)}, backend="hopper")
    assert not given["k_cache"].any()


def test_out_may_lie_between_the_rows_of_an_input_of_another_dtype():
    memory = torch.zeros(1, 2, 1, 16)
    q, out = torch.ones(1, 2, 1, 8), memory[..., :8]
    mask = memory.view(torch.bool).transpose(1, 2)
    assert not ud.attention(q, q, q, mask=mask[..., 32:34], out=out).any()
    with pytest.raises(ValueError, match="overlaps mask"):
        ud.attention(q, q, q, mask=mask[..., 31:33], out=out)


def test_no_kind_of_derivative_passes_through_out():
    q, out = torch.ones(1, 2, 1, 8), torch.zeros(1, 2, 1, 8)

    def attend(x):
        return ud.attention(x, q, q, out=out)

    with pytest.raises(ValueError, match="has no gradient"):
        attend(q.clone().requires_grad_())
    with forward_ad.dual_level(), pytest.raises(ValueError, match="has no gradient"):
        attend(forward_ad.make_dual(q, q))
    with pytest.raises(NotImplementedError, match="transforms"):
        torch.vmap(attend)(q[None])
    assert not out.any()
    with torch.no_grad():
        assert attend(q.clone().requires_grad_()).all()


@pytest.mark.parametrize("backend", ["blockwise", "hopper"])
def test_out_from_inference_mode_can_be_written_outside_it(backend):
    q = torch.zeros(1, 2, 1, 8).half()
    with torch.inference_mode():
        out = torch.zeros_like(q)
    with fake_gpu() if backend == "hopper" else contextlib.nullcontext():
        assert ud.attention(q, q, q, out=out, backend=backend) is out


class Step(torch.nn.Module):
    def forward(self, q, cache, lengths, offsets, outs):
        ud.attention(q, q, q, out=outs[0, ..., 1:])
        ud.attention_varlen(q[0], q[0], q[0], offsets, out=outs[1, 0, ..., 1:])
        return ud.attention_with_cache(q, cache, cache, lengths, k=q, v=q, out=outs[2, ..., 1:])


@pytest.mark.usefixtures("seeded")
def test_compiled_and_exported():
    def inputs():
        return q, torch.zeros(1, 5, 2, 8), integers([1], "cpu"), integers([0, 2], "cpu"), torch.ones(3, 1, 3, 2, 9)

    q = torch.randn(1, 3, 2, 8)
    Step()(*(expected := inputs()))
    compiled = torch.compile(Step(), fullgraph=True, backend="aot_eager")
    for function in (compiled, torch.export.export(Step(), inputs()).module()):
        returned = function(*(given := inputs()))
        torch.testing.assert_close(given, expected)
        assert returned.data_ptr() == given[-1][2, ..., 1:].data_ptr()
    out = torch.empty_like(q)
    assert torch.compile(ud.attention, fullgraph=True, backend="aot_eager")(q, q, q, out=out) is out

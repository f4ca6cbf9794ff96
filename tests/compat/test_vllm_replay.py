"""Replays the calls of vLLM's engine, with their strides and with random data, through the back end. Needs no vLLM."""

import copy
import gc
import itertools
import weakref
from types import SimpleNamespace

import pytest
import torch

import undivided as ud
from support import vllm_calls
from support.fake_gpu import fake_gpu
from support.targets import TRITON, Target, on
from undivided.compat.vllm._latent import Absorbed, Decodes, Projected
from undivided.compat.vllm._layer import ENCODERS, Layer
from undivided.compat.vllm._step import describe

FP8 = torch.float8_e4m3fn
TARGETS = [Target("cpu", "blockwise"), Target("cuda", "hopper"), TRITON]
PLAIN = sorted(path.stem for path in vllm_calls.FOLDER.glob("*.jsonl") if not path.stem.startswith("latent"))
DECODERS = [name for name in PLAIN if not name.startswith("encoder")]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3}

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture
def replay(target):
    """Gives the calls of a recording on the target's device, and forces its back end."""
    if target == Target("cuda", "hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")

    def calls(name):
        dtype = torch.float16 if name.startswith("fp8") else target.dtype
        return vllm_calls.rebuild(vllm_calls.read(name), target.device, dtype)

    with ud.use_backends(target.backend), torch.inference_mode():
        yield calls


def first_call(name="layout_LBNHC"):
    return vllm_calls.rebuild(vllm_calls.read(name)[0], "cpu", torch.float32)


def layer_of(call):
    with call.query.device:  # as vLLM builds a model
        return Layer(**vars(call.options))


def step_of(call, **changes):
    common = vars(call.step) | {"block_table_tensor": call.step.block_table, "mm_req_doc_ranges": None}
    return describe(SimpleNamespace(**common | changes))


def run(layer, call, step):
    layer.do_kv_cache_update(call.layer, call.key, call.value, call.kv_cache, step.slot_mapping)
    assert layer.forward(call.layer, call.query, call.key, call.value, call.kv_cache, step, call.output) is call.output


def spans(offsets):
    return [slice(*ends) for ends in itertools.pairwise(offsets.tolist())]


def plain_attention(q, k, v, scale, causal, window=None, softcap=None, slopes=None, sinks=None):
    """One request in float64, with the meanings that vLLM gives the options. Returns the output and the LSE."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    keys = torch.arange(k.shape[1], device=q.device)
    ahead = keys - torch.arange(len(keys) - q.shape[1], len(keys), device=q.device)[:, None]
    scores = q @ k.mT * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores -= scores.new_tensor(slopes)[:, None, None] * ahead.abs()
    if causal:
        scores = scores.masked_fill(ahead > 0, -torch.inf)
    if window is not None:
        scores = scores.masked_fill(ahead.abs() >= window, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double()[:, None])
    return ((scores - lse[..., None]).exp() @ v).transpose(0, 1), lse


def memory_of(tensor):
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def expectation(call):
    """The output, and all the memory that the cache lies in, other layers' too."""
    options, step, cache = call.options, call.step, call.kv_cache
    memory = memory_of(cache).clone()
    if options.attn_type in ENCODERS:
        pairs = [(call.key[span], call.value[span]) for span in spans(step.query_start_loc)]
    else:
        cache, page = memory.as_strided(cache.shape, cache.stride(), cache.storage_offset()), cache.shape[2]
        rows, factors = torch.cat([call.key, call.value], -1), 1
        if is_fp8 := cache.dtype == torch.uint8:
            factors = torch.stack([call.layer._k_scale, call.layer._v_scale], -1)
            factors = factors.repeat_interleave(options.head_size, -1)
            rows = (rows / factors).clamp(-448, 448).to(FP8).view(torch.uint8)
        cache[step.slot_mapping // page, :, step.slot_mapping % page] = rows
        pages = (cache.contiguous().view(FP8) if is_fp8 else cache).double().transpose(1, 2) * factors
        requests = zip(step.block_table, step.seq_lens, strict=True)
        pairs = [pages[row].flatten(0, 1)[:length].chunk(2, -1) for row, length in requests]
    extras = options.sliding_window, options.logits_soft_cap, options.alibi_slopes, options.sinks
    outs = [
        plain_attention(call.query[span], k, v, options.scale, step.causal, *extras)[0]
        for span, (k, v) in zip(spans(step.query_start_loc), pairs, strict=True)
    ]
    return torch.cat(outs), memory


def assert_close(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=tolerance)


def check(layer, call):
    out, memory = expectation(call)
    run(layer, call, step_of(call))
    assert_close(call.output, out)
    assert torch.equal(memory_of(call.kv_cache), memory)


def captured(step, device):
    """On the CPU there is no graph, but the step still has to read everything from its first buffers."""
    step()
    if device == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def room_for(tensors, spare=3):
    """Zeros with the first's strides, and more rows than any has."""
    first = tensors[0]
    return first.new_empty_strided((max(map(len, tensors)) + spare, *first.shape[1:]), first.stride()).zero_()


def refill(buffer, values, padding):
    buffer[: len(values)] = values
    buffer[len(values) :] = padding


@on(TARGETS)
@pytest.mark.parametrize("name", PLAIN)
def test_each_step(name, replay):
    for call in replay(name):
        check(layer_of(call), call)


@on(TARGETS)
@pytest.mark.parametrize("name", ["layout_LBNHC", "window_and_softcap"])
def test_a_step_over_pages_that_is_not_causal(name, replay):
    """As in cross attention and for some draft models."""
    for call in replay(name):
        call.step.causal = False
        check(layer_of(call), call)


@on(TARGETS)
@pytest.mark.parametrize("decodes", [False, True], ids=["mixed", "decodes"])
@pytest.mark.parametrize("name", DECODERS)
def test_one_graph_serves_every_step(name, decodes, replay, target):
    """As vLLM does it: captured over a step that writes nothing, with buffers that are refilled and padded."""
    calls = [call for call in replay(name) if call.step.max_query_len == 1 or not decodes]
    fixed, steps = copy.copy(calls[0]), [call.step for call in calls]
    tokens, tables = ("query", "key", "value", "output"), ("query_start_loc", "seq_lens", "block_table", "slot_mapping")
    vars(fixed).update({field: room_for([getattr(call, field) for call in calls]) for field in tokens})
    buffers = {field: room_for([getattr(step, field) for step in steps]) for field in tables}
    fixed.step = SimpleNamespace(**buffers, max_query_len=1 if decodes else len(fixed.query), causal=True)
    fixed.step.slot_mapping.fill_(-1)
    layer, step = layer_of(fixed), step_of(fixed)
    graph = captured(lambda: run(layer, fixed, step), target.device)

    for call in calls:
        call.kv_cache, call.options = fixed.kv_cache, fixed.options
        for field in tokens:
            refill(getattr(fixed, field), getattr(call, field), torch.nan)
        for field, padding in zip(tables, (len(call.query), 0, 0, -1), strict=True):
            refill(buffers[field], getattr(call.step, field), padding)
        out, memory = expectation(call)
        graph()
        assert_close(fixed.output[: len(out)], out)
        assert not fixed.output[len(out) :].any()
        assert torch.equal(memory_of(fixed.kv_cache), memory)


@on(TARGETS)
@pytest.mark.parametrize("name", ["layout_LBNHC", "sinks"])
def test_under_batch_invariance_a_request_gets_the_same_bits_alone(name, replay):
    for call in replay(name):
        layer, step = layer_of(call), call.step
        layer.deterministic = True
        run(layer, call, step_of(call))
        for row, span in enumerate(spans(step.query_start_loc)):
            q = call.query[span]
            own = {"seq_lens": step.seq_lens[row : row + 1], "block_table_tensor": step.block_table[row : row + 1]}
            alone = step_of(call, **own, query_start_loc=step.seq_lens.new_tensor([0, len(q)]), max_query_len=len(q))
            out = layer.forward(call.layer, q, None, None, call.kv_cache, alone, q.new_empty(q.shape))
            assert torch.equal(out, call.output[span])


@on(TARGETS)
@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
def test_latent_steps_eagerly_and_in_one_graph(fp8, replay, target):
    calls = replay("latent")
    cache, layer, absorbed = calls[0].kv_cache, calls[0].layer, Absorbed()
    vars(absorbed).update(vars(calls[0].options))
    keys = cache.double()
    if fp8:
        cache = (cache / layer._k_scale.fill_(0.125)).to(FP8)
        keys = cache.double() * 0.125
        for call in calls:
            call.q = [part.half() for part in call.q]
    tables, steps = ("query_start_loc", "seq_lens", "block_table"), [call.step.decode for call in calls]
    buffers = [room_for([getattr(step, field) for step in steps]) for field in tables]
    q = tuple(room_for([part.contiguous() for part in parts]) for parts in zip(*(x.q for x in calls), strict=True))
    fixed, outs = SimpleNamespace(decode=Decodes(*buffers, len(q[0])), causal=True), []
    graph = captured(lambda: outs.append(absorbed.forward_mqa(q, cache, fixed, layer)[0]), target.device)

    for call, step in zip(calls, steps, strict=True):
        expected = []
        for span, row, length in zip(spans(step.query_start_loc), step.block_table, step.seq_lens, strict=True):
            k = keys[row].flatten(0, 1)[:length, None]
            v = k[..., : absorbed.kv_lora_rank]
            expected.append(plain_attention(torch.cat(call.q, -1)[span], k, v, absorbed.scale, True)[0])
        expected = torch.cat(expected)
        assert_close(absorbed.forward_mqa(tuple(call.q), cache, call.step, layer)[0], expected)
        for buffer, part in zip(q, call.q, strict=True):
            refill(buffer, part, torch.nan)
        for buffer, field, padding in zip(buffers, tables, (len(expected), 0, 0), strict=True):
            refill(buffer, getattr(step, field), padding)
        graph()
        assert_close(outs[-1][: len(expected)], expected)


@on(TARGETS)
@pytest.mark.parametrize("into_out", [False, True], ids=["returned", "out"])
def test_latent_prompts(into_out, replay):
    for call in replay("latent_prompts"):
        projected, step = Projected(), call.step
        projected.scale, projected._prefill_metadata = call.options.scale, step
        given = call.q.new_empty(*call.q.shape[:2], call.v.shape[2]) if into_out else None
        if causal := call.method == "run_prefill_new_tokens":
            found = projected.run_prefill_new_tokens(call.q, call.k, call.v, call.return_softmax_lse, given)
            (out, lse), keys = found if call.return_softmax_lse else (found, None), step.query_start_loc
        else:
            (out, lse), keys = (
                projected.run_prefill_context_chunk(step, call.q, call.k, call.v, given),
                step.cu_seq_lens,
            )
        assert given is None or out is given
        for rows, columns in zip(spans(step.query_start_loc), spans(keys), strict=True):
            expected = plain_attention(call.q[rows], call.k[columns], call.v[columns], projected.scale, causal)
            assert_close(out[rows], expected[0])
            if lse is not None:
                torch.testing.assert_close(lse[:, rows].double(), expected[1], atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", DECODERS)
def test_hoppers_one_launch_gets_vllms_own_cache_and_output(name):
    def points_into(launch, tensor):
        start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        return sum(is_address and start <= (x or 0) < start + size for x, is_address in launch.fields().values())

    with fake_gpu() as gpu, ud.use_backends("hopper"), torch.inference_mode():
        for call in vllm_calls.rebuild(vllm_calls.read(name), "cpu", torch.float16):
            gpu.launches.clear()
            layer_of(call).forward(call.layer, call.query, None, None, call.kv_cache, step_of(call), call.output)
            (launch,) = gpu.launches
            assert points_into(launch, call.kv_cache) >= 2  # K and V
            assert points_into(launch, call.output)


def test_keys_beyond_the_slots_are_not_written():
    call = first_call()
    _, memory = expectation(call)
    key, value = (torch.cat([x, x[:3]]) for x in (call.key, call.value))
    layer_of(call).do_kv_cache_update(call.layer, key, value, call.kv_cache, call.step.slot_mapping)
    assert torch.equal(memory_of(call.kv_cache), memory)


def test_a_layer_that_shares_anothers_cache_only_reads_it():
    call = first_call()
    check(layer_of(call), call)
    out, memory = expectation(call)
    call.options.kv_sharing_target_layer_name, call.key = "another", -call.key
    run(layer_of(call), call, step_of(call))
    assert_close(call.output, out)
    assert torch.equal(memory_of(call.kv_cache), memory)


def test_a_layer_follows_a_new_cache_and_lets_go_of_the_old():
    call = first_call()
    layer = layer_of(call)
    check(layer, call)
    old, call.kv_cache = weakref.ref(call.kv_cache.untyped_storage()), first_call().kv_cache
    gc.collect()
    assert old() is None
    check(layer, call)


def test_the_output_is_zero_while_vllm_measures_memory():
    call = first_call()
    layer_of(call).forward(call.layer, call.query, call.key, call.value, torch.tensor([]), None, call.output)
    assert not call.output.any()


def test_what_vllm_cannot_refuse_for_us_raises():
    call = first_call()
    with pytest.raises(NotImplementedError, match="one value of causal"):
        step_of(call, causal=torch.tensor([True, False]))
    with pytest.raises(NotImplementedError, match="tokens of an image"):
        step_of(call, mm_req_doc_ranges={0: [(1, 3)]})
    with pytest.raises(NotImplementedError, match="output_scale"):
        layer_of(call).forward(call.layer, call.query, None, None, call.kv_cache, None, call.output, torch.ones(()))
    with pytest.raises(NotImplementedError, match="output_scale"):
        Projected().run_prefill_new_tokens(call.query, call.key, call.value, False, output_scale=torch.ones(()))
    with pytest.raises(ValueError, match="got fp8_e5m2"):
        Layer(4, 32, 1.0, kv_cache_dtype="fp8_e5m2")

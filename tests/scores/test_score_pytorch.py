"""`score=`, `return_max` and `indices` under PyTorch's compilers and transforms."""

import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import undivided as ud
from undivided.api.arguments import problems
from undivided.api.arguments.shared import Shared
from undivided.backends import blockwise
from undivided.ops import operators
from undivided.ops.schema import Settings

FP64 = torch.float64


def gated(score, b, h, p, j, gate, factor, stride):
    return (score * factor).tanh() + (gate[b, h, p] * gate[b, h, j]).sin() + (p - j + 1).log() + j % stride


GATED = ud.scores.function(gated)


def attend(q, gate, factor, function=GATED):
    seq = q.shape[1]
    blocks = (torch.arange(seq, device=q.device)[:, None] // 2 - torch.arange(2, device=q.device)).expand(2, -1, -1)
    score = function(gate, factor, torch.full((), 3, device=q.device))
    options = {"indices": blocks[:, :, None], "index_block": 2, "return_lse": True, "return_max": True}
    return ud.attention(q, q, q, causal=True, score=score, **options)


def inputs(seq=7):
    return tuple(torch.randn(shape, dtype=FP64, requires_grad=True) for shape in ((2, seq, 3, 4), (2, 3, seq), ()))


def with_gradients(function, given):
    results = function(*given)
    return *results, *torch.autograd.grad(results[0].sin().sum() + results[1].sum(), given)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_once_for_all_lengths(backend):
    untraced = ud.scores.function(gated)
    compiled = torch.compile(lambda *given: attend(*given, untraced), fullgraph=True, dynamic=True, backend=backend)
    for given, stance in ((inputs(7), "default"), (inputs(10), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(compiled, given), with_gradients(attend, given))


def test_two_closures_of_one_function_are_two_functions():
    def scaled(factor):
        return ud.scores.function(lambda score, b, h, p, j: score * factor)

    q = inputs()[0]
    made_inside = torch.compile(lambda f: ud.attention(q, q, q, score=f()), fullgraph=True, backend="aot_eager")
    passed_in = torch.compile(lambda s: ud.attention(q, q, q, score=s), fullgraph=True, backend="aot_eager")
    for factor in (2.0, 3.0):
        expected = ud.attention(q, q, q, scale=factor / 2)
        torch.testing.assert_close((made_inside(scaled(factor)), passed_in(scaled(factor)())), (expected, expected))


def test_relative_with_a_zero_that_follows_the_length():
    def relative(q, table):
        return ud.attention(q, q, q, score=ud.scores.relative(table, q.shape[1] - 1), return_lse=True)

    compiled = torch.compile(relative, fullgraph=True, dynamic=True, backend="aot_eager")
    for seq, stance in ((6, "default"), (9, "fail_on_recompile")):
        given = inputs(seq)[0], torch.randn(3, 2 * seq - 1, dtype=FP64, requires_grad=True)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(compiled, given), with_gradients(relative, given))


@pytest.mark.parametrize("dynamic", [None, True])
def test_an_index_block_that_changes(dynamic):
    def second_block(q, size):
        return ud.attention(q, q, q, indices=torch.ones(2, 7, 1, 1, dtype=torch.int32), index_block=size)

    q, compiled = inputs()[0], torch.compile(second_block, fullgraph=True, dynamic=dynamic, backend="eager")
    for size in (2, 3, 1):
        torch.testing.assert_close(compiled(q, size), ud.attention(q, q[:, size : 2 * size], q[:, size : 2 * size]))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_and_stored(strict):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.function = ud.scores.function(gated)

        def forward(self, q, gate, factor):
            return attend(q, gate, factor, self.function)

    file, seq = io.BytesIO(), torch.export.Dim("seq", min=3, max=1000)
    frozen = tuple(x.detach() for x in inputs())
    torch.export.save(
        torch.export.export(Layer(), frozen, dynamic_shapes=({1: seq}, {2: seq}, None), strict=strict), file
    )
    loaded, given = torch.export.load(file), inputs(11)
    assert "tanh" not in " ".join(str(node.target) for node in loaded.graph.nodes)
    torch.testing.assert_close(with_gradients(loaded.module(), given), with_gradients(attend, given))


def test_vmap_leaves_b_alone():
    q, gate, factor = inputs()
    plain = ud.scores.function(lambda score, b, h, p, j: score * (b + 1))

    def function(x):
        return ud.attention(x, x, x, score=plain(), return_max=True)

    for mapped, many in (
        (function, torch.stack([q, 2 * q])),
        (lambda x: attend(q, x, factor), torch.stack([gate, -gate])),
    ):
        expected = [torch.stack(parts) for parts in zip(*map(mapped, many), strict=True)]
        torch.testing.assert_close(torch.vmap(mapped)(many), expected)


def test_gradients_for_each_sample():
    q, gate, factor = inputs()

    def loss(gate, q):
        return attend(q, gate, factor)[0].sin().sum()

    many = torch.stack([q, 2 * q]).detach()
    expected = torch.stack([torch.autograd.grad(loss(gate, each), gate)[0] for each in many])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss), (None, 0))(gate, many), expected)


def test_forward_mode_and_second_derivatives():
    given = inputs(4)
    assert torch.autograd.gradcheck(lambda *x: attend(*x)[:2], given, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *x: attend(*x)[:2], given, check_fwd_over_rev=True, fast_mode=True)
    torch.testing.assert_close(torch.func.jvp(attend, given, given)[0], attend(*given))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    given = inputs()
    out, lse, _ = checkpoint(attend, *given, use_reentrant=reentrant)
    (out.sin().sum() + lse.sum()).backward()
    torch.testing.assert_close([x.grad for x in given], with_gradients(attend, given)[3:])


@pytest.mark.parametrize("backend", ["math", "blockwise"])
def test_a_backward_pass_among_hooks_for_saved_tensors(backend):
    given, packed = inputs(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
        with ud.use_backends(backend):
            inside = with_gradients(attend, given)
        packed.clear()
        given[0].sin()
    assert len(packed) == 1  # the hooks are back
    torch.testing.assert_close(inside, with_gradients(attend, given))


def test_a_tensor_changed_before_backward_raises():
    q, gate, factor = inputs()
    gate = gate.clone()
    out = attend(q, gate, factor)[0]
    gate.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_flops_follow_the_chosen_keys():
    with FlopCounterMode(display=False) as counter:
        with_gradients(attend, inputs())
    assert counter.get_total_flops() == 7 * 2 * (2 * 3 * 7 * 4) * 4  # seven products over four keys for each query


def problem_on(device):
    q, gate, factor = (x.detach().to(device).requires_grad_() for x in inputs())
    score, indices = GATED(gate, factor, torch.full((), 3, device=device)), torch.arange(3, device=device)
    shared = Shared(causal=True, score=score, return_max=True, indices=indices.expand(2, 7, 1, 3), return_lse=True)
    return problems.dense(q, q, q, shared)


def test_opcheck():
    problem = problem_on("cpu")
    settings, tensors = Settings.of(problem, "", needs_grad=True), problem.tensors()
    assert set(torch.library.opcheck(operators.attention_extended, settings.arguments(tensors)).values()) == {"SUCCESS"}
    tensors = [x if x is None else x.detach() for x in tensors]
    out, lse, stats = operators.forward(settings, tensors)
    args = settings.arguments((*tensors, out, lse, stats, torch.randn_like(out), None))
    assert set(torch.library.opcheck(operators.attention_backward_extended, args).values()) == {"SUCCESS"}


def test_no_value_is_read_off_the_cpu():
    """A meta tensor has none."""
    problem = problem_on("meta")
    result = blockwise.forward(problem)
    gradients = blockwise.backward(problem, result, torch.ones_like(result.out), None)
    assert [None if x is None else x.shape for x in gradients.score] == [(2, 3, 7), (), None]

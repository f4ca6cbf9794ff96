"""What a score function may do, and what it is told if it does more."""

import copy
import math
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import undivided as ud
from support.score_functions import FUNCTIONS, drawn
from undivided.core import programs

FP64 = torch.float64
pytestmark = pytest.mark.usefixtures("seeded")


def arguments(dtype=FP64):
    where = torch.meshgrid(*map(torch.arange, (2, 3, 4, 5)), indexing="ij")
    return torch.randn(2, 3, 4, 5, dtype=dtype), *where


def evaluated(fn, inputs, *tensors):
    return programs.evaluate(ud.scores.function(fn)(*tensors)._program, inputs, tensors).expand_as(inputs[0])


def in_place(score, b, h, p, j, x, n):
    row = x[h]
    h += 1
    score = score.clone()
    score += row[j]
    score *= 2
    visible = p >= j
    visible &= h != 2
    return score.masked_fill_(~visible, -1.5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_program_computes_what_its_function_does(name):
    inputs, tensors = arguments(), (torch.randn(3, 5, dtype=FP64), torch.randint(3, (5,), dtype=torch.int32))
    pairs = zip(*(x.flatten() for x in inputs), strict=True)
    expected = torch.stack([pair[0] * 0 + FUNCTIONS[name](*pair, *tensors) for pair in pairs])
    torch.testing.assert_close(evaluated(FUNCTIONS[name], inputs, *tensors).flatten(), expected, rtol=1e-12, atol=1e-12)


def test_operations_in_place():
    (s, b, h, p, j), x = arguments(), torch.randn(3, 5, dtype=FP64)
    expected = torch.where((p >= j) & (h != 1), 2 * (s + x[h, j]), -1.5)
    torch.testing.assert_close(evaluated(in_place, (s, b, h, p, j), x, x), expected)


def test_floats_have_the_dtype_of_the_scores():
    """PyTorch itself would give its default dtype for the quotient, and bfloat16 for the difference."""
    inputs, x = arguments(), torch.tensor([256, 1, 1, 1, 0.00390625]).bfloat16()
    p, j = inputs[3:]
    actual = evaluated(lambda s, b, h, p, j, x: p / 3 + (x[p] - x[j]), inputs, x)
    assert torch.equal(actual, p.double() / 3 + (x.double()[p] - x.double()[j]))


def test_float64_is_kept_under_scores_in_float32():
    inputs, times = arguments(torch.float32), 1.7e9 + torch.arange(5, dtype=FP64)
    actual = evaluated(lambda s, b, h, p, j, times: times[p] - times[j], inputs, times)
    assert torch.equal(actual, (inputs[3] - inputs[4]).float())


def test_detach_stops_a_gradient():
    inputs, x = arguments(), torch.ones((), dtype=FP64, requires_grad=True)
    assert torch.autograd.grad(evaluated(lambda s, b, h, p, j, x: x * x.detach(), inputs, x).mean(), x)[
        0
    ].item() == pytest.approx(1)


@pytest.mark.parametrize("backend", ["math", "blockwise"])
@pytest.mark.parametrize("seed", range(20))
def test_random_expressions(seed, backend):
    fn = drawn(random.Random(seed), 5)
    leaves = [torch.randn(shape, dtype=FP64, requires_grad=True) for shape in [(2, 3, 6, 4)] * 3 + [(2, 3, 6), (3, 6)]]
    q, k, v, *tensors = leaves
    where = torch.meshgrid(*map(torch.arange, (2, 3, 6, 6)), indexing="ij")
    expected = fn(q @ k.mT / 2, *where, *tensors).softmax(-1) @ v
    actual = ud.attention(q, k, v, layout="bhsd", score=ud.scores.function(fn)(*tensors), backend=backend)
    gradients = (torch.autograd.grad(x.sin().sum(), leaves, materialize_grads=True) for x in (actual, expected))
    torch.testing.assert_close((actual, next(gradients)), (expected, next(gradients)))


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def scripted(score):
    return torch.jit.CompilationUnit("def cap(x):\n    return x.tanh()\n").cap(score)


CLOSED_OVER = torch.ones(3)
BRANCH = TypeError, "needs the value of a tensor or a size in Python"


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda s, b, h, p, j, x: s if p > j else -s, *BRANCH),
        (lambda s, b, h, p, j, x: s if x.shape[0] > 1 else -s, *BRANCH),
        (lambda s, b, h, p, j, x: s + min(p, 3), *BRANCH),
        (lambda s, b, h, p, j, x: s + math.log(x.shape[0]), *BRANCH),
        (lambda s, b, h, p, j, x: s + [1, 2][h], *BRANCH),
        (lambda s, b, h, p, j, x: torch.full_like(s, j), *BRANCH),
        (lambda s, b, h, p, j, x: s.sum(), NotImplementedError, "uses sum"),
        (lambda s, b, h, p, j, x: s.softmax(0), NotImplementedError, "uses _?softmax"),
        (lambda s, b, h, p, j, x: s + torch.rand(()), NotImplementedError, "uses rand"),
        (lambda s, b, h, p, j, x: s + torch.randn_like(s), NotImplementedError, "uses randn_like"),
        (lambda s, b, h, p, j, x: F.dropout(s), NotImplementedError, "uses"),
        (lambda s, b, h, p, j, x: s.normal_(), NotImplementedError, "uses normal"),
        (lambda s, b, h, p, j, x: s[None], NotImplementedError, "uses unsqueeze"),
        (lambda s, b, h, p, j, x: torch.stack([s, s]), NotImplementedError, "uses stack"),
        (lambda s, b, h, p, j, x: (s * 1j).real, NotImplementedError, "uses torch.complex64"),
        (lambda s, b, h, p, j, x: s + torch.arange(3)[h], NotImplementedError, "uses arange"),
        (lambda s, b, h, p, j, x: s + torch.tensor([1, 2])[h], NotImplementedError, "cannot make a tensor with axes"),
        (lambda s, b, h, p, j, x: s + x[h], NotImplementedError, "calls add on a tensor with axes"),
        (lambda s, b, h, p, j, x: s + x.exp()[h, j], NotImplementedError, "calls exp on a tensor with axes"),
        (lambda s, b, h, p, j, x: s + len(x), NotImplementedError, "calls __len__ on a tensor with axes"),
        (lambda s, b, h, p, j, x: s + x[h, j, p], IndexError, "3 indices to a tensor of 2 axes"),
        (lambda s, b, h, p, j, x: s + x[:, j], NotImplementedError, "only with integers, got slice"),
        (lambda s, b, h, p, j, x: s + x[h, s], NotImplementedError, "only with integers, got torch.float32"),
        (lambda s, b, h, p, j, x: s + x[h, p > j], NotImplementedError, "only with integers, got torch.bool"),
        (lambda s, b, h, p, j, x: s + CLOSED_OVER[h], TypeError, r"closes over a tensor of shape \(3,\).*pass it"),
        (lambda s, b, h, p, j, x: s * CLOSED_OVER.sum(), TypeError, "closes over a tensor"),
        (lambda s, b, h, p, j, x: torch.no_grad()(torch.sin)(s), NotImplementedError, "use detach"),
        (lambda s, b, h, p, j, x: StraightThrough.apply(s), NotImplementedError, "uses an autograd.Function"),
        (lambda s, b, h, p, j, x: scripted(s), NotImplementedError, "runs aten.tanh.default in TorchScript"),
        (lambda s, b, h, p, j, x: s.detach().add_(j) + s, NotImplementedError, "shares memory through detach"),
        (lambda s, b, h, p, j, x: setattr(s, "data", s * 2), NotImplementedError, "an assignment to data"),
        (lambda s, b, h, p, j, x: x[h], TypeError, "one number for its one pair, got shape"),
        (lambda s, b, h, p, j, x: (s, s), TypeError, "one number for its one pair, got tuple"),
        (lambda s, b, h, p, j, x: None, TypeError, "got NoneType"),
        (lambda s, b, h, p, j, x: p >= j, TypeError, "returns torch.bool, but must return a score"),
    ],
)
def test_errors_name_the_fault(fn, error, message):
    with pytest.raises(error, match=message):
        ud.scores.function(fn)(torch.ones(3, 5))
    assert torch.is_grad_enabled()


def test_a_function_may_not_write_to_its_tensors():
    def writes(score, b, h, p, j, x):
        x[h] = score
        return score

    with pytest.raises(NotImplementedError, match="calls __setitem__ on a tensor with axes"):
        ud.scores.function(writes)(torch.ones(3))


def test_it_is_traced_once_for_each_set_of_dtypes_and_ranks():
    traces = []

    @ud.scores.function
    def counted(score, b, h, p, j, x):
        traces.append(x.dtype)
        return score + x[j] * x.shape[0]

    q = torch.zeros(1, 1, 1, 2)
    for size in (1, 5, 2):
        assert ud.attention(q, q, q, score=counted(torch.ones(size)), return_max=True)[1] == size
    counted(torch.ones(2).half())
    assert traces == [torch.float32, torch.float16]


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["inference", "no_grad", "autocast", "default_device"],
)
def test_the_program_does_not_depend_on_what_surrounds_the_trace(context):
    tensors = torch.ones(3, 5), torch.ones(5, dtype=torch.int32)
    for fn in FUNCTIONS.values():
        with context():
            inside = ud.scores.function(fn)(*tensors)._program
        assert inside == ud.scores.function(fn)(*tensors)._program


def test_a_program_names_only_pointwise_operators():
    with pytest.raises(NotImplementedError, match=r"needs from_file\.default"):
        programs.steps_of('[["from_file.default",["x"],{},"float"]]')


@ud.scores.function
def doubled(score, b, h, p, j):
    """Twice the score."""
    return 2 * score


def test_a_function_behaves_as_one():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice the score.")
    assert copy.deepcopy(doubled) is doubled
    assert pickle.loads(pickle.dumps(doubled)) is doubled


class Scaled:
    def __init__(self, factor):
        self.factor, self.function = factor, ud.scores.function(self.scale)

    def scale(self, score, b, h, p, j):
        return score * self.factor


def test_a_method_follows_the_copy_of_its_object():
    for copied in (copy.deepcopy(Scaled(2)), pickle.loads(pickle.dumps(Scaled(2)))):
        copied.factor = 3
        assert copied.function()._program == Scaled(3).function()._program


def test_threads_leave_no_mode_behind():
    def trace(_):
        return ud.scores.function(FUNCTIONS["functions"])(torch.ones(1), torch.ones(1))._program

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(trace, range(200)))) == 1
    assert not is_in_torch_dispatch_mode()


def test_tracing_does_not_load_dynamo():
    code = "import sys, torch, undivided as ud; ud.scores.relative(torch.ones(1, 2), 0)"
    code += "; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"

"""The graphs from which kernels are written: their values and derivatives, and what they know of each node."""

import functools
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import undivided as ud
from support.score_functions import FUNCTIONS, MORE_FUNCTIONS, drawn
from undivided.backends.common.expressions import lowering, nodes, tensors
from undivided.core import programs
from undivided.core.spec import ScoreFunction, ScoreTensor

pytestmark = pytest.mark.usefixtures("seeded")
GAIN = 0.3
OPERATIONS = {
    "within": lambda index, last: index.clamp(min=0).minimum(last),
    "fma": lambda x, y, z: x * y + z,
    "trunc_divide": functools.partial(torch.div, rounding_mode="trunc"),
}


def function_of(fn, *given):
    score = fn if isinstance(fn, ud.scores.Score) else ud.scores.function(fn)(*given)
    return ScoreFunction(score._program, tuple(ScoreTensor(x.dtype, x.ndim, x.requires_grad) for x in score._tensors))


def interpreted(expression, inputs, given, sums):
    """Every node's value. Checks on the way that it keeps to its bounds."""
    arguments = expression.arguments()
    values = dict(zip(arguments, map(torch.tensor, tensors.values(arguments, given, sums)), strict=True))
    for node in expression.nodes():
        args = [values[x] for x in node.args]
        if node.op == "input":
            values[node] = inputs[node.value]
        elif node.op == "constant":
            values[node] = torch.tensor(node.value, dtype=node.dtype)
        elif node.op == "load":
            (source,) = (x for x in given if 0 <= args[0].min() - x.data_ptr() < x.nbytes)
            values[node] = source.detach().flatten()[(args[0] - source.data_ptr()) // source.itemsize].to(node.dtype)
        elif node.op in ("cast", "round_to"):
            values[node] = args[0].to(node.value or node.dtype).to(node.dtype)
        elif node.op not in nodes.ARGUMENTS:
            values[node] = (OPERATIONS.get(node.op) or getattr(torch, node.op))(*args)
        assert values[node].dtype == node.dtype, node.op
        assert not node.bounds or node.bounds[0] <= values[node].min() <= values[node].max() <= node.bounds[1], node.op
    return values


def check(fn, *given):
    function, where = function_of(fn, *given), torch.meshgrid(*map(torch.arange, (2, 3, 4, 5)), indexing="ij")
    product, upstream = torch.randn(2, 2, 3, 4, 5)
    upstream = upstream.bfloat16().float()  # PyTorch rounds a gradient at a cast to 16 bits, and we do not
    score = (product * GAIN).requires_grad_()
    expected = programs.evaluate(function.program, (score, *where), given).expand_as(score).float() + 0 * score
    leaves = [score, *(x for x in given if x.requires_grad)]
    gradients = torch.autograd.grad(expected, leaves, upstream, materialize_grads=True)

    expression, sums = lowering.lower(function, True), tensors.Sums(function, given)
    inputs = dict(zip("bhpj", where, strict=True)) | {
        "product": product,
        "gain": torch.tensor(GAIN),
        "worker": where[3],
    }
    values = interpreted(expression, inputs, given, sums)
    for address, partial in expression.gradients:
        index = (values[address] - sums._all.data_ptr()).expand_as(score) // 4
        sums._all.view(-1).index_add_(0, index.flatten(), (upstream * values[partial]).flatten())
    actual = values[expression.result].expand_as(score), upstream * values[expression.slope], *sums.gradients()
    torch.testing.assert_close([x for x in actual if x is not None], [expected, *gradients], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS | MORE_FUNCTIONS)
def test_values_and_derivatives(name):
    check((FUNCTIONS | MORE_FUNCTIONS)[name], torch.randn(3, 5, requires_grad=True), torch.randint(3, (5,)).int())


@pytest.mark.parametrize("seed", range(20))
def test_random_expressions(seed):
    check(
        drawn(random.Random(seed), 5), torch.randn(2, 3, 6, requires_grad=True), torch.randn(3, 6, requires_grad=True)
    )


def levels_of_loads(fn, *given):
    return [node.level for node in lowering.lower(function_of(fn, *given), False).nodes() if node.op == "load"]


def test_what_a_load_varies_with():
    def fn(score, b, h, p, j, x):
        return (
            x[b, h]
            + x[h, p]
            + x[h, j]
            + x[h, (j + x.shape[0]) - p]
            + x[0, (2 * p - 2 * j).abs()]
            + x[p, j]
            + x[0, p + j]
        )

    assert levels_of_loads(fn, torch.ones(1, 1)) == ["head", "query", "key", "distance", "distance", "score", "score"]


def test_a_comparison_of_the_positions_varies_with_the_distance():
    assert levels_of_loads(lambda s, b, h, p, j, x: x[(p + h > j).long()] + x[(p > 2 * j).long()], torch.ones(1)) == [
        "distance",
        "score",
    ]


def test_a_difference_of_integers_that_wrap_is_no_distance():
    assert levels_of_loads(lambda s, b, h, p, j, x: x[j.to(torch.int8).long() - p], torch.ones(1)) == ["score"]


def test_a_relative_bias_takes_one_instruction_for_a_score_and_counts_in_32_bits():
    expression = lowering.lower(function_of(ud.scores.relative(torch.ones(2, 9, requires_grad=True), 4)), True)
    assert [x.op for x in expression.nodes() if x.level == "score" and x.op != "input"] == ["fma"]
    assert all(x.is_constant(1) for x in expression.derivatives)
    assert all(x.args[0].fits_32_bits for x in expression.nodes() if x.op == "within")


def test_only_what_decides_an_integer_must_be_exact():
    function = function_of(lambda s, b, h, p, j: s.exp().floor() + (j + 1).log().long() + (p + 1).sqrt())
    assert {x.op for x in nodes.must_be_exact(lowering.lower(function, False).result)} == {"cast", "log"}


def test_an_operation_without_code_is_named():
    function = function_of(lambda s, b, h, p, j: torch.special.i0e(s))
    assert "i0e" in lowering.obstacle(function, False, lambda node: "i0e" not in node.op)


@pytest.mark.parametrize("where", ["inference", "checkpoint", "operator", "anomaly"])
def test_derivatives_are_taken_wherever_a_call_is_made(where):
    function, slopes = function_of(lambda s, b, h, p, j: s.exp()), []

    def lower(x: torch.Tensor) -> torch.Tensor:
        slopes.append(lowering.lower.__wrapped__(function, True).slope.op)
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    if where == "checkpoint":
        checkpoint(lower, x, use_reentrant=False).backward()
    elif where == "operator":
        torch.library.custom_op("undivided_tests::lower", lower, mutates_args=())(x)
    else:
        with torch.inference_mode() if where == "inference" else torch.autograd.set_detect_anomaly(True):
            lower(x)
    assert set(slopes) == {"exp"}

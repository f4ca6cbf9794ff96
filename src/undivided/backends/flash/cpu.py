"""PyTorch's fused CPU kernel, for plain dense calls. Those whose values it would get wrong go on to `blockwise`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from undivided.backends import blockwise
from undivided.backends.borrowed import limits, tensors
from undivided.problem import Gradients, Problem, Result

# Backward rebuilds the probabilities as exp(score - lse), so the LSE's absolute error is their relative error.
_MAX_BACKWARD_LSE = 64.0


def refusals(problem: Problem) -> Iterator[str]:
    yield from limits.option_refusals(problem)
    if problem.q.dtype not in (*limits.HALF_DTYPES, torch.float32, torch.float64):
        yield f"takes no {problem.q.dtype}"
    if problem.packed or limits.has_lengths(problem):
        yield "takes no lengths and no packed sequences on the CPU"
    elif limits.diagonals(problem) not in ((None, None), (None, 0)):
        yield "takes no window on the CPU, and causal only where query i sees keys 0 to i"
    if problem.options.dropout:
        yield "takes no dropout on the CPU"


def forward(problem: Problem) -> Result:
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        _operand(problem.q),
        _operand(problem.k),
        _operand(problem.v),
        is_causal=limits.diagonals(problem) == (None, 0),
        scale=problem.options.scale,
    )
    # A row of NaN or infinite scores can come out as zeros, and then has an LSE of 0 or one that is not finite.
    smallest, largest = lse.abs().aminmax()
    if not (smallest.item() > 0 and largest.item() < math.inf):
        exact = blockwise.forward(problem)
        return Result(exact.out, exact.lse)
    wants_lse = problem.options.return_lse or problem.options.needs_grad
    return tensors.result(problem, out.transpose(1, 2), lse if wants_lse else None)


def backward(problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    assert result.lse is not None
    if not result.lse.abs().max().item() <= _MAX_BACKWARD_LSE:
        return blockwise.backward(problem, blockwise.forward(problem), d_out, d_lse)
    # The kernel sums gradients over tiles and grouped heads in the dtype of its inputs: 16 bits are too few.
    dtype = problem.lse_dtype
    q, k, v, out, d_out = (x.to(dtype) for x in (problem.q, problem.k, problem.v, result.out, d_out))
    if d_lse is not None:
        out, d_out = tensors.upstream(Result(out, result.lse), d_out, d_lse)
        q, k, v = (tensors.addressable(x, out.shape[3]) for x in (q, k, v))
    grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        *map(_operand, (d_out, q, k, v, out)),
        result.lse,
        dropout_p=0.0,
        is_causal=limits.diagonals(problem) == (None, 0),
        scale=problem.options.scale,
    )
    return tensors.gradients(problem, *(x.transpose(1, 2).to(problem.q.dtype) for x in grads))


def _operand(x: Tensor) -> Tensor:
    """Heads first. The kernel hands rows to BLAS, which needs them dense and apart, and checks neither."""
    strides = x.stride()
    if strides[3] != 1 or min(strides[:3]) < x.shape[3]:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.transpose(1, 2)

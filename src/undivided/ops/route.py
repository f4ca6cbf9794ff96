"""Takes a Problem down the cheapest path that is right for what PyTorch is doing at the moment.

nothing             straight to the back end
recording gradients a plain autograd Function, which costs a fraction of an operator
tracing             the operator
exporting to ONNX   that standard's own operator
torch.func          the operator, inside a Function that the transforms understand
forward mode        plain PyTorch operations
"""

import torch
from torch import Tensor

from undivided.backends import dispatch
from undivided.core import axes, torch_internals, value_checks
from undivided.core.problem import Append, Options, Problem, Result
from undivided.ops import appends, autograd, derivatives, operators, passes
from undivided.ops.passes import Results
from undivided.ops.schema import Settings


def run(problem: Problem, candidates: str, out: Tensor | None = None) -> Results:
    """Returns the output as the problem's axes and `heads_first` ask. The other results are contiguous.

    The output is `out` only if a kernel could write there. `deliver` does the rest.
    """
    options = problem.options
    if options.dropout and problem.seed is None:
        problem = with_seed(problem)
    if derivatives.in_forward_mode(problem.tensors()):
        return _laid_out(options, *derivatives.plain(problem.canonical()))
    if torch_internals.are_transforms_active():
        return _laid_out(options, *_transformed(problem.canonical(), candidates))
    if options.traced or _tracing(problem.q):
        return _laid_out(options, *_traced(problem.canonical(), candidates))
    if not options.needs_grad and problem.bias is not None and problem.bias.requires_grad:  # as a parameter does
        problem = operators.wanting(problem, bias_grad=False, sinks_grad=False)
    choice = passes.choose(problem, candidates)
    if choice.is_planned:
        return _eager(choice, problem) if out is None else _into(choice, problem, out)
    return _laid_out(options, *_eager(choice, problem.canonical()))


def run_planned(choice: dispatch.Choice, problem: Problem, out: Tensor | None) -> Results:
    """As `run`, for a plain eager call whose choice is known and has a plan."""
    options = problem.options
    if value_checks.has_values(problem):
        value_checks.attention(problem)
    if options.dropout:
        problem = with_seed(problem)
    if options.needs_grad:
        return autograd.attention(choice, problem)
    if out is not None:
        return _into(choice, problem, out)
    result = choice.plan.forward(problem)
    return _returned(options, result) if options.return_max else (result.out, result.lse, None)


def deliver(result: Tensor, out: Tensor) -> Tensor:
    """Returns `out`, holding the result."""
    if result is out:
        return out
    if torch_internals.is_tracing() or not out.is_inference():
        return out.copy_(result)
    with torch.inference_mode():  # outside it PyTorch would write, and then raise
        return out.copy_(result)


def with_seed(problem: Problem) -> Problem:
    """It is drawn outside the operator, which a compiler takes for pure."""
    return problem._replace(seed=torch.randint(2**62, (), device=problem.q.device))


def run_cached(problem: Problem, job: Append | None, candidates: str, out: Tensor | None = None) -> Results:
    """As `run`, after the append. The problem has the lengths before it."""
    lengths = problem.kv_lengths
    assert lengths is not None
    if not _tracing(lengths) and not torch_internals.are_transforms_active():
        # Whatever would make the attention fail must do so before anything is written.
        if value_checks.may_read(lengths):
            new = 0 if job is None else job.k.shape[1]
            value_checks.cache_lengths(lengths, problem.seq_k(), new)
            if new:
                value_checks.attention(problem._replace(kv_lengths=lengths + new), new)
        if job is not None:
            dispatch.choose(problem, candidates)
    return run(problem if job is None else problem._replace(kv_lengths=append(job)), candidates, out)


def append(job: Append) -> Tensor:
    """Returns the new lengths."""
    if derivatives.in_forward_mode(job) or torch_internals.are_transforms_active():
        raise NotImplementedError("writing to a cache works neither under torch.func's transforms nor in forward mode")
    if _tracing(job.k):
        if _exporting_to_onnx():
            raise NotImplementedError("ONNX cannot write to a cache in place; join the past and the new keys with cat")
        return torch.ops.undivided.append.default(*job.canonical())
    value_checks.append(job)
    return appends.run(job)


def _eager(choice: dispatch.Choice, problem: Problem) -> Results:
    if problem.options.needs_grad:
        return autograd.attention(choice, problem)
    return _returned(problem.options, passes.forward(choice, problem))


def _returned(options: Options, result: Result) -> Results:
    largest = passes.largest(result.stats) if options.return_max else None
    return result.out, result.lse if options.return_lse else None, largest


def _into(choice: dispatch.Choice, problem: Problem, out: Tensor) -> Results:
    result = choice.plan.forward(problem, out)  # type: ignore[call-arg]
    if result.out is out:
        torch.autograd.graph.increment_version(out)  # as any of PyTorch's writes would
    return _returned(problem.options, result)


def _transformed(problem: Problem, candidates: str) -> Results:
    # Under vmap, a tensor hides whether it requires a gradient.
    settings = Settings.of(problem, candidates, needs_grad=torch.is_grad_enabled() and problem.differentiable())
    if torch.compiler.is_dynamo_compiling():
        from undivided.ops.allow_in_graph import attention

        return _of_operator(problem, *attention(*settings.arguments(problem.tensors())))
    return _of_operator(problem, *derivatives.Attention.apply(settings, *problem.tensors()))


def _traced(problem: Problem, candidates: str) -> Results:
    if _exporting_to_onnx():
        from undivided.ops import onnx  # only now, as it loads SymPy

        return onnx.attention(problem), None, None
    settings = Settings.of(problem, candidates, problem.options.needs_grad)
    return _of_operator(problem, *operators.forward(settings, problem.tensors()))


def _of_operator(problem: Problem, out: Tensor, lse: Tensor, stats: Tensor) -> Results:
    return out, lse, passes.largest(stats) if problem.options.return_max else None


def _laid_out(options: Options, out: Tensor, lse: Tensor | None, largest: Tensor | None) -> Results:
    """From the results of the canonical problem."""
    lse = lse.contiguous() if lse is not None and options.return_lse else None
    largest = largest.contiguous() if largest is not None and options.return_max else None
    if options.heads_first:
        return out.transpose(1, 2).contiguous(), lse, largest
    return axes.restored(out.contiguous(), options.axes.out), lse, largest


def _tracing(tensor: Tensor) -> bool:
    return torch_internals.is_tracing() or tensor.is_meta


def _exporting_to_onnx() -> bool:
    if torch.compiler.is_exporting():
        return torch_internals.is_onnx_exporting()
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        raise NotImplementedError("exporting attention to ONNX needs dynamo=True and opset_version=23 or later")
    return False

"""The accuracy rule: the error against `math` in float64 is at most twice plain PyTorch's, plus a rounding floor.

Plain PyTorch is `math` with every step in the inputs' dtype. The floor has two parts:

- A unit in the last place of the largest value, and `ACCUMULATION` units of the dtype that sums are kept in.
- For gradients, what the same rounding of the output does to them. A backward pass that keeps no probabilities takes
  dO . O from the rounded output, and an error there acts exactly like a gradient on the LSE. This part matters only
  where the true gradient cancels, as it does for a row with one key.

Two things are stricter than the rule. The LSE is held to plain PyTorch in float32, since it is returned in float32, and
so is the largest score, which for a row of one key is the LSE. And our own back ends must meet the rule in every run of
`RUN` tokens, or the large values of a short row would hide a wrong key in a long one.

For FP8, plain PyTorch works in the output's dtype. A kernel that multiplies on the FP8 tensor cores has to round the
probabilities to FP8 as well, and is held to twice the error that this rounding and that of the output alone make.
Those cores also cut the terms of a score. So each row's LSE and largest score are allowed the error that PyTorch's own
FP8 product of Q and K makes in that row, once. Where FlashAttention 3 is installed, test_caches.py holds the output and
the LSE to 1.1 times its error.
"""

import contextlib
import functools
from unittest import mock

import torch
import torch.nn.functional as F

from support import fp8_cores
from support.cases import FP8
from support.targets import DROPOUT_SEED
from undivided.backends import math
from undivided.backends.common import score_functions
from undivided.core.problem import Options, Problem

ACCUMULATION = 16
# For float64 inputs, plain PyTorch is the reference itself. Its error then reads as 0 and the floor has to stand in for
# it: the rounding of a sum of hundreds of terms that mostly cancel. That still asks for 13 digits.
FLOAT64_NOISE = 8
RUN = 32


def problem_of(call):
    """Written apart from the API's own translation, which it therefore checks."""
    given = call.options
    batch = call.q.shape[:-3]
    left, right = given.get("window", (None, None))
    offset = given.get("q_offset", 0 if given.get("causal") == "top_left" else None)
    names = ("q_lengths", "kv_lengths", "kv_starts", "cu_seqlens_q", "sinks")
    tensors = {name: given[name].flatten() for name in names if name in given}
    for name in given.keys() & {"mask", "bias"}:
        tensors[name] = given[name][(None,) * (len(batch) + 3 - given[name].dim())]
    if "score" in given:
        tensors["score_tensors"] = given["score"]._tensors or None
    if "tree_mask" in given:
        tensors["tree_mask"] = given["tree_mask"]
    if call.packed:
        tensors["cu_seqlens_k"] = given.get("cu_seqlens_k", given["cu_seqlens_q"])
    if isinstance(offset, torch.Tensor):
        tensors["q_offsets"], offset = offset.flatten(), None
    if "alibi_slopes" in given:
        tensors["alibi_slopes"] = given["alibi_slopes"].view(-1, call.q.shape[-2])
    for name, factors in zip("qkv", given.get("descale", (None,) * 3), strict=True):
        if factors is not None:
            tensors[f"descale_{name}"] = torch.atleast_2d(factors)
    if "dropout" in given:
        torch.manual_seed(DROPOUT_SEED)
        tensors["seed"] = torch.randint(2**62, (), device=call.q.device)
    options = Options(
        scale=given.get("scale", call.q.shape[-1] ** -0.5),
        left=left,
        right=0 if given.get("causal") and "tree_mask" not in given else right,
        tree_causal=bool(given.get("causal")) and "tree_mask" in given,
        softcap=given.get("softcap"),
        dropout=given.get("dropout", 0.0),
        score=given["score"]._program if "score" in given else None,
    )
    q, k, v = (x[None] if call.packed else x.flatten(0, -4) for x in call[:3])
    return Problem(q, k, v, options, **tensors, q_offset=offset, batch_shape=tuple(batch) if len(batch) > 1 else None)


def _apply_widely(problem, scores, *others, apply=score_functions.apply):
    """In 16 bits, positions would be rounded, and the error would excuse any gradient."""
    return apply(problem, scores.to(torch.promote_types(scores.dtype, torch.float32)), *others).to(scores.dtype)


class Evaluation:
    """`math` in one dtype, ready to be differentiated several times."""

    def __init__(self, call, dtype, rounding=None):
        self.leaves = {
            name: x.detach().to(dtype if x.dtype == FP8 else torch.promote_types(x.dtype, dtype)).requires_grad_()
            for name, x in call.differentiable_inputs().items()
        }
        options = call.options_with(self.leaves)
        problem = problem_of(type(call)(*(options.pop(name) for name in "qkv"), options))
        widely = mock.patch.object(score_functions, "apply", _apply_widely)
        with rounding or contextlib.nullcontext(), widely:
            out, lse, largest = math._results(problem, dtype)
        self.out = out.reshape(*call.q.shape[:-1], -1)
        self.lse, self.max = (x.reshape(*call.q.shape[:-3], *x.shape[1:]) for x in (lse, largest))

    def gradients(self, d_out, d_lse):
        outputs, leaves = (self.out, self.lse)[: 1 + self.lse.requires_grad], list(self.leaves.values())
        upstream = [x.to(output.dtype) for x, output in zip((d_out, d_lse), outputs, strict=False)]
        gradients = torch.autograd.grad(outputs, leaves, upstream, retain_graph=True, materialize_grads=True)
        return {f"d{name}": gradient for name, gradient in zip(self.leaves, gradients, strict=True)}


class Oracle:
    def __init__(self, call, fp8_weights=False):
        self.call, self.fp8_weights = call, fp8_weights
        self.wide = torch.promote_types(call.out_dtype, torch.float32)
        self.exact = Evaluation(call, torch.float64)
        plain = (self.wide, fp8_cores.RoundedWeights()) if fp8_weights else (call.out_dtype,)
        self.plain = Evaluation(call, *plain)
        self.d_out = torch.ones_like(self.plain.out) if call.d_out is None else call.d_out
        self._gradients = {}

    @functools.cached_property
    def _plain_widely(self):
        with torch.no_grad():
            return Evaluation(self.call, self.wide)

    @functools.cached_property
    def _with_cut_scores(self):
        with torch.no_grad():
            return Evaluation(self.call, torch.float64, fp8_cores.CutScores(self.call))

    @functools.cached_property
    def _sensitivities(self):
        """The change in each gradient for a relative error of 1 in every element of the output."""
        error = (self.d_out * self.exact.out.detach()).nan_to_num(0).norm(dim=-1).mT
        return self.exact.gradients(torch.zeros_like(self.d_out), error)

    def gradients(self, through_lse):
        """The exact ones and the plain ones."""
        if through_lse not in self._gradients:
            use = through_lse and self.call.d_lse is not None
            d_lse = self.call.d_lse if use else torch.zeros_like(self.exact.lse)
            self._gradients[through_lse] = [side.gradients(self.d_out, d_lse) for side in (self.exact, self.plain)]
        return self._gradients[through_lse]

    def check(self, results, in_runs=True):
        """Takes what `Target.run` returns, and reports everything that is wrong with it."""
        inputs = {f"d{name}": x for name, x in self.call.differentiable_inputs().items()}
        exact, plain = {"out": self.exact.out.detach()}, {"out": self.plain.out.detach().to(self.call.out_dtype)}
        if "dq" in results:
            exact_gradients, plain_gradients = self.gradients("lse" in results)
            exact, plain = exact | exact_gradients, plain | plain_gradients
        exact |= {"lse": self.exact.lse.detach(), "max": self.exact.max}

        dtypes = {"out": self.call.out_dtype, "lse": self.wide, "max": self.wide}
        dtypes |= {name: x.dtype for name, x in inputs.items()}
        verdicts = {}
        for name, x in results.items():
            assert x.shape == exact[name].shape, name
            assert x.dtype == dtypes[name], name
            error = _distance(x, exact[name])
            if name in ("lse", "max"):
                verdicts[name] = error, self._row_tolerance(name, exact[name])
                continue
            size = exact[name].abs()
            if name != "out":
                size = size + self._sensitivities[name].abs()
            unit = torch.finfo(self.call.out_dtype).eps + ACCUMULATION * torch.finfo(self.wide).eps
            if self.call.out_dtype == torch.float64:
                unit *= FLOAT64_NOISE
            largest = _largest_in_run if in_runs and name in ("out", "dq", "dk", "dv") else torch.amax
            plain_error = _distance(plain[name], exact[name]).nan_to_num(0, 0)  # an overflow excuses nothing
            # A run of tiny values may underflow, which is no fault at the scale of the whole tensor.
            floor = unit * torch.maximum(largest(size), size.max() / 16)
            verdicts[name] = error, 2 * largest(plain_error) + floor

        # One wait for the GPU, since the test workers share it.
        passed = torch.stack([(error <= tolerance).all() for error, tolerance in verdicts.values()]).tolist()
        wrong = [name for name, ok in zip(verdicts, passed, strict=True) if not ok]
        assert not wrong, "\n".join(_describe(name, results[name], exact[name], *verdicts[name]) for name in wrong)

    def _row_tolerance(self, name, exact):
        # A 16-bit kernel may take its exponentials to little more than 16-bit precision.
        floor = torch.finfo(self.call.out_dtype).eps / 16
        floor += ACCUMULATION * torch.finfo(self.wide).eps * (1 + exact.nan_to_num(0, 0, 0).abs())
        if self.fp8_weights:
            floor += _distance(getattr(self._with_cut_scores, name), exact)
        return 2 * _distance(getattr(self._plain_widely, name), exact).nan_to_num(0, 0).max() + floor


def _distance(x, exact):
    return torch.where(x == exact, 0, (x - exact).abs())  # equal infinities agree


def _largest_in_run(x):
    """For each token of (..., seq, heads, dim), the largest value of the `RUN` or so tokens around it."""
    per_token = x.amax((-1, -2))
    pooled = F.max_pool1d(per_token.reshape(-1, 1, x.shape[-3]), RUN + 1, stride=1, padding=RUN // 2)
    return pooled.view(*per_token.shape, 1, 1)


def _describe(name, actual, exact, error, tolerance):
    wrong = ~(error <= tolerance)
    places = wrong.nonzero()
    worst = tuple(places[(error / tolerance)[wrong].nan_to_num(torch.inf).argmax()].tolist())
    spans = ", ".join(
        f"{low}..{high}" for low, high in zip(places.amin(0).tolist(), places.amax(0).tolist(), strict=True)
    )
    return (
        f"{name} {tuple(actual.shape)}: {len(places)} wrong ({int(actual.isnan().sum())} NaN) within [{spans}]; "
        f"at {worst} it is {actual[worst]:.6g}, not {exact[worst]:.6g} +- {tolerance.expand(error.shape)[worst]:.3g}"
    )


def assert_identical(first, second):
    different = [name for name in first if not torch.equal(first[name], second[name])]
    assert not different, f"not the same bit for bit: {different}"


def assert_zero_in_padding(results, q_padding, k_padding):
    for name, unused in (("out", q_padding), ("dq", q_padding), ("dk", k_padding), ("dv", k_padding)):
        if name in results and unused.any():
            assert not results[name][unused.to(results[name].device)].any(), f"{name} is not exactly 0 in the padding"

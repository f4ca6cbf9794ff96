"""How far a result is from attention written out in float32.

The reference is slow, so it covers a sample: the last KV head with all of its query heads, in the first and last batch
entries, or in all of them if a learned tensor's gradient needs the whole batch or their caches differ in length.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from undivided.cli.bench.cases import Case, Inputs
from undivided.cli.bench.score_functions import FUNCTIONS, RELATIVE, unclamped

MOST_SCORES = 2**26  # at a time, for each batch entry
# In one head, the gradient of these is mostly a sum or two, which may cancel to nothing. So all heads are checked.
FEW_SUMS = ("slopes", RELATIVE)


class Reference:
    def __init__(self, case: Case, inputs: Inputs) -> None:
        self.case, self.inputs = case, inputs
        learns_bias = inputs.bias is not None and inputs.bias.requires_grad
        learns_score = any(tensor.requires_grad for tensor in inputs.score_tensors)
        self.entries = slice(None, None, 1 if learns_bias or learns_score or case.cached else max(case.batch - 1, 1))
        self.kv_heads = case.kv_heads if learns_score and case.score in FEW_SUMS else 1
        group = case.heads // case.kv_heads
        self.heads = slice(-group * self.kv_heads, None)
        q, k, v = (self._sample(tensor).requires_grad_(case.backward) for tensor in inputs[:3])
        if inputs.descale is not None:
            k, v = k * inputs.descale, v * inputs.descale
        d_out = self._sample(inputs.d_out)
        self.bias = None if inputs.bias is None else self._sample_learned(inputs.bias).requires_grad_(learns_bias)
        self.score_tensors = [tensor.detach().float().requires_grad_(learns_score) for tensor in inputs.score_tensors]
        out, largest = torch.empty_like(d_out), d_out.new_empty(d_out.shape[:3])
        for head, (queries, keys) in itertools.product(range(-q.shape[2], 0), _blocks(case)):
            scores = (q[:, queries, head] * case.dim**-0.5) @ k[:, keys, head // group].mT
            scores = self._final_scores(scores, head, queries, keys)
            if case.option == "return_max":
                largest[:, queries, head] = scores.detach().amax(-1)
            block = self._weights(scores, head) @ v[:, keys, head // group]
            out[:, queries, head] = block.detach()
            if case.backward:
                block.backward(d_out[:, queries, head])  # at once, which frees this block's scores
        leaves = [leaf for leaf in (q, k, v, self.bias) if leaf is not None]
        self.expected = [leaf.grad for leaf in leaves if leaf.grad is not None] or [out]
        self.expected += [self._sample_learned(x.grad) for x in self.score_tensors if x.grad is not None]
        if case.option == "return_max":
            self.expected.append(largest)

    def error(self, results: Sequence[Tensor]) -> float:
        """The largest of the results' relative errors in the Frobenius norm. NaN counts as 1.

        A sink's gradient is left out: it is one sum that may cancel to nothing, so its relative error has no bound.
        """
        if self.case.option == "return_max":
            results = results[0], results[1].mT  # the maximum has its heads first
        samples = [*map(self._sample, results[:3]), *map(self._sample_learned, results[3 : len(self.expected)])]
        # A short cache has a far larger output than a long one, and would drown out its error.
        axes = (1, 2, 3) if self.case.cached else None
        errors = [
            vector_norm(sample - expected, dim=axes) / vector_norm(expected, dim=axes)
            for sample, expected in zip(samples, self.expected, strict=True)
        ]
        return torch.stack(errors).nan_to_num(1.0).max().item()

    def _final_scores(self, scores: Tensor, head: int, queries: slice, keys: slice) -> Tensor:
        """`head` counts from the end, so it indexes the sample and the whole alike."""
        case, inputs = self.case, self.inputs
        positions = torch.arange(case.seq, device=scores.device)
        i, j = positions[queries, None], positions[keys]
        if case.softcap:
            scores = case.softcap * (scores / case.softcap).tanh()
        if self.bias is not None:
            group = torch.arange(case.batch, device=scores.device)[self.entries] // (case.batch // case.groups)
            scores = scores + self.bias[group, head, queries, keys]
        if inputs.slopes is not None:
            scores = scores - inputs.slopes[head] * (i - j).abs()
        if case.score:
            b = torch.arange(case.batch, device=scores.device)[self.entries, None, None]
            name, tensors = case.score, self.score_tensors
            if name == RELATIVE:  # in two steps, as PyTorch adds up one column's millions of gradients serially
                name, tensors = "table", [unclamped(tensors[0], case.seq)]
            scores = FUNCTIONS[name](scores, b, case.heads + head, i, j, *tensors)
        if case.causal:
            scores.masked_fill_(j > i, -torch.inf)
        if inputs.mask is not None:
            visible = inputs.mask.expand(case.batch, 1, case.seq, case.seq)[self.entries, 0, queries, keys]
            scores = scores.where(visible, -torch.inf)
        if inputs.cache_lengths is not None:
            scores.masked_fill_(j >= inputs.cache_lengths[self.entries, None, None], -torch.inf)
        return scores

    def _weights(self, scores: Tensor, head: int) -> Tensor:
        if self.inputs.sinks is not None:
            return F.pad(scores, (0, 1), value=self.inputs.sinks[head].item()).softmax(-1)[..., :-1]
        return scores.softmax(-1)

    def _sample(self, tensor: Tensor) -> Tensor:
        group = tensor.shape[2] // self.case.kv_heads
        return tensor.detach()[self.entries, :, -group * self.kv_heads :].float()

    def _sample_learned(self, tensor: Tensor) -> Tensor:
        """Of a bias or a score function's tensor. With fewer than three axes, it has the heads first."""
        return (tensor if tensor.ndim >= 3 else tensor[None]).detach()[:, self.heads].float()


def _blocks(case: Case) -> Iterator[tuple[slice, slice]]:
    """Each sequence's queries, a few at a time, with all of its keys."""
    if case.decode:
        yield slice(0, 1), slice(0, case.seq)
        return
    rows = max(MOST_SCORES // max(case.sequences), 1)
    for start, end in itertools.pairwise(itertools.accumulate(case.sequences, initial=0)):
        for first in range(start, end, rows):
            yield slice(first, min(first + rows, end)), slice(start, case.keys or end)

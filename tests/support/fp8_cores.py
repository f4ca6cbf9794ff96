"""Makes `math` round as a kernel on Hopper's FP8 tensor cores has to."""

import itertools

import torch
import torch.nn.functional as F

from support.cases import FP8


class RoundedWeights(torch.overrides.TorchFunctionMode):
    """Rounds what softmax returns to FP8, with each row's largest weight at 256 as in FlashAttention 3."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is not torch.Tensor.softmax:
            return result
        unit = result.amax(-1, keepdim=True) / 256
        return (result / unit).to(FP8).to(result.dtype) * unit


class CutScores(torch.overrides.TorchFunctionMode):
    """Takes QK, the first product of a padded call, from `products`."""

    def __init__(self, call):
        super().__init__()
        self._scores, group = products(call.q, call.k).double(), call.q.shape[2] // call.k.shape[2]
        for factors in call.options.get("descale", ())[:2]:
            of_kv_heads = torch.atleast_2d(factors).expand(-1, call.k.shape[2])
            self._scores *= of_kv_heads.repeat_interleave(group, dim=1)[..., None, None]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.Tensor.matmul and self._scores is not None:
            result, self._scores = self._scores.view_as(result), None
        return result


def products(q, k):
    """(batch, heads, Sq, Sk), by PyTorch's own FP8 product. The cores cut each term to 13 bits of the largest."""
    (batch, seq_q, heads, dim), (_, seq_k, kv_heads, _) = q.shape, k.shape
    rows = q.transpose(1, 2).reshape(batch, kv_heads, -1, dim).contiguous()
    columns = F.pad(k.transpose(1, 2).view(torch.uint8), (0, 0, 0, -seq_k % 16)).contiguous().view(FP8)
    one = torch.ones((), device=q.device)
    found = [
        torch._scaled_mm(rows[at], columns[at].T, one, one, out_dtype=torch.float32, use_fast_accum=True)
        for at in itertools.product(range(batch), range(kv_heads))
    ]
    return torch.stack(found).view(batch, heads, seq_q, -1)[..., :seq_k]

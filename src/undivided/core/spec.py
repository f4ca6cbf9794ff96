"""What stays the same from one of a model's calls to the next."""

import operator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from undivided.core.fp8 import FP8, out_dtype
from undivided.core.problem import Options, Problem

# What a back end's `FEATURES` may name: the optional fields of `Problem` and of `Options`, and "fp8".
PLAIN = frozenset({"left", "right", "q_offset", "return_lse", "needs_grad", "traced", "heads_first"})
LENGTHS = frozenset({"q_lengths", "kv_lengths", "kv_starts", "q_offsets"})
PACKED = frozenset({"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"})
MASKS = frozenset({"mask", "mask_intervals", "mask_bits", "batch_shape"})
SCORES = frozenset({"bias", "softcap", "alibi_slopes", "sinks"})
DROPOUT = frozenset({"dropout", "seed"})
CACHES = frozenset({"block_table", "fp8", "descale_q", "descale_k", "descale_v"})
# A later feature does not join this set. Each back end names it once it has it.
FIRST_RELEASE = PLAIN | LENGTHS | PACKED | MASKS | SCORES | DROPOUT | CACHES | {"deterministic"}
TREES = frozenset({"tree_mask", "tree_causal"})
SCORE_FUNCTIONS = frozenset({"score", "score_tensors"})
INDICES = frozenset({"indices", "index_block"})
MASK_BLOCKS = frozenset({"mask_key_block", "mask_query_block"})
EVERY_FEATURE = FIRST_RELEASE | TREES | SCORE_FUNCTIONS | INDICES | MASK_BLOCKS | {"return_max"}


_NONES = (None,) * len(Problem._fields)


class ScoreTensor(NamedTuple):
    dtype: torch.dtype
    rank: int
    is_learned: bool  # this call gives it a gradient


class ScoreFunction(NamedTuple):
    """All that a kernel's code for a score function follows from."""

    program: str
    tensors: tuple[ScoreTensor, ...]

    @property
    def learns(self) -> bool:
        return any(x.is_learned for x in self.tensors)

    def frozen(self) -> "ScoreFunction":
        """For a kernel that gives its tensors no gradient."""
        return self._replace(tensors=tuple(x._replace(is_learned=False) for x in self.tensors))


def _score_tensors(problem: Problem) -> tuple[ScoreTensor, ...]:
    needs_grad = problem.options.needs_grad
    return tuple([ScoreTensor(x.dtype, x.ndim, needs_grad and x.requires_grad) for x in problem.score_tensors or ()])


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A problem without its addresses, lengths, head counts and strides."""

    device: torch.device
    dtype: torch.dtype  # of q
    kv_dtype: torch.dtype
    dim: int
    dim_v: int
    options: Options
    given: frozenset[str] = frozenset()  # the optional fields of the problem that are not None
    bias_dtype: torch.dtype | None = None
    score_tensors: tuple[ScoreTensor, ...] = ()

    @staticmethod
    def of(problem: Problem) -> "Spec":
        q, v, bias = problem.q, problem.v, problem.bias
        return Spec(
            device=q.device,
            dtype=q.dtype,
            kv_dtype=v.dtype,
            dim=q.shape[-1],
            dim_v=v.shape[-1],
            options=problem.options,
            given=frozenset(name for name in Problem._field_defaults if getattr(problem, name) is not None),
            bias_dtype=None if bias is None else bias.dtype,
            score_tensors=_score_tensors(problem),
        )

    @staticmethod
    def key(problem: Problem) -> tuple[object, ...]:
        """The same for two problems only if their specs are, and made in a fraction of the time."""
        q, v, bias = problem.q, problem.v, problem.bias
        of_tensors = q.device, q.dtype, v.dtype, q.shape[-1], v.shape[-1], bias is None or bias.dtype
        of_score = problem.score_tensors is None or _score_tensors(problem)
        return problem.options, of_tensors, of_score, tuple(map(operator.is_, problem, _NONES))

    @cached_property
    def features(self) -> frozenset[str]:
        """All that a back end must support. A new field of `Problem` or `Options` shows up here by itself."""
        options = self.options
        used = {name for name, default in Options._field_defaults.items() if getattr(options, name) != default}
        return self.given | (used - {"axes", "sm_margin"}) | ({"fp8"} if self.fp8_cache else set())

    @cached_property
    def score(self) -> ScoreFunction | None:
        return None if self.options.score is None else ScoreFunction(self.options.score, self.score_tensors)

    @cached_property
    def out_dtype(self) -> torch.dtype:
        return out_dtype(self.dtype)

    @cached_property
    def kernel_bias_dtype(self) -> torch.dtype | None:
        """Our kernels read a bias in the dtype of their products, or in float32."""
        return self.bias_dtype if self.bias_dtype in (None, self.dtype) else torch.float32

    @cached_property
    def fp8_q(self) -> bool:
        return self.dtype is FP8

    @cached_property
    def fp8_cache(self) -> bool:
        return self.kv_dtype is FP8

    @cached_property
    def packed(self) -> bool:
        return "cu_seqlens_q" in self.given

    @cached_property
    def paged(self) -> bool:
        return "block_table" in self.given

    @cached_property
    def masked(self) -> bool:
        return not self.given.isdisjoint(("mask", "mask_intervals", "mask_bits"))

    @cached_property
    def tree(self) -> bool:
        return "tree_mask" in self.given

    @cached_property
    def indexed(self) -> bool:
        return "indices" in self.given

    @cached_property
    def biased(self) -> bool:
        return self.bias_dtype is not None

    @cached_property
    def alibi(self) -> bool:
        return "alibi_slopes" in self.given

    @cached_property
    def sinks(self) -> bool:
        return "sinks" in self.given

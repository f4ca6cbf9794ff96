"""Softcap, the bias and ALiBi as programs, which apply in this order and before a user's.

`math` evaluates them, so they are the definition. The other back ends have tuned code that does the same.
An axis of size 1 broadcasts because every index is clamped.
"""

import functools

from undivided.core import programs
from undivided.core.programs import INPUTS, Step

_SCORE, _B, _H, _P, _J = ([number] for number in range(INPUTS))


def _result_of(step: int) -> list[int]:
    return [INPUTS + step]


@functools.lru_cache(64)
def softcap(cap: float) -> str:
    """`cap * tanh(score / cap)`. As a tensor, the cap would be rounded to the scores' dtype."""
    steps = [
        Step("div.Tensor", [_SCORE, cap], {}, "float"),
        Step("tanh.default", [_result_of(0)], {}, "float"),
        Step("mul.Tensor", [_result_of(1), cap], {}, "float"),
    ]
    return programs.text(steps)


# `score + bias[b, h, p, j]`. It gets the query's row and the key's slot for p and j, which no offset or tree moves.
BIAS = programs.text(
    [
        Step("load", [0, _B, _H, _P, _J], {}, "float"),
        Step("add.Tensor", [_SCORE, _result_of(0)], {}, "float"),
    ]
)

# `score - slopes[b, h] * abs(p - j)`
ALIBI = programs.text(
    [
        Step("load", [0, _B, _H], {}, "float"),
        Step("sub.Tensor", [_P, _J], {}, "int64"),
        Step("abs.default", [_result_of(1)], {}, "int64"),
        Step("mul.Tensor", [_result_of(0), _result_of(2)], {}, "float"),
        Step("sub.Tensor", [_SCORE, _result_of(3)], {}, "float"),
    ]
)

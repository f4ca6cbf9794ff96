"""What a kernel is compiled for. A config fixes every constant and every argument's dtype."""

from typing import NamedTuple

from undivided.backends.triton.variants import Variant


class Tiles(NamedTuple):
    """No tile has more rows than `biases.WIDEST_BLOCK`, and no block more columns."""

    rows: int  # that a program keeps: queries, or keys in a pass by keys
    block: int  # rows of the other side in each step
    warps: int
    stages: int


class Config(NamedTuple):
    function: str  # the name of one in kernels/
    variant: Variant
    tiles: Tiles
    # A backward pass by queries gives dQ. One by keys gives dK, dV or both.
    by_keys: bool = False
    dx: bool = True
    dv: bool = False
    bias_pairs: bool = False  # the gradient of a bias with an entry for each query and key
    bias_rows: bool = False  # that of a bias with none for the streamed side
    all_partial: bool = False  # a mask's plan lists no block as full
    one_head: bool = False  # a forward tile's rows share their head, so a score function gets a scalar for it
    learns: bool = False  # this pass adds up the gradients of a score function's tensors

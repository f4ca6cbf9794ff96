"""Masks as small values that combine with `&` and `|`. Build one per batch and pass it to every layer as `mask=`."""

from undivided.masks.constructors import blocks, documents, from_dense, from_function, intervals, neighborhood, prefix
from undivided.masks.mask import Mask

__all__ = ["Mask", "blocks", "documents", "from_dense", "from_function", "intervals", "neighborhood", "prefix"]

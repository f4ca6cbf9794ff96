"""What a caller hears about the parts of xFormers that are not attention."""

from collections.abc import Callable
from typing import NoReturn


def missing(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"{module}.{name} is not in undivided.compat.xformers, which covers memory_efficient_attention, its "
            "siblings and the attn_bias classes; the rest of xFormers is out of scope"
        )

    return refuse

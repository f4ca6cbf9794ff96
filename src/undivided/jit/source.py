"""Everything that determines a cubin, apart from the compiler's version."""

from typing import NamedTuple


class Source(NamedTuple):
    name: str  # of the kernel
    main: str
    headers: tuple[tuple[str, str], ...]  # names and texts
    options: tuple[str, ...]

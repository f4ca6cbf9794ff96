"""Drop-ins for other attention interfaces. Each is a thin translation to the public API."""

from undivided.compat._install import install

__all__ = ["install"]

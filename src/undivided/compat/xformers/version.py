"""The release of xFormers whose interface this package follows. Callers choose their workarounds by it."""

__all__ = ["__version__"]
__version__ = "0.0.33"

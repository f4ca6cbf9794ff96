"""The attention of xFormers, under its import paths: `from undivided.compat.xformers import ops`."""

from undivided.compat.xformers import _scope, ops, version
from undivided.compat.xformers.version import __version__

__all__ = ["__version__", "ops", "version"]
__getattr__ = _scope.missing("xformers")
_has_cpp_library = True  # ComfyUI reads this to learn whether the kernels are there

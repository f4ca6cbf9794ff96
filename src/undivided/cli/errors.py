"""Mistakes that the user can mend, reported in one line."""

import importlib.util


class UsageError(Exception):
    pass


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(
            f'{module} is not installed: run `pip install {module}`, or `pip install ".[{extra}]"` in a clone'
        )

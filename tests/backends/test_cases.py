"""The table of cases on every back end that accepts them."""

import functools

import pytest

from support.cases import CASES
from support.checking import Prepared
from support.targets import LSE, LSE_GRAD, MODES, SHORT, TARGETS

prepare = functools.lru_cache(maxsize=1)(Prepared)


def _may_be_short(case):
    return max(case.dim, case.v_dim or 0) <= 128 and not case.deterministic


def _tests():
    """A case's tests are adjacent, so that they share one oracle."""
    for name, case in CASES:
        for target in TARGETS:
            # Borrowed kernels draw their own dropout pattern, which no oracle can follow.
            if (case.gpu_only and target.device == "cpu") or ((case.ours_only or case.dropout) and not target.ours):
                continue
            if target is SHORT and not _may_be_short(case):
                continue
            for mode in (LSE, LSE_GRAD) if case.ours_only or target is SHORT else MODES:
                yield pytest.param(case, target, mode, id=f"{name}-{target}-{mode.name}", marks=target.marks)


@pytest.mark.parametrize(("case", "target", "mode"), list(_tests()))
def test_case(case, target, mode):
    prepare(case, target.device).check(target, mode)


def test_names_are_unique():
    assert len(dict(CASES)) == len(CASES)

"""Matrices of cases, of which `make test` runs a few and `make test-all` the rest."""

import itertools

import pytest

from firstlight import _native

ISAS = _native.supported_isas()  # the best first


def cases(*axes, quick):
    """Each combination of the axes. `quick` is a list of them, or a test of one."""

    def marks(case):
        is_quick = quick(*case) if callable(quick) else (case if case[1:] else case[0]) in quick
        return () if is_quick else pytest.mark.exhaustive

    return [pytest.param(*case, marks=marks(case)) for case in itertools.product(*axes)]


def rest(*values):
    """One case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)

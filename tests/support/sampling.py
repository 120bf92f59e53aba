import pytest


def sampled(cases, *always):
    """Parameters for a slow test. All but `always` are left to `make test-exhaustive`."""
    return [case if case in always else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]

import pytest


def slow_except(quick, cases):
    """Parameters for a full matrix: `make test` runs the `quick` cases, and `make test-slow` runs the others."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]

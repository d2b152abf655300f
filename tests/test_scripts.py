"""The scripts take too long to run here, but a move or a rename in the package must not break them unseen."""

import importlib
from pathlib import Path

import pytest

SCRIPTS = sorted(path.stem for path in (Path(__file__).parents[1] / "scripts").glob("*.py"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_imports_and_says_what_it_is_for(name, upstream):
    assert importlib.import_module(name).__doc__


def test_every_rewrite_that_is_benchmarked_can_be_switched_off():
    from benchmark_rewrites import CASES, FOR_TENSORRT, without

    assert CASES
    for switch in [*(case[2] for case in CASES), *(without(name, "tensorrt") for name in FOR_TENSORRT.values())]:
        with switch as stand_in:
            assert getattr(switch.target, switch.attribute) is stand_in

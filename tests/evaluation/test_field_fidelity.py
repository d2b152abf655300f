"""Boxes can hold while a further field fails."""

import pytest

from detbake.evaluation.metrics.fidelity import measure_fidelity, shortfalls
from tests.support.kinds import KEYPOINTS, MASKS, RIPENESS, ROTATED, detections


@pytest.mark.parametrize("field", [MASKS, KEYPOINTS, ROTATED, RIPENESS], ids=lambda field: field.name)
def test_a_wrong_field_fails_its_own_gate(field):
    reference, wrong = ([detections(8, [field], seed, change) for seed in range(3)] for change in (0, 1))
    same = measure_fidelity(reference, reference, 0.25)
    assert same.field_agreement == {field.name: 100} and not shortfalls(same, 90)
    fidelity = measure_fidelity(reference, wrong, 0.25)
    assert fidelity.agreement == 100 and field.name in fidelity.describe()
    assert shortfalls(fidelity, 90) == [f"the agreement of {field.name} is under 90"]

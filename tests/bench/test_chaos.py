"""The verdict of `warmloop chaos` can fail."""

import numpy as np
import pytest

from engine.bench.chaos import ChaosReport
from engine.bench.chaos_script import Round

VALUES = np.array([0.0, 1.0, -2.5], np.float32)


def verdict(exact, computed=VALUES, drawn=VALUES, state=VALUES):
    report = ChaosReport(exact=exact)
    report.compare_round(Round(computed, drawn), Round(VALUES, VALUES))
    report.compare_state({"weights": state, "step": np.array(3)}, {"weights": VALUES, "step": np.array(3)})
    return report.twins_agree


@pytest.mark.parametrize("where", ["computed", "drawn", "state"])
@pytest.mark.parametrize("near", [[0.0, np.nextafter(np.float32(1), 2), -2.5], [-0.0, 1.0, -2.5]])
def test_one_other_bit_fails_only_exact_numerics(where, near):
    changed = {where: np.array(near, np.float32)}
    assert verdict(exact=True)
    assert not verdict(exact=True, **changed)
    assert verdict(exact=False, **changed)


@pytest.mark.parametrize("where", ["computed", "state"])
@pytest.mark.parametrize("far", [VALUES + 1e-3, VALUES * np.nan, VALUES[:2]])
def test_a_real_difference_fails_any_numerics(where, far):
    assert not verdict(exact=False, **{where: far})

"""What counts as progress, without a clock: a detector's time is its count of looks."""

import pytest

from engine.runtime.processes.hangs import CHECKS_PER_TIMEOUT, HangDetector, Vitals

TIMEOUT_S = 100


def hung_after_s(*processes, starting=False):
    detector, gap_s = HangDetector(TIMEOUT_S, len(processes)), TIMEOUT_S // CHECKS_PER_TIMEOUT
    times = range(gap_s, 7200, gap_s)
    return next(
        (at_s for at_s in times if detector.is_hung([each(at_s) for each in processes], starting=starting)), None
    )


@pytest.mark.parametrize(
    ("vitals_at", "expected_s"),
    [
        pytest.param(lambda s: Vitals(beats=s // 90), None, id="a slow heartbeat"),
        pytest.param(lambda s: Vitals(io_bytes=s * 100_000), None, id="a slow download"),
        pytest.param(lambda s: Vitals(beats=s // 900, cpu_s=s / 10), None, id="long layers on a crowded machine"),
        pytest.param(lambda s: Vitals(min(s, 50), min(s, 50)), 150, id="frozen"),
        pytest.param(lambda s: Vitals(cpu_s=s / 100, io_bytes=s * 1000), 100, id="polling for a lock"),
        pytest.param(lambda s: Vitals(cpu_s=s), 1000, id="an endless loop"),
        pytest.param(lambda s: None, 100, id="its machine does not answer"),
    ],
)
def test_only_a_process_without_progress_is_hung(vitals_at, expected_s):
    assert hung_after_s(vitals_at) == expected_s


def test_a_process_that_waits_for_another_is_hung_only_with_it():
    def beating_until_2000(s):
        return Vitals(beats=min(s, 2000))

    assert hung_after_s(beating_until_2000, lambda s: Vitals()) == 2100
    assert hung_after_s(beating_until_2000, lambda s: Vitals(cpu_s=min(s, 2500))) == 2600


def test_a_start_may_compile_for_half_an_hour_but_not_stand_still():
    assert hung_after_s(lambda s: Vitals(cpu_s=s), starting=True) == 1800
    assert hung_after_s(lambda s: Vitals(), starting=True) == 100

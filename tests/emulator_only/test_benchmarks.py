"""The device benchmarks on the emulator: tiny, with counts and no times."""

import pytest

from benchmarks.device.suites import SUITES
from tests.emulated_gpu import flashinfer_modules
from tests.gpu import kernels
from tests.gpu.benches import run_suite
from tests.gpu.command.groups import SIXTEEN_BIT

NO_TIMES = {"sequences", "drafts_per_sequence"}


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_gives_counts_and_no_times(monkeypatch, suite):
    monkeypatch.setattr(flashinfer_modules, "built", built := set())
    measurements = list(run_suite(suite))
    assert measurements and built <= kernels.names([SIXTEEN_BIT])
    for measurement in measurements:
        assert measurement.not_run is None and measurement.figures.keys() <= NO_TIMES
        assert measurement.share is measurement.busy_share is None
        if "transfer of" not in measurement.name:  # which has no steps
            assert measurement.operations_per_step and 0 < measurement.syncs_per_step <= 1
            assert {kernel.time_share for kernel in measurement.top_kernels} == {None}

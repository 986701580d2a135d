"""Runs the tests of the GPU back end on the GPU."""

import os
from collections import Counter

import pytest

from gpu.records import record
from gpu.setup import Setup

TESTS = (
    "tests/runtime/backends/cuda",
    "tests/runtime/backends/test_operations.py",
    "tests/convert/calibration/test_rounding.py",
)
MOST_WORKERS = 8  # each has a CUDA context of its own
REHEARSED = "test_strategies or (test_an_operation and moe)"  # all are still imported


class Outcomes:
    """A pytest plugin. The log gets each start and end, and so shows which test hangs."""

    def __init__(self) -> None:
        self.counts, self.running = Counter[str](), set[str]()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.running.add(nodeid)
        print(f"\n{dict(self.counts)}; running: {sorted(self.running)}")

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.running.discard(nodeid)
        print(f"\n{dict(self.counts)}; running: {sorted(self.running)}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.counts[report.outcome] += report.when == "call" or not report.passed
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed:
            record(work=report.nodeid, error=report.longreprtext)


def run(setup: Setup) -> None:
    workers = 1 if setup.rehearse else min(MOST_WORKERS, -(-len(os.sched_getaffinity(0)) // 2))
    arguments = [*TESTS, "-q", "--tb=short", "-m", "not granite and not large"]
    arguments += ["-p", "xdist.plugin", "-n", str(workers), "--dist", "worksteal"]
    arguments += ["-p", "no:cacheprovider", "--continue-on-collection-errors"]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # this machine's own could be anything
    if setup.device:
        os.environ["KTPACK_TEST_DEVICE"] = setup.device
    else:
        arguments += ["-k", REHEARSED]
    status = pytest.main(arguments, [outcomes := Outcomes()])
    record(work="Tests", value=outcomes.counts["passed"], unit="passed", outcomes=outcomes.counts)
    if status:
        record(work="pytest", error=f"It ended with status {int(status)}.")

"""The GPU's tests, `tuneyard doctor` and the attention kernels' times.

To pytest, this is the plug-in that tells each result at once.
"""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from typing import Any

from benchmarks.kit.findings import Finding, Item, check
from benchmarks.kit.setting import ROOT, Kit
from benchmarks.processes import started
from tuneyard.core.settings import usable_cores

_MARK = "finding: "
_STATUSES = {"passed": "ok", "failed": "failed", "skipped": "skipped"}


def _tell(report: Any) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:
        reasons = re.findall(r"^E +(.*)", report.longreprtext, re.M) or re.findall(r"Skipped: .*", report.longreprtext)
        text = ": ".join([f"`{report.nodeid}`", *(reason.rstrip("')")[:300] for reason in reasons[:1])])
        details = f"{report.longreprtext}\n{report.capstdout}\n{report.capstderr}" if report.failed else ""
        print(f"\n{_MARK}{json.dumps([_STATUSES[report.outcome], text, details])}", flush=True)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _tell(report)


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _tell(report)


def tests(kit: Kit) -> Iterator[Finding]:
    # Other files import the service's libraries, which the machine may lack.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if re.search(r"mark\.gpu\b", path.read_text())]
    workers = max(2, min(8, usable_cores() // 2))
    options = ["-q", "-m", "gpu", "-p", __name__, "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    command = ["pytest", *options, "--tb=short", "-n", workers, "--basetemp", kit.work / "tests", *files]
    variables = {"TORCHINDUCTOR_COMPILE_THREADS": "2", "TORCHINDUCTOR_CACHE_DIR": str(kit.work / "compiled")}
    variables |= {"REHEARSE_GPU_TESTS": "compiled" if kit.compile else "uncompiled"} if kit.is_rehearsal else {}
    statuses, others = [], []
    with started(command, subprocess.PIPE, **variables) as process:
        for line in process.stdout:
            if line.startswith(_MARK):
                status, text, details = json.loads(line.removeprefix(_MARK))
                statuses.append(status)
                yield Finding(status, text)
                kit.report.log(details)
            else:
                others.append(line)
        process.wait()
    kit.report.log("".join(others))
    counts = ", ".join(f"{statuses.count(status)} {outcome}" for outcome, status in _STATUSES.items())
    yield check(process.returncode == 0 and "ok" in statuses, f"pytest: {counts}, status {process.returncode}.")


def doctor(kit: Kit) -> Iterator[Finding]:
    path = kit.report.folder / "doctor.txt"
    with path.open("wb") as file, started(["tuneyard", "doctor"], file) as process:
        process.wait()
    ending = path.read_text().strip().rpartition("\n")[2]
    yield check(process.returncode == 0, f"`tuneyard doctor` ended with status {process.returncode}: {ending}")


def attention(kit: Kit) -> Iterator[Finding]:
    if kit.is_rehearsal:
        yield Finding("skipped", "The kernels need a GPU.")
        return
    for options in ([], ["--tune"]):
        with started(["benchmarks.attention", *options], subprocess.PIPE) as process:
            printed = process.communicate()[0]
        yield check(process.returncode == 0, f"\n\n{printed}")


ITEMS = [Item("tests", tests, share=0.7), Item("doctor", doctor), Item("attention", attention)]

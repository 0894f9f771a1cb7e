# SPDX-License-Identifier: Apache-2.0
"""Count test results. A program that crashes, stops early or runs nothing counts as a failure."""

import dataclasses
import re
from pathlib import Path
from typing import Self
from xml.etree import ElementTree


@dataclasses.dataclass
class TestResults:
    __test__ = False  # not a test class, despite its name

    passed: int = 0
    skipped: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)

    def __iadd__(self, other: Self) -> Self:
        self.passed += other.passed
        self.skipped += other.skipped
        self.failures += other.failures
        return self

    def __str__(self) -> str:
        skipped = f", {self.skipped} skipped" if self.skipped else ""
        return f"{self.passed} passed, {len(self.failures)} failed{skipped}"

    def _check_completion(self, name: str, status: int, planned_count: int) -> Self:
        """Add a failure if the counts or the exit status show that the program did not finish."""
        run_count = self.passed + self.skipped + len(self.failures)
        if not run_count or run_count != planned_count:
            self.failures.append(
                f"{name}: ran {run_count} of {planned_count} tests, status {status}"
            )
        elif status and not self.failures:
            self.failures.append(f"{name}: status {status}")
        return self

    @classmethod
    def from_tap(cls, name: str, status: int, output: str) -> Self:
        """Parse the TAP output of cmocka or the kselftest harness."""
        results = cls()
        for failed, text in re.findall(r"^(not )?ok \d+(.*)", output, re.M):
            if re.search(r"# (SKIP|XFAIL)", text):
                results.skipped += 1
            elif failed:
                results.failures.append(f"{name}: {text.strip(' -')}")
            else:
                results.passed += 1
        planned_count = sum(map(int, re.findall(r"^1\.\.(\d+)", output, re.M)))
        return results._check_completion(name, status, planned_count)

    @classmethod
    def from_junit(cls, name: str, status: int, path: Path) -> Self:
        """Parse pytest's JUnit XML file."""
        results = cls()
        cases = list(ElementTree.parse(path).iter("testcase")) if path.exists() else []
        for case in cases:
            outcomes = {child.tag for child in case}
            if outcomes & {"failure", "error"}:
                results.failures.append(f"{case.get('classname')}: {case.get('name')}")
            elif "skipped" in outcomes:
                results.skipped += 1
            else:
                results.passed += 1
        return results._check_completion(name, status, len(cases))

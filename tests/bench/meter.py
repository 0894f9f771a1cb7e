# SPDX-License-Identifier: Apache-2.0
"""Count instructions in an icount guest, where one nanosecond is one instruction."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from harness import host

PROGRAMS = host.BUILD / "tests/bench"
CGROUPS = Path("/sys/fs/cgroup")
# Long enough for RCU callbacks and deferred work to run, and so be counted.
DEFERRED_WORK_SECONDS = 0.3


def run_shell(script: str) -> str:
    return subprocess.check_output(["sh", "-ec", script], text=True)


def make_cgroup_wrapper(cgroup: str) -> list[str]:
    """Create cgroup, and return a command prefix that runs a command in it."""
    (CGROUPS / cgroup).mkdir(exist_ok=True)
    return ["sh", "-c", f'echo $$ >{CGROUPS / cgroup}/cgroup.procs && exec "$@"', "sh"]


@contextlib.contextmanager
def run_in_cgroup(
    cgroup: str, command: Sequence[Any], **options: Any
) -> Iterator[subprocess.Popen]:
    """Run command in a new cgroup, whose processes are killed when the with block ends."""
    with subprocess.Popen([*make_cgroup_wrapper(cgroup), *command], **options) as process:
        try:
            yield process
        finally:
            process.kill()
            (CGROUPS / cgroup / "cgroup.kill").write_text("1")
    events = CGROUPS / cgroup / "cgroup.events"
    host.wait_for(lambda: "populated 0" in events.read_text(), f"{cgroup} to end", 120)
    (CGROUPS / cgroup).rmdir()


def _read_cgroup_nanoseconds(cgroup: str) -> int:
    return int((CGROUPS / cgroup / "cpu.stat").read_text().split()[1]) * 1000


def _read_kernel_thread_nanoseconds() -> dict[str, int]:
    nanoseconds = {}
    for pid in Path("/proc/2/task/2/children").read_text().split():
        with contextlib.suppress(OSError):
            nanoseconds[pid] = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])
    return nanoseconds


def count_instructions(
    workload: Callable[[], Any], cgroup: str, excluded_cgroup: str | None = None
) -> int:
    """Return the user and kernel instructions of cgroup and all kernel threads in workload()."""

    def read_counters() -> tuple[int, dict[str, int]]:
        time.sleep(DEFERRED_WORK_SECONDS)
        return _read_cgroup_nanoseconds(cgroup) - (
            _read_cgroup_nanoseconds(excluded_cgroup) if excluded_cgroup else 0
        ), _read_kernel_thread_nanoseconds()

    before, threads_before = read_counters()
    workload()
    after, threads = read_counters()
    return (
        after
        - before
        + sum(nanoseconds - threads_before.get(pid, 0) for pid, nanoseconds in threads.items())
    )

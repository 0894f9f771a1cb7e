# SPDX-License-Identifier: Apache-2.0
"""How a command's cost grows with its input.

A module's measure_growth(factor) yields a Growth for each command that it times. To run one alone:

    cd tests && python3 -m bench.commands [--factor 100]
"""

import argparse
import os
import subprocess
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from harness import host


class Growth(NamedTuple):
    command: str
    typical_input: str  # such as "20 calls"
    cost: float
    scaled_cost: float  # the cost with an input that is factor times as large
    unit: str = "ms of CPU"


def measure_cpu_time(command: Sequence[Any], runs: int = 3, **options: Any) -> float:
    """Return the minimum CPU time of command and its waited-for children, in milliseconds."""

    def measure_once() -> float:
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            [str(argument) for argument in command], **streams | options
        ) as process:
            stderr = process.stderr.read() if process.stderr else ""
            _, wait_status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode:
            raise host.HarnessError(f"{command} exited with {process.returncode}: {stderr[-2000:]}")
        return (usage.ru_utime + usage.ru_stime) * 1000

    return min(measure_once() for _ in range(runs))


def print_table(rows: Iterable[Growth], factor: int) -> None:
    print(f"{'':<28}{'usual input':<26}{'cost':>10}{f'at {factor} times':>14}{'ratio':>8}")
    for row in rows:
        figures = f"{row.cost:>10,.1f}{row.scaled_cost:>14,.1f}{row.scaled_cost / row.cost:>8.1f}"
        print(f"{row.command:<28}{row.typical_input:<26}{figures} {row.unit}", flush=True)


def main(measure_growth: Callable[[int], Iterable[Growth]]) -> None:
    parser = argparse.ArgumentParser(description="Time commands on usual and on larger inputs.")
    parser.add_argument("--factor", type=int, default=10, help="how much larger; default 10")
    factor = parser.parse_args().factor
    print_table(measure_growth(factor), factor)

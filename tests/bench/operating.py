# SPDX-License-Identifier: Apache-2.0
"""The cost of the commands on a node, as its policy and its open requests grow.

Each count covers every task in an icount guest: the command, the agent and kernel threads.
"""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

from harness import host

from .growth import Growth, main
from .meter import DEFERRED_WORK_SECONDS, run_shell

APPS, TOOLS, RULES, REQUESTS = 2, 20, 10, 10
POLICY = Path("/tmp/policy.yaml")
INPUTS = {"policy": f"{TOOLS} tools, {RULES} rules", "requests": f"{REQUESTS} open requests"}
WHILE_UP = {
    "relgatectl run": ["relgatectl", "run", "--report", "/tmp/report.json", "/bin/true"],
    "relgatectl status": ["relgatectl", "status"],
    "relgate-audit": ["relgate-audit"],
}
UP, DOWN = ["relgatectl", "up", POLICY], ["relgatectl", "down"]


def write_policy(factor):
    tools = {f"t{n}": {"url": f"https://t{n}.test/v1/"} for n in range(TOOLS * factor)}
    app = {"command": ["/bin/sleep", "1d"], "tools": list(tools)[:TOOLS]}
    rules = [{"unit": f"u{n}.service", "to": "any", "tcp": n + 1} for n in range(RULES * factor)]
    apps = {f"a{n}": app for n in range(APPS * factor)}
    policy = {"role": "proxy", "apps": apps, "tools": tools, "infrastructure": rules}
    POLICY.write_text(json.dumps(policy))


def read_other_tasks_nanoseconds():
    """Return the CPU time of all other tasks. The agent's cgroup counter ends with the agent."""
    time.sleep(DEFERRED_WORK_SECONDS)
    total = Path("/proc/schedstat").read_text().partition("cpu0")[2].split()[6]
    return int(total) - int(Path("/proc/self/schedstat").read_text().split()[0])


def count_million_instructions(command):
    before = read_other_tasks_nanoseconds()
    subprocess.run(command, cwd="/", stdout=subprocess.DEVNULL, check=True)
    return (read_other_tasks_nanoseconds() - before) / 1e6


def get_request_count():
    return json.loads(run_shell("relgatectl status --json"))["counters"]["requests"]


@contextlib.contextmanager
def hold_requests(requests):
    """Open this many requests. The with block must stop the agent, which ends them."""
    expected_count = get_request_count() + requests
    command = ["relgatectl", "run", "/bin/sleep", "1d"]
    with contextlib.ExitStack() as stack:
        for _ in range(requests):
            stack.enter_context(subprocess.Popen(command, cwd="/", stderr=subprocess.DEVNULL))
        host.wait_for(
            lambda: time.sleep(0.5) or get_request_count() >= expected_count, "the requests", 600
        )
        yield


def measure(kind, factor):
    write_policy(factor if kind == "policy" else 1)
    costs = {
        "relgatectl up": count_million_instructions(UP),
        "relgatectl up, again": count_million_instructions(UP),
    }
    with hold_requests(REQUESTS * factor if kind == "requests" else 0):
        costs |= {name: count_million_instructions(command) for name, command in WHILE_UP.items()}
        costs["relgatectl down"] = count_million_instructions(DOWN)
    return {name: cost for name, cost in costs.items() if kind == "policy" or " up" not in name}


def measure_in_guest(factor):
    measure("policy", 1)  # brings every file into the guest's cache
    for kind, typical_input in INPUTS.items():
        costs, scaled_costs = measure(kind, 1), measure(kind, factor)
        for name, cost in costs.items():
            print(json.dumps([name, typical_input, cost, scaled_costs[name]]), flush=True)


def measure_growth(factor):
    vm = [host.ROOT / "tests/vm", "--no-build", "--icount", "--memory", "2G", "--timeout", "1800"]
    code = f"from bench.operating import measure_in_guest as run; run({factor})"
    rows = subprocess.check_output([*vm, sys.executable, "-c", code], cwd=host.ROOT / "tests")
    for row in rows.splitlines():
        yield Growth(*json.loads(row), unit="million instructions")


if __name__ == "__main__":
    main(measure_growth)

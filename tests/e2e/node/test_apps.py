# SPDX-License-Identifier: Apache-2.0
"""A policy's apps and backends, observed through their output, which the seal turns off."""

import re

import pytest

from harness.agent_control import start_agent
from harness.host import wait_for


def start_apps(guest, role, apps):
    return start_agent(guest, {"role": role, "apps": apps})


def make_shell_app(script, **keys):
    return {"command": ["sh", "-c", script], **keys}


def test_app_prewarm_starts_instances_with_distinct_users(guest):
    script = 'echo "warm $(id -u) $PORT $WORD"; sleep 100'
    read_output = start_apps(
        guest,
        "proxy",
        {
            "a": make_shell_app(script, prewarm=3, env={"WORD": "a b"}),
            "b": make_shell_app(script, prewarm=0),
        },
    )
    wait_for(lambda: read_output().count("warm") >= 3, "three warm apps")
    users = re.findall(r"^warm (\d+) 8080 a b$", read_output(), re.M)
    assert len(set(users)) == read_output().count("warm") == 3


def test_app_over_memory_or_process_limit_fails(guest):
    allocate_memory = "head -c 24M /dev/zero | tail -c 24M >/dev/null && echo $0 fits"
    fork_processes = "for i in 1 2 3 4 5 6 7 8; do sleep 100 & done; echo $0 fits"
    read_output = start_apps(
        guest,
        "worker",
        {
            name: {"command": ["sh", "-c", script, name], "limits": limits}
            for name, script, limits in [
                ("high_memory", allocate_memory, {"memory": "64M"}),
                ("low_memory", allocate_memory, {"memory": "8M"}),
                ("many", fork_processes, {"processes": 9}),
                ("few", fork_processes, {"processes": 8}),
            ]
        },
    )
    wait_for(lambda: read_output().count("ended with status") == 4, "the apps to end", 120)
    assert sorted(re.findall(r"^(\w+) fits", read_output(), re.M)) == ["high_memory", "many"]


def test_backend_with_devices_gets_them_and_restarts_after_exit(guest):
    script = "echo backend $(stat -c %t:%T /dev/kmsg) $(ls /sys/class/net); exit 3"
    read_output = start_apps(
        guest, "worker", {"llm": {"backend": ["sh", "-c", script], "devices": ["/dev/kmsg"]}}
    )
    wait_for(lambda: read_output().count("backend 1:b lo\n") >= 2, "a second start")
    assert "the backend of llm ended with status 3" in read_output()


@pytest.mark.machine(tpm=True)
def test_app_output_after_seal_is_discarded(guest):
    read_output = start_apps(guest, "worker", {"a": make_shell_app("echo spoken; exec sleep 100")})
    wait_for(lambda: "spoken" in read_output(), "the app's output")

    def get_app_pid():
        return guest.run("pidof sleep || true").stdout

    unsealed_pid = wait_for(get_app_pid, "the app")
    guest.run("relgatectl seal")
    wait_for(lambda: get_app_pid() not in ("", unsealed_pid), "an app started after the seal")
    assert read_output().count("spoken") == 1
    refused = guest.run("relgatectl run echo ran", check=False)
    assert (refused.returncode, refused.stdout) == (1, "") and "sealed" in refused.stderr


def test_metrics_failed_seal_is_counted(guest):
    guest.start_relgate("{role: worker, metrics: 9464}")
    assert "TPM" in guest.run("relgatectl seal", check=False).stderr
    lines = guest.run("busybox wget -qO- http://127.0.0.1:9464/metrics").stdout.splitlines()
    assert {"relgate_sealed 0", "relgate_seal_failures_total 1", "relgate_on_offer 0"} <= set(lines)

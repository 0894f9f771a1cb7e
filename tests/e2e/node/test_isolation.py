# SPDX-License-Identifier: Apache-2.0
"""Kernel objects that two concurrent requests share, and the devices of a backend."""

import json
import re
import sqlite3

import pytest

from harness.agent_control import start_agent
from harness.host import wait_for
from harness.images import GUEST_FILES

IN_SANDBOX = "relgatectl run --"
AS_PLAIN_USER = "setpriv --reuid=1000 --regid=1000 --clear-groups"
CONTROL_STATISTICS = ["/proc/loadavg", "/proc/meminfo", "/proc/net/sockstat"]
# The UUID is random at each read. The rest show CPU load, which timing reveals anyway.
VOLATILE_STATISTICS = re.compile(
    r"/proc/sys/kernel/random/uuid|/proc/cpuinfo|/sys/devices/system/cpu/.*(cpuidle|cpufreq)/.*"
)


def create_shared_files(guest, directory):
    """Create the files on a tmpfs: the guest's root is an overlay, whose inodes differ."""
    guest.run(f"mkdir -p {directory}; mount -t tmpfs -o mode=755 none {directory}")
    guest.write(f"{directory}/isolation.py", (GUEST_FILES / "isolation.py").read_text())
    for name in "posix", "ofd", "flock", "hint", "futex", "watched/file":
        guest.write(f"{directory}/{name}", bytes(4096))


def format_command(prefix, role, directory, *statistics_paths):
    program = f"python3 -IS {directory}/isolation.py {role} {directory}"
    return f"cd /; exec {prefix} {program} {' '.join(statistics_paths)} </dev/null"


def measure_channels(guest, prefix, directory, *statistics_paths):
    """Return what a receiver observes of a concurrent sender."""
    create_shared_files(guest, directory)
    jobs = []
    for role in "receiver", "sender":
        job = guest.start(format_command(prefix, role, directory, *statistics_paths))
        wait_for(lambda job=job: job.read_output() or job.poll() is not None, f"the {role}", 120)
        assert job.read_output().startswith("ready"), job.read_output(2)
        jobs.append(job)
    guest.write(f"{directory}/sent", "")
    result = json.loads(jobs[0].wait().stdout.removeprefix("ready\n"))
    jobs[1].kill()
    jobs[1].wait(check=False)
    guest.run(f"umount -l {directory}")
    return result


@pytest.mark.kernels("6.1", "6.12")
def test_sandbox_concurrent_request_is_not_observable(guest):
    guest.start_relgate("role: proxy")
    control = measure_channels(guest, AS_PLAIN_USER, "/srv/control", *CONTROL_STATISTICS)
    assert all(control["channels"].values()), control
    assert "nowait" in control["page_cache_probes"]
    assert control["changed_statistics"] == [*CONTROL_STATISTICS, "sysinfo", "ustat"]

    result = measure_channels(guest, IN_SANDBOX, "/srv/shared", "/sys", "/proc", "/proc/net")
    leaks = [name for name, is_open in result["channels"].items() if is_open]
    leaks += result["page_cache_probes"]
    leaks += [p for p in result["changed_statistics"] if not VOLATILE_STATISTICS.fullmatch(p)]
    assert leaks == [], " ".join(leaks)
    assert result["read_all_statistics"]


@pytest.mark.kernels("6.1", "6.12")
def test_sandbox_own_locks_and_watches_work(guest, tmp_path):
    guest.start_relgate("role: proxy")
    directory = "/srv/ordinary"
    create_shared_files(guest, directory)
    for name, journal_mode in ("shared", "DELETE"), ("persist", "PERSIST"), ("wal", "WAL"):
        database = sqlite3.connect(tmp_path / f"{name}.db")
        database.execute(f"PRAGMA journal_mode={journal_mode}")
        database.executescript("CREATE TABLE t(x); INSERT INTO t VALUES(7)")
        # Closing the database would delete its -wal and -shm files.
        for path in tmp_path.glob(f"{name}.db*"):
            guest.write(f"{directory}/{path.name}", path.read_bytes())
        database.close()
    total_kib = re.search(r"MemTotal: +(\d+)", guest.read("/proc/meminfo").decode())[1]

    assert guest.run(format_command(IN_SANDBOX, "ordinary", directory)).stdout == f"{total_kib}\n"
    tools = (
        "free -k | awk '/^Mem/ { print $2 }'; getconf _NPROCESSORS_ONLN; ps u $$ >&2; uptime >&2"
    )
    assert guest.run_request(tools)[0].stdout == f"{total_kib}\n{guest.machine.cpus}\n"
    guest.run(f"umount -l {directory}")


@pytest.mark.kernels("6.1", "6.12")
@pytest.mark.machine(tpm=True)
def test_seal_kernel_log_and_backend_status_stay_off_the_console(guest):
    def log_emergency(text):
        guest.run(f"echo '<0>{text}' >/dev/kmsg; dmesg | grep -q '{text}'")

    guest.needs_reboot = True
    apps = {"llm": {"backend": ["sh", "-c", "exit 77"]}}
    read_output = start_agent(guest, {"role": "worker", "apps": apps})
    wait_for(lambda: "status 77" in read_output(), "the backend's exit status")
    guest.write("/sys/module/printk/parameters/ignore_loglevel", "1")
    log_emergency("before the seal")
    guest.run("mount -t pstore pstore /sys/fs/pstore")

    guest.run("relgatectl seal")
    log_emergency("after the seal")
    assert b",kmsg_bytes=0 " in guest.read("/proc/mounts")

    def get_sealed_output():
        return read_output().partition("the gate is now sealed")[2]

    wait_for(lambda: "the backend of llm" in get_sealed_output(), "the backend to exit", 120)
    assert "status 77" not in get_sealed_output()
    assert "before the seal" in guest.read_kernel_log()
    assert "after the seal" not in guest.read_kernel_log()
    guest.run("relgate-audit")


def test_backend_device_with_false_accelerator_name_is_refused(guest):
    guest.run("""
        modprobe vgem
        mknod /dev/nvidia0 c 1 11
        ln -s ttyS0 /dev/nvidiactl
    """)
    expected_errors = {
        "/dev/nvidia0": "device 1:11 belongs to mem",
        "/dev/nvidiactl": "device 4:64 belongs to ttyS",
        "/dev/dri/renderD128": "the driver is none",
    }
    apps = {
        f"app{index}": {"backend": ["sh", "-c", "echo running; sleep 100"], "devices": [path]}
        for index, path in enumerate(expected_errors)
    }
    read_output = start_agent(guest, {"role": "worker", "apps": apps})
    wait_for(lambda: re.search("running|cannot start the backend of app2", read_output()), "app2")
    guest.run("rm /dev/nvidia0 /dev/nvidiactl")
    for path, error in expected_errors.items():
        assert f"{path} is not an accelerator: {error}" in read_output()
    assert "running\n" not in read_output()

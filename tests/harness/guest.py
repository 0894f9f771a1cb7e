# SPDX-License-Identifier: Apache-2.0
"""A long-lived guest, controlled over virtio-serial so that the gate cannot block the harness."""

import base64
import contextlib
import dataclasses
import itertools
import json
import re
import signal
import socket
import subprocess
import textwrap
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import host, pcap
from .host import HarnessError
from .machine import Machine, boot

KERNEL_FAULT_PATTERN = re.compile(
    r"^\[[ \d.]+\] (BUG:|WARNING:|Oops|Kernel panic|general protection)", re.M
)
# TAINT_BAD_PAGE, TAINT_DIE and TAINT_WARN.
FAULT_TAINTS = 1 << 5 | 1 << 7 | 1 << 9
BOOT_TIMEOUT_SECONDS = 300
STOP_AGENT_SCRIPT = """
    [ -d /sys/module/relgate ] || exit 0
    relgatectl down --keep-gate
    rm -rf /run/relgate/*
    echo loaded
"""

Command = str | Sequence[str | Path]


def _encode_base64(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


@dataclasses.dataclass
class Result:
    """The exit status and output of a Job."""

    returncode: int
    stdout: str
    stderr: str

    def json(self) -> Any:
        return json.loads(self.stdout)


@dataclasses.dataclass
class Job:
    """A process in the guest. It writes to files, so it never blocks on the host."""

    guest: "Guest"
    label: str
    path_prefix: str  # stdin, stdout and stderr are the guest's files PREFIX.0, .1 and .2
    pid: int
    returncode: int | None = None

    def read_output(self, fd: int = 1) -> str:
        return self.guest.read(f"{self.path_prefix}.{fd}").decode(errors="surrogateescape")

    def poll(self, timeout: float = 0) -> int | None:
        """Return the exit status, or None if the job still runs after timeout seconds."""
        if self.returncode is None:
            self.returncode = self.guest.call_agent("wait_for_job", self.pid, timeout)
        return self.returncode

    def kill(self, number: int = signal.SIGKILL) -> None:
        """Signal the job's process group."""
        self.guest.call_agent("kill_job", self.pid, number)

    def wait(self, timeout: float = 120, check: bool = True) -> Result:
        """Wait for the job to exit. With check, a nonzero status raises AssertionError."""
        deadline = time.monotonic() + timeout
        while (status := self.poll(0.5)) is None:
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(
                    f"{self.label}: timed out after {timeout:g} s\n{self.read_output(2)}"
                )
        result = Result(status, self.read_output(1), self.read_output(2))
        if check and status:
            raise AssertionError(f"{self.label}: status {status}\n{result.stdout}{result.stderr}")
        return result


class Guest:
    """A booted guest. Its methods are calls to in_guest/guest_agent.py."""

    def __init__(self, machine: Machine, agent_socket: socket.socket, directory: Path) -> None:
        self.machine = machine
        self.kernel = machine.kernel
        self.pcap = directory / "wire.pcap"
        self.console = directory / "console"
        self.needs_reboot = False  # if set, the next test gets a new guest
        self._agent_stream = agent_socket.makefile("rwb")
        self._lock = threading.Lock()
        self._jobs: list[Job] = []
        self._counter = itertools.count()
        self._capture_start = 0
        self._is_reset_pending = False
        self._read_reply()

    def _read_reply(self) -> dict[str, Any]:
        with contextlib.suppress(OSError):
            if line := self._agent_stream.readline():
                return json.loads(line)
        self.needs_reboot = True
        raise HarnessError(
            f"no reply from the guest agent. Console:\n{self.read_kernel_log()[-6000:]}"
        )

    def call_agent(self, *request: Any) -> Any:
        """Call an operation of the guest agent; request is its name and arguments."""
        with self._lock:
            self._agent_stream.write(json.dumps(request).encode() + b"\n")
            self._agent_stream.flush()
            reply = self._read_reply()
        if "error" in reply:
            raise OSError(*reply["error"])
        return reply["value"]

    def read(self, path: str) -> bytes:
        return base64.b64decode(self.call_agent("read_file", path))

    def write(self, path: str, data: str | bytes, mode: int = 0o644) -> str:
        """Write a file in the guest, creating its directory, and return path."""
        if path.startswith(("/run/relgate", "/proc", "/sys")):
            self._finish_reset()
        self.call_agent("write_file", path, _encode_base64(data), mode)
        return path

    def _start(self, label: str, stdin: str | bytes, argv: list | None, code: str | None) -> Job:
        self._finish_reset()
        path_prefix = f"/run/harness/jobs/{next(self._counter)}"
        job = Job(
            self,
            label,
            path_prefix,
            self.call_agent("start_job", path_prefix, _encode_base64(stdin), argv, code),
        )
        self._jobs.append(job)
        return job

    def start(self, command: Command, stdin: str | bytes = b"") -> Job:
        """Start an argument list, or a string under "sh -e", in the background."""
        argv = ["sh", "-ec", command] if isinstance(command, str) else list(map(str, command))
        return self._start(str(command), stdin, argv, None)

    def start_python(self, code: str) -> Job:
        """Start Python code in the background. It can import the modules in in_guest/."""
        return self._start(code, b"", None, textwrap.dedent(code))

    def run(
        self, command: Command, check: bool = True, stdin: str | bytes = b"", timeout: float = 120
    ) -> Result:
        return self.start(command, stdin).wait(timeout, check)

    def run_python(self, code: str, check: bool = True, timeout: float = 120) -> Result:
        return self.start_python(code).wait(timeout, check)

    def start_relgate(self, policy: str, *options: str, check: bool = True) -> Result:
        """Run "relgatectl up" with the text policy."""
        self._is_reset_pending &= not check
        path = self.write("/tmp/policy.yaml", textwrap.dedent(policy))
        return self.run(["relgatectl", "up", *options, path], check)

    def run_request(
        self, command: Command, check: bool = True, timeout: float = 120
    ) -> tuple[Result, dict[str, Any]]:
        """Run command under "relgatectl run"; return its result and the report."""
        argv = ["sh", "-c", command] if isinstance(command, str) else command
        report = f"/tmp/report-{next(self._counter)}.json"
        result = self.run(
            ["relgatectl", "run", "--report", report, "--", *argv], check, timeout=timeout
        )
        return result, json.loads(self.read(report))

    def reboot(self) -> None:
        """Reboot a guest whose systemd starts the guest agent, and wait for the agent."""
        self.start("sleep 2; systemctl reboot")
        self._jobs.clear()
        self._read_reply()

    def reset_capture(self) -> None:
        """Make read_capture() skip the packets captured so far."""
        self._capture_start += len(pcap.read_frames(self.pcap, self._capture_start))

    def read_capture(self) -> list[pcap.Packet]:
        """Return the packets in both directions since the test began or reset_capture()."""
        return pcap.read_packets(self.pcap, self._capture_start)

    def read_kernel_log(self) -> str:
        return self.console.read_text(errors="replace")

    def read_fault_taint(self) -> int:
        """Return the taint flags that a kernel warning or oops sets; 0 if the guest has stopped."""
        with contextlib.suppress(HarnessError, OSError):
            return int(self.read("/proc/sys/kernel/tainted")) & FAULT_TAINTS
        return 0

    def read_stderr(self) -> str:
        """Return the stderr of this test's jobs, which a relgated that they started inherits."""
        return "".join(job.read_output(2) for job in self._jobs)

    def reset(self) -> None:
        """Kill the jobs and stop relgated. Sets needs_reboot if that fails, as after the seal.

        Unloading and reloading the BPF programs takes five seconds. So the gate stays up, and
        _finish_reset() takes it down only if the next test runs something before start_relgate().
        """
        for job in self._jobs:
            if job.returncode is None:
                job.kill()
                job.poll(5)
        if not self._is_reset_pending:
            stopped = self.run(STOP_AGENT_SCRIPT, check=False)
            self.needs_reboot |= stopped.returncode != 0
            self._is_reset_pending = "loaded" in stopped.stdout
        self._jobs.clear()

    def _finish_reset(self) -> None:
        if self._is_reset_pending:
            self._is_reset_pending = False
            self.run("relgatectl down; [ ! -d /sys/module/relgate ] || rmmod relgate")


class AgentPort(contextlib.AbstractContextManager):
    """The guest agent's virtio-serial port. Pass QEMU self.qemu and the fd qemu_socket."""

    def __init__(self) -> None:
        self._host_socket, self.qemu_socket = socket.socketpair()
        self.qemu = ("-chardev", f"socket,id=harness,fd={self.qemu_socket.fileno()}")
        self.qemu += ("-device", "virtserialport,name=harness,chardev=harness")

    def __exit__(self, *exception: Any) -> None:
        self._host_socket.close()
        self.qemu_socket.close()

    def attach(self, machine: Machine, directory: Path) -> Guest:
        """Wait for the guest agent's first message, and return the Guest."""
        self.qemu_socket.close()
        self._host_socket.settimeout(BOOT_TIMEOUT_SECONDS)
        (directory / "console").touch()
        return Guest(machine, self._host_socket, directory)


@contextlib.contextmanager
def start(machine: Machine, directory: Path) -> Iterator[Guest]:
    """Boot a guest, with its console and capture in directory.

    Only one can run at a time, because every guest has the same address.
    """
    directory.mkdir(parents=True, exist_ok=True)
    port = AgentPort()
    machine_with_port = dataclasses.replace(machine, qemu=machine.qemu + port.qemu)
    agent_command = ["/usr/bin/python3", "-uIS", str(host.GUEST_FILES / "guest_agent.py")]
    popen_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    popen_options["pass_fds"] = [port.qemu_socket.fileno()]
    with (
        port,
        boot(
            machine_with_port,
            agent_command,
            directory / "console",
            directory / "wire.pcap",
            **popen_options,
        ) as process,
    ):
        try:
            guest = port.attach(machine, directory)
        except HarnessError as error:
            process.kill()
            raise HarnessError(f"{error}\n{process.communicate()[1].decode()}") from None
        yield guest

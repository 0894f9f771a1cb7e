# SPDX-License-Identifier: Apache-2.0
"""Runs in a guest and serves harness.guest's calls, one JSON line each, over virtio-serial."""

import base64
import contextlib
import json
import os
import select
import signal
import sys
import traceback


def read_file(path: str) -> str:
    with open(path, "rb") as file:
        return base64.b64encode(file.read()).decode()


def write_file(path: str, data: str, mode: int) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(base64.b64decode(data))
    os.chmod(path, mode)


def run_job(command: list[str] | None, code: str | None) -> None:
    if command:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(command[0], command)
    exec(code, {"__name__": "__main__"})


def start_job(path_prefix: str, stdin: str, command: list[str] | None, code: str | None) -> int:
    """Fork a session that runs command, or Python code in this interpreter; return its pid.

    The job's stdin, stdout and stderr are the files path_prefix.0, .1 and .2.
    """
    write_file(f"{path_prefix}.0", stdin, 0o644)
    write_file(f"{path_prefix}.1", "", 0o666)
    write_file(f"{path_prefix}.2", "", 0o666)
    if pid := os.fork():
        return pid
    status = 0
    try:
        os.setsid()
        for fd in range(3):
            os.dup2(
                os.open(f"{path_prefix}.{fd}", os.O_WRONLY | os.O_APPEND if fd else os.O_RDONLY), fd
            )
        os.closerange(3, 64)
        run_job(command, code)
    except SystemExit as exit_request:
        status = (
            exit_request.code
            if isinstance(exit_request.code, int)
            else int(exit_request.code is not None)
        )
    except BaseException:
        traceback.print_exc()
        status = 127 if command else 1
    os._exit(status)


def wait_for_job(pid: int, timeout: float) -> int | None:
    """Return the exit status of pid, or None if it still runs after timeout seconds."""
    pidfd = os.pidfd_open(pid)
    has_exited = select.select([pidfd], [], [], timeout)[0]
    os.close(pidfd)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if has_exited else None


def kill_job(pid: int, signal_number: int) -> None:
    try:
        os.killpg(pid, signal_number)
    except ProcessLookupError:
        # The job has either exited or not yet called setsid().
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def main() -> None:
    handlers = (read_file, write_file, start_job, wait_for_job, kill_job)
    operations = {handler.__name__: handler for handler in handlers}
    sys.path.append(os.path.dirname(__file__))
    port = os.open("/dev/virtio-ports/harness", os.O_RDWR)
    with open(port, "rb") as requests, open(port, "wb", closefd=False) as replies:
        replies.write(b"{}\n")
        replies.flush()
        for line in requests:
            name, *arguments = json.loads(line)
            try:
                reply = {"value": operations[name](*arguments)}
            except OSError as error:
                reply = {"error": [error.errno, error.strerror, error.filename]}
            replies.write(json.dumps(reply).encode() + b"\n")
            replies.flush()


main()

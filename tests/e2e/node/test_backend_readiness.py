# SPDX-License-Identifier: Apache-2.0
"""A worker advertises itself only while every backend listens on $PORT."""

import contextlib
import signal

import pytest

from harness.agent_control import start_sealed_agent
from harness.host import wait_for
from harness.metrics import METRICS_PORT, get_restart_counts
from harness.network import send_http_request
from harness.sealed import NODE, make_signal_script, serve_log, wait_for_request_key

# Listens after the test kills its sleep process, and exits at its first connection.
BACKEND = ["sh", "-c", 'sleep "$0"; exec busybox nc -l -w "$0" -p "$PORT"']
# The node is not in the log, which front checks next after the backends.
ALL_LISTENING = "not_logged: "


def wait_for_refusal(expected):
    def is_refused():
        with contextlib.suppress(OSError):
            status, body = send_http_request(NODE, "/v1/bundle")
            return status == 503 and body.decode().startswith(expected)

    wait_for(is_refused, f"/v1/bundle to answer {expected!r}", 30)


def wait_for_loading(app):
    wait_for_refusal(f"not_listening: the backend of {app} does not listen on $PORT")


def kill_backend_process(guest, *arguments):
    """Sends SIGKILL to the process of the guest that has exactly this command line."""
    command_line = "".join(f"{argument}\0" for argument in arguments).encode()
    guest.run_python(f"""
        import contextlib, os, pathlib, time
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
                with contextlib.suppress(OSError):
                    if path.read_bytes() == {command_line!r}:
                        os.kill(int(path.parent.name), 9)
                        raise SystemExit
            time.sleep(0.1)
        raise TimeoutError({command_line!r})
    """)


@pytest.mark.slow
@pytest.mark.machine(tpm=True)
def test_advertisement_backend_not_listening_is_refused(guest, serve, tmp_path):
    policy = {
        "role": "worker",
        "apps": {"a": {"backend": [*BACKEND, "1001"]}, "b": {"backend": [*BACKEND, "1002"]}},
        "log": f"http://192.0.2.1:{serve_log(serve, tmp_path)}/",
        "metrics": METRICS_PORT,
    }
    start_sealed_agent(guest, policy)
    wait_for_loading("a")
    kill_backend_process(guest, "sleep", "1001")
    wait_for_loading("b")
    assert send_http_request(NODE, "/v1/evidence")[0] == 200
    kill_backend_process(guest, "sleep", "1002")
    wait_for_refusal(ALL_LISTENING)

    guest.run_python(make_signal_script("front", signal.SIGKILL))
    wait_for_request_key()
    wait_for_refusal(ALL_LISTENING)
    # No backend restarted, so the readiness check did not connect to any.
    assert get_restart_counts() == {"front": 1}

    kill_backend_process(guest, "busybox", "nc", "-l", "-w", "1002", "-p", "8080")
    wait_for_loading("b")
    kill_backend_process(guest, "sleep", "1002")
    wait_for_refusal(ALL_LISTENING)

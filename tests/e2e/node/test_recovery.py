# SPDX-License-Identifier: Apache-2.0
"""When an agent process is killed or stopped, traffic stops and the agent restarts itself."""

import concurrent.futures
import http.client
import itertools
import json
import signal

import pytest

from harness import channel
from harness.agent_control import get_operator_key, sign_admin_command, start_sealed_agent
from harness.host import wait_for
from harness.network import send_http_request
from harness.sealed import NODE, make_request, make_signal_script, serve_log, wait_for_request_key

POLICY = """
    role: proxy
    tools: {search: {url: "http://search.test/", addresses: [192.0.2.1]}}
    resolvers: [192.0.2.1]
"""
CALL_TOOL_CGI = """#!/bin/sh
curl -s "http://search.test/$QUERY_STRING" >/dev/null
printf 'Content-Type: text/plain\\r\\n\\r\\n'
"""
SIGNALS = (signal.SIGKILL, signal.SIGSTOP)
# Faults that restart the whole agent; test_restarts.py covers scout and dispatch.
# The monitor's parent serves no request, so stopping it matters only with a second fault.
FAULTS = [
    *itertools.product(("relgated", "front", "callout"), SIGNALS),
    ("relgated-parent", signal.SIGKILL),
]
SEALED_FAULTS = [*FAULTS, *itertools.product(("keys",), SIGNALS)]
# The restart is delayed if the agent ran for less time than this.
WAIT_FOR_BACKOFF_RESET = """
    import time
    time.sleep(10)
"""


def start_and_seal(guest, log_port):
    guest.write("/srv/www/cgi-bin/call", CALL_TOOL_CGI, 0o755)
    server = '[busybox, httpd, -f, -p, "127.0.0.1:8080", -h, /srv/www]'
    guest.start_relgate(f"""{POLICY}
    log: http://192.0.2.1:{log_port}/
    apps: {{a: {{command: {server}, tools: [search]}}}}
    """)
    guest.run("relgatectl seal")


def list_targets(report):
    return [call["url"].removeprefix("http://search.test") for call in report["outboundCalls"]]


def signal_under_load(guest, tool, name, signal_number):
    path = f"/{name}/{signal_number}"

    def get_received():
        return [call.target for call in tool.calls if call.target.startswith(f"{path}/")]

    curl = ["curl", "-s", f"http://search.test{path}/[1-1000000]"]
    load = guest.start(["relgatectl", "run", "--report", "/tmp/load.json", "--", *curl])
    wait_for(lambda: len(get_received()) >= 5, "calls to flow", 60)
    guest.run_python(make_signal_script(name, signal_number))
    assert load.wait(check=False).returncode == 125
    interrupted_report = json.loads(guest.read("/tmp/load.json"))
    assert interrupted_report["complete"] is False

    # When the next request ends, every call that was in flight has reached the tool.
    _, report = guest.run_request(["curl", "-sf", "http://search.test/after"])
    assert report["complete"] and list_targets(report) == ["/after"]
    return get_received(), list_targets(interrupted_report)


@pytest.mark.kernels("6.1", "6.12")
def test_recovery_killed_or_stopped_process_fails_only_open_requests(guest, dns, serve):
    tool = serve(80)
    guest.start_relgate(POLICY)
    final_counts = {}
    guest.run_python(make_signal_script("relgated-parent", signal.SIGSTOP))
    for name, signal_number in FAULTS:
        received, recorded = signal_under_load(guest, tool, name, signal_number)
        final_counts[f"/{name}/{signal_number}/"] = len(received)
        # The report is incomplete because it lacks the entries that front had not yet sent.
        common_count = min(len(received), len(recorded))
        assert received[:common_count] == recorded[:common_count]
        if name != "front":
            assert len(recorded) >= len(received) - 1, (name, signal_number)
    for path, count in final_counts.items():
        assert sum(call.target.startswith(path) for call in tool.calls) == count, path


@pytest.mark.machine(tpm=True)
@pytest.mark.kernels("6.1", "6.12")
@pytest.mark.parametrize(
    "faults",
    [
        pytest.param([("relgated", signal.SIGKILL), ("keys", signal.SIGSTOP)], id="two"),
        pytest.param(
            SEALED_FAULTS,
            id="all",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_recovery_sealed_node_under_load_serves_again(guest, dns, serve, tmp_path, faults):
    tool = serve(80)
    start_and_seal(guest, serve_log(serve, tmp_path))
    key, final_counts = wait_for_request_key(), {}

    def count_calls(path):
        return sum(call.target.startswith(f"/{path}/") for call in tool.calls)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for name, signal_number in faults:
            path = f"{name}-{int(signal_number)}"
            load = pool.submit(make_request(key, f"/cgi-bin/call?{path}/[1-1000000]").process, 0)
            wait_for(lambda path=path: count_calls(path) >= 5, "calls to flow", 120)
            guest.run_python(make_signal_script(name, signal_number))
            # No final entry: the response is cut off, which a device reports as incomplete.
            assert isinstance(load.exception(120), (http.client.IncompleteRead, ConnectionError))
            key = wait_for_request_key(key)
            final_counts[path] = count_calls(path)
    assert make_request(key, "/cgi-bin/call?after/").process(0)[0][0] == channel.ACCEPT
    assert count_calls("after") == 1 and final_counts == {
        path: count_calls(path) for path in final_counts
    }


@pytest.mark.slow
@pytest.mark.kernels("6.1", "6.12")
@pytest.mark.machine(icount=True)
def test_recovery_service_returns_within_two_seconds_of_guest_time(guest):
    """The guest's clock counts instructions, so the host's load does not affect it."""
    guest.start_relgate(POLICY)
    for name, signal_number in FAULTS:
        timed = """
    import subprocess, time
    start = time.monotonic()
    while subprocess.run(["relgatectl", "run", "true"]).returncode:
        assert time.monotonic() - start < 2
    print(time.monotonic() - start)
"""
        seconds = float(
            guest.run_python(
                WAIT_FOR_BACKOFF_RESET + make_signal_script(name, signal_number) + timed
            ).stdout
        )
        print(f"{name}, signal {signal_number}: {seconds:.3f} s")
        assert seconds < 2


@pytest.mark.slow
@pytest.mark.kernels("6.1", "6.12")
@pytest.mark.machine(icount=True, tpm=True)
def test_recovery_sealed_node_has_new_key_within_two_seconds_of_guest_time(guest, serve, tmp_path):
    start_and_seal(guest, serve_log(serve, tmp_path))
    wait_for_request_key()
    before = """
    import socket, time

    def get_bundle():
        try:
            with socket.create_connection(("127.0.0.1", 7443)) as sock:
                sock.sendall(b"GET /v1/evidence HTTP/1.0\\r\\n\\r\\n")
                answer = sock.makefile("rb").read()
        except OSError:
            return None
        return answer if b" 200 " in answer[:16] else None

    old, start = get_bundle(), time.monotonic()
"""
    after = """
    while get_bundle() in (None, old):
        time.sleep(0.02)
    print(time.monotonic() - start)
"""
    for name, signal_number in SEALED_FAULTS:
        code = WAIT_FOR_BACKOFF_RESET + before + make_signal_script(name, signal_number) + after
        seconds = float(guest.run_python(code).stdout)
        print(f"{name}, signal {signal_number}: {seconds:.3f} s")
        assert seconds < 2


@pytest.mark.slow
@pytest.mark.machine(tpm=True)
def test_recovery_drain_and_resume_persist_across_restart(guest, serve, tmp_path):
    key_file = tmp_path / "operator.key"
    policy = {"role": "worker", "apps": {"a": {"command": ["sleep", "1000"]}}}
    policy["operators"] = [get_operator_key(key_file)]
    policy["log"] = f"http://192.0.2.1:{serve_log(serve, tmp_path)}/"
    key = start_sealed_agent(guest, policy)
    # The guest is not in the log, which is the refusal that remains after a resume.
    for verb, code in (("drain", b"draining: "), ("resume", b"not_logged: ")):
        admin_command = sign_admin_command(key_file, key, verb)
        make_request(key, service=".operator", content=admin_command).process(0)
        assert send_http_request(NODE, "/v1/bundle")[1].startswith(code)
        guest.run_python(make_signal_script("front", signal.SIGKILL))
        key = wait_for_request_key(key)
        assert send_http_request(NODE, "/v1/bundle")[1].startswith(code)

# SPDX-License-Identifier: Apache-2.0
"""Which requests a failed process ends, and how restarts are delayed and counted."""

import concurrent.futures
import contextlib
import re
import signal
import threading
import time

import cbor2
import pytest

from harness.agent_control import start_agent, start_sealed_agent
from harness.host import wait_for
from harness.metrics import METRICS_PORT, get_metrics, get_restart_counts
from harness.network import send_http_request
from harness.sealed import NODE, make_request, make_signal_script, serve_log

CGI = """#!/bin/sh
curl -s "http://search.test/$QUERY_STRING/[1-2]" >/dev/null
printf 'Content-Type: text/plain\\r\\n\\r\\n'
"""
FORWARD_REFUSAL = """#!/bin/sh
curl -s --data-binary "$(curl -s http://llm.worker/)" http://search.test/ >/dev/null
printf 'Content-Type: text/plain\\r\\n\\r\\n'
"""
SERVER = ["busybox", "httpd", "-f", "-p", "127.0.0.1:8080", "-h", "/srv/www"]


def start_node(guest, **policy):
    return start_agent(guest, policy | {"metrics": METRICS_PORT})


def start_sealed_proxy(guest, cgi_script, apps, gateway_port, log_port):
    """Seal a proxy that has the tool "search" and /cgi-bin/call. Return its request key."""
    guest.write("/srv/www/cgi-bin/call", cgi_script, 0o755)
    policy = {
        "role": "proxy",
        "apps": apps,
        "tools": {"search": {"url": "http://search.test/", "addresses": ["192.0.2.1"]}},
        "resolvers": ["192.0.2.1"],
        "gateways": [f"http://192.0.2.1:{gateway_port}"],
        "log": f"http://192.0.2.1:{log_port}/",
        "metrics": METRICS_PORT,
    }
    return start_sealed_agent(guest, policy)


def wait_for_restarts(**expected):
    def is_counted():
        with contextlib.suppress(OSError):
            return get_restart_counts() == expected

    wait_for(is_counted, f"the restart counts to be {expected}", 60)


def get_pid(guest, name):
    return guest.run(f"pidof {name} || true").stdout.strip()


@pytest.mark.machine(tpm=True)
def test_restart_scout_or_dispatch_ends_only_requests_that_use_it(guest, dns, serve, tmp_path):
    released = threading.Event()

    def reply_when_released(call):
        released.wait(300)
        call.reply(b"")

    tool = serve(80, reply_when_released)
    gateway = serve(0, lambda call: call.reply(cbor2.dumps([1, []])))
    app = {"command": SERVER, "tools": ["search"]}
    apps = {"plain": app, "delegating": app | {"workers": ["llm"]}}
    key = start_sealed_proxy(guest, CGI, apps, gateway.port, serve_log(serve, tmp_path))

    def submit_request(service):
        return pool.submit(make_request(key, f"/cgi-bin/call?{service}", service).process, 0)

    with concurrent.futures.ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(released.set)
        plain, delegating = submit_request("plain"), submit_request("delegating")
        wait_for(lambda: len(tool.calls) == 2, "both requests to call the tool", 120)
        for count, signal_number in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
            bundle = send_http_request(NODE, "/v1/evidence")[1]
            guest.run_python(make_signal_script("scout", signal_number))
            wait_for_restarts(scout=count)
            # keys makes a new bundle when the new scout sends it proofs.
            wait_for(
                lambda old=bundle: send_http_request(NODE, "/v1/evidence")[1] != old,
                "a new bundle",
                60,
            )
        assert not plain.done() and not delegating.done()
        guest.run_python(make_signal_script("dispatch", signal.SIGKILL))
        wait_for_restarts(scout=2, dispatch=1)
        delegating.result(60)
        assert not plain.done()
        released.set()
        plain.result(120)
        targets = sorted(call.target for call in tool.calls)
        assert targets == ["/delegating/1", "/plain/1", "/plain/2"]
        submit_request("delegating").result(120)
    assert [call.target for call in tool.calls[3:]] == ["/delegating/1", "/delegating/2"]
    assert get_metrics()['refusals_total{code="app_failed"}'] == 1


@pytest.mark.slow
@pytest.mark.machine(tpm=True)
def test_restart_dispatch_holds_calls_until_workers_are_listed(guest, dns, serve, tmp_path):
    def list_workers(call):
        # Keeps scout busy, so the call reaches the new dispatch before the listing.
        time.sleep(9 if is_slow.is_set() else 0)
        call.reply(cbor2.dumps([1, [[[bytes(16), 7443], b"not a bundle"]]]))

    is_slow = threading.Event()
    tool, gateway = serve(80), serve(0, list_workers)
    apps = {"a": {"command": SERVER, "tools": ["search"], "workers": ["llm"]}}
    key = start_sealed_proxy(guest, FORWARD_REFUSAL, apps, gateway.port, serve_log(serve, tmp_path))
    is_slow.set()
    guest.run_python(make_signal_script("dispatch", signal.SIGKILL))
    wait_for_restarts(dispatch=1)
    make_request(key, "/cgi-bin/call").process(0)
    [call] = tool.calls
    assert b"no valid worker runs llm" in call.body and b"lists none" not in call.body


def test_restart_in_quick_succession_backs_off_and_is_counted(guest):
    read_output = start_node(guest, role="proxy")
    # The loop runs in the guest, so that dispatch never lives long enough to reset the delay.
    guest.run_python("""
        import os, pathlib, time
        members = pathlib.Path("/sys/fs/cgroup/relgate/dispatch/cgroup.procs")
        killed, deadline = set(), time.monotonic() + 60
        while len(killed) < 5 and time.monotonic() < deadline:
            for pid in set(members.read_text().split()) - killed:
                os.kill(int(pid), 9)
                killed.add(pid)
            time.sleep(0.01)
    """)
    wait_for_restarts(dispatch=5)
    delays = re.findall(r"restarting it in (\d+) ms", read_output())
    assert list(map(int, delays)) == [0, 50, 100, 200, 400]

    for count, name in enumerate(("front", "relgated-parent"), 1):
        guest.run_python(make_signal_script(name, signal.SIGKILL))
        wait_for_restarts(monitor=count)


def test_restart_front_keeps_backend_running(guest):
    command = "curl --silent --max-time 60 http://192.0.2.1:9000/; exec sleep 1000"
    start_node(guest, role="worker", apps={"llm": {"backend": ["sh", "-c", command]}})
    backend = wait_for(lambda: get_pid(guest, "sleep"), "the backend to start")
    for count, signal_number in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
        guest.run_python(make_signal_script("front", signal_number))
        wait_for_restarts(front=count)
        assert get_metrics()['backend_denied{app="llm"}'] == 1
        assert guest.run_request(["true"])[1]["complete"]
    assert get_pid(guest, "sleep") == backend


def test_restart_backend_repeatedly_backs_off_and_is_counted(guest):
    read_output = start_node(guest, role="worker", apps={"llm": {"backend": ["false"]}})
    wait_for(lambda: get_restart_counts().get("llm", 0) >= 4, "four restarts", 60)
    delays = re.findall(r"the backend of llm .* restarting it in (\d+) ms", read_output())
    assert list(map(int, delays[:4])) == [0, 1000, 2000, 4000]

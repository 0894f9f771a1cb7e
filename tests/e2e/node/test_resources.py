# SPDX-License-Identifier: Apache-2.0
"""One request cannot exhaust the memory, CPU or kernel tables that others or the agent need."""

import concurrent.futures
import contextlib
import http.client
import re
import socket

import cbor2
import pytest

from harness import channel
from harness.agent_control import get_operator_key, sign_admin_command, start_sealed_agent
from harness.host import wait_for
from harness.metrics import METRICS_PORT, get_metrics, get_restart_counts
from harness.network import send_http_request
from harness.sealed import NODE, make_request, serve_log

POLICY = f"{{role: proxy, metrics: {METRICS_PORT}}}"
RUN = ["env", "-C", "/", "relgatectl", "run", "--"]
# It has the largest RSS on the node, so the kernel's OOM killer would choose it.
BYSTANDER = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
data = b"x" * (40 << 20)
print("ready", flush=True)
signal.sigwait([signal.SIGTERM])
"""
# Unread data in Unix sockets is kernel memory.
FILL_SOCKETS = """
import socket
pairs = []
for _ in range(20000):
    pairs.append(socket.socketpair())
    pairs[-1][0].send(bytes(1 << 20), socket.MSG_DONTWAIT)
"""
HOGS = {
    "tmpfs": ["busybox", "dd", "if=/dev/zero", "of=/tmp/file", "bs=1M", "count=1000"],
    "fallocate": ["busybox", "fallocate", "-l", "1000M", "/tmp/file"],
    "sockets": ["python3", "-IS", "-c", FILL_SOCKETS],
}
# Its own socket buffers are small: the data waits in callout, for a tool that never reads.
STALL_UPLOADS = """
import contextlib, socket, time
sockets = []
for _ in range(250):
    sockets.append(socket.create_connection(("127.0.0.1", 3128)))
    sockets[-1].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
    head = b"POST http://192.0.2.1:81/ HTTP/1.1\\r\\nHost: 192.0.2.1:81\\r\\n"
    sockets[-1].sendall(head + b"Content-Length: 9000000\\r\\n\\r\\n")
for _ in range(200):
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.send(bytes(16384), socket.MSG_DONTWAIT)
    time.sleep(0.05)
"""
SPIN = "while :; do :; done"


def start_bystander(guest):
    job = guest.start([*RUN, "python3", "-IS", "-c", BYSTANDER])
    wait_for(job.read_output, "the bystander to allocate its memory", 120)
    return job


@pytest.mark.kernels("6.1", "6.12")
def test_resources_memory_pool_exhausted_outside_rss_kills_only_offender(guest):
    guest.start_relgate(POLICY)
    bystander = start_bystander(guest)
    for name, command in HOGS.items():
        hog = guest.run([*RUN, *command], check=False, timeout=300)
        assert bystander.poll() is None, name
        assert hog.returncode == 137, (name, hog.stderr)
        assert re.search(r"memory limit for all sandboxes, \d+ MiB", hog.stderr), hog.stderr
    bystander.kill(15)
    bystander.wait()
    assert get_restart_counts() == {}
    assert "oom-kill" not in guest.run("dmesg").stdout


def test_resources_hundred_busy_sessions_get_one_cpu_share(guest):
    guest.start_relgate(POLICY)
    many = f"for i in $(seq 100); do setsid sh -c 'sleep 3; {SPIN}' & done; echo ready; wait"
    for script in (many, f"echo ready; {SPIN}"):
        job = guest.start([*RUN, "busybox", "sh", "-c", script])
        wait_for(job.read_output, "the processes to start", 120)
    # The shares are compared in the guest's CPU time, so the host's load has no effect.
    usages = guest.run_python("""
        import pathlib, time
        def get_usages():
            files = sorted(pathlib.Path("/sys/fs/cgroup/relgate/sandboxes").glob("*/cpu.stat"))
            return [int(file.read_text().split()[1]) for file in files]
        time.sleep(3)
        before = get_usages()
        time.sleep(3)
        print(*(new - old for old, new in zip(before, get_usages())))
    """).stdout.split()
    many_usage, single_usage = map(int, usages)
    assert many_usage > 0 and single_usage > many_usage / 3


def test_resources_kernel_tables_filled_by_one_request_do_not_fail_another(guest):
    """The tables start small, as they would be on a node with little memory."""
    guest.run("""
        echo 2000 >/proc/sys/fs/file-max
        echo 250 >/proc/sys/kernel/threads-max
    """)
    guest.start_relgate(POLICY)
    fill = """
import _thread, contextlib, os, time
with contextlib.suppress(RuntimeError):
    for _ in range(300):
        _thread.start_new_thread(time.sleep, (1000,))
with contextlib.suppress(OSError):
    for _ in range(3000):
        os.open("/dev/null", os.O_RDONLY)
print("ready", flush=True)
time.sleep(1000)
"""
    hog = guest.start([*RUN, "python3", "-IS", "-c", fill])
    wait_for(hog.read_output, "the tables to fill", 120)
    assert guest.run([*RUN, "sh", "-c", "echo forked | cat"]).stdout == "forked\n"


def test_resources_real_time_caller_leaves_apps_no_real_time(guest):
    path = guest.write("/tmp/policy.yaml", POLICY)
    guest.run(["prlimit", "--rtprio=99", "chrt", "--fifo", "1", "relgatectl", "up", path])
    script = "chrt -p $$; chrt --fifo 1 true || echo refused"
    output = guest.run([*RUN, "sh", "-c", script]).stdout
    assert "SCHED_OTHER" in output and "refused" in output


def test_resources_idle_connections_over_limit_are_closed_oldest_first(guest):
    guest.start_relgate(POLICY)
    host = NODE.partition(":")[0]
    with contextlib.ExitStack() as stack:
        connections = []
        for _ in range(800):
            connection = http.client.HTTPConnection(host, METRICS_PORT, timeout=30)
            stack.callback(connection.close)
            connection.connect()
            connections.append(connection)
        assert get_metrics()['refusals_total{code="too_many_connections"}'] > 0
        assert connections[0].sock.recv(1) == b""


@pytest.mark.slow
@pytest.mark.machine(tpm=True)
def test_resources_unadmitted_connections_are_bounded_in_count_and_size(guest, serve, tmp_path):
    key_file = tmp_path / "operator.key"
    policy = {"role": "worker", "metrics": METRICS_PORT}
    policy["apps"] = {"a": {"command": ["sleep", "1000"]}}
    policy["operators"] = [get_operator_key(key_file)]
    policy["log"] = f"http://192.0.2.1:{serve_log(serve, tmp_path)}/"
    key = start_sealed_agent(guest, policy)

    def post_unfinished(path, body):
        connection = http.client.HTTPConnection(NODE, timeout=30)
        stack.callback(connection.close)
        connection.request("POST", path, body, {"Content-Length": str(2 << 20)})
        return connection

    def start_request(path, service, frame_size):
        """Sends a hello, and only the length of the next frame."""
        hello = channel.encode_frame(make_request(key, service=service).frames[0])
        response = post_unfinished(path, hello + frame_size.to_bytes(4, "big")).getresponse()
        stack.callback(response.close)
        assert response.status == 200
        return response

    def count_refusals(code):
        return get_metrics()[f'refusals_total{{code="{code}"}}']

    with contextlib.ExitStack() as stack:
        for count, path in enumerate(("/v1/order", "/v1/request"), 1):
            start_request(path, ".operator", 1 << 20).read()
            assert count_refusals("order_refused") == count

        # Unfinished admin commands evict each other. With 1 GiB of memory, the limits are below 80
        # admin commands and 640 connections.
        for index in range(100):
            start_request(("/v1/order", "/v1/request")[index % 2], ".operator", 1000)
        evicted_count = count_refusals("too_many_connections")
        assert evicted_count > 0

        # Bypass connections that wait for the proxy's call also evict each other.
        route = bytes([channel.ROUTE]) + cbor2.dumps([1, [bytes(16), 7443], bytes(32)])
        for _ in range(750):
            post_unfinished("/v1/bypass", channel.encode_frame(route))
        expected_count = evicted_count + 50
        wait_for(lambda: count_refusals("too_many_connections") > expected_count, "evictions", 20)
        assert count_refusals("malformed") == 0

        admin_command = sign_admin_command(key_file, key, "drain")
        assert (
            make_request(key, service=".operator", content=admin_command).post(0, "/v1/order")[0]
            == 200
        )
        assert send_http_request(NODE, "/v1/bundle")[1].startswith(b"draining: ")
    assert get_restart_counts() == {}


@pytest.mark.machine(tpm=True)
def test_resources_sealed_node_over_limits_refuses_and_counts(guest, serve, tmp_path):
    # The response has no Content-Length, so the kill could be mistaken for the end of the body.
    respond_script = (
        "read a; read b; read c; printf 'HTTP/1.0 200 OK\\r\\n\\r\\n'; cat /dev/zero >/tmp/f"
    )
    hog = ["busybox", "nc", "-l", "-p", "8080", "-e", "sh", "-c", respond_script]
    apps = {"slow": {"command": ["sleep", "1000"]}}
    policy = {"role": "proxy", "metrics": METRICS_PORT, "apps": apps}
    apps["hog"] = {"command": hog, "limits": {"memory": "8M"}}
    uploader = {"command": ["python3", "-IS", "-c", STALL_UPLOADS], "tools": ["stalled"]}
    apps["uploader"] = uploader | {"limits": {"memory": "24M"}, "prewarm": 0}
    policy["tools"] = {"stalled": {"url": "http://192.0.2.1:81/", "addresses": ["192.0.2.1"]}}
    policy["log"] = f"http://192.0.2.1:{serve_log(serve, tmp_path)}/"
    key = start_sealed_agent(guest, policy)

    def submit_request(request):
        """Post request. Return the status and any refusal; an accepted connection stays open."""
        connection = http.client.HTTPConnection(NODE, timeout=60)
        stack.callback(connection.close)
        connection.request(
            "POST", "/v1/request", b"".join(map(channel.encode_frame, request.frames))
        )
        response = connection.getresponse()
        stack.callback(response.close)
        return response.status, b"" if response.status == 200 else response.read()

    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(120) as pool:
        requests = [make_request(key, service="slow") for _ in range(120)]
        results = list(pool.map(submit_request, requests))
        refused = [
            (request, status, text)
            for request, (status, text) in zip(requests, results, strict=True)
            if status != 200
        ]
        assert 0 < len(refused) < len(requests)
        assert all(status == 503 and text.startswith(b"busy: ") for _, status, text in refused)
        texts = b"".join(text for _, _, text in refused)
        assert b"queue is full" in texts and b"timed out" in texts
        assert not re.search(rb"\d", texts)
        metrics = get_metrics()
        assert metrics['refusals_total{code="busy"}'] == len(refused)
        assert metrics["requests_queued"] == 0
        # At capacity, the node still sends NACKs and accepts posts to /v1/order.
        for request, _, _ in refused[:3] + refused[-3:]:
            assert request.decline(0)[0][0] == channel.NACK
        assert make_request(key, service="slow").post(0, "/v1/order")[0] == 200
        assert get_metrics()["requests_total"] == metrics["requests_total"]

    wait_for(lambda: get_metrics()["requests_open"] == 0, "the requests to close", 60)
    make_request(key, service="hog").process(0)
    assert get_metrics()['refusals_total{code="memory_limit"}'] == 1
    with socket.create_server(("", 81), backlog=512):
        make_request(key, service="uploader").process(0)
    assert get_metrics()['refusals_total{code="memory_limit"}'] == 2
    # The monitor killed the uploader for its memory in callout; the kernel killed only the hog.
    assert guest.run("dmesg | grep -c oom-kill:").stdout == "1\n"
    assert get_restart_counts() == {}

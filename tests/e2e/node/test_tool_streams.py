# SPDX-License-Identifier: Apache-2.0
"""How calls flow through callout: framing, streams, shared connections and limits."""

import contextlib
import gzip
import hashlib
import signal
import socket
import socketserver
import threading
import time

import pytest

from harness import host, http2, mocks
from harness.http1 import encode_chunk
from harness.in_guest.toolapp import Client, raises, send_request
from harness.toolpath import (
    get_body,
    make_app_command,
    make_policy,
    rebuild_http1,
    rebuild_http2,
    run_app,
)

pytestmark = pytest.mark.sanitized

MIB = 1 << 20
EVENT_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
PLAIN_POLICY = make_policy(tool="http://tool.test/")


class RawTool(mocks.Server, socketserver.TCPServer):
    """A mock tool that passes each accepted socket to handle_connection."""

    def __init__(self, port, handle_connection):
        def handle(sock, *_):
            with contextlib.suppress(OSError):
                handle_connection(sock)

        super().__init__(port, handle)


def read_head(sock):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := sock.recv(1)):
        head += byte
    return head


def test_tool_ambiguous_framing_is_refused_and_valid_calls_are_recorded(guest, dns, serve):
    tool = serve(80)
    guest.start_relgate(PLAIN_POLICY)

    def app(zipped):
        import socket

        post = "POST http://tool.test/ HTTP/1.1\r\n"
        chunked = "Transfer-Encoding: chunked\r\n"
        for rest in [
            f"Content-Length: 5\r\n{chunked}\r\n0\r\n\r\n",
            "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
            "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
            "A: b\nC: d\r\n\r\n",
            "A: b\rC: d\r\n\r\n",
            "A: b\r\n c\r\n\r\n",
            "A : b\r\n\r\n",
        ]:
            client = Client().send(post + rest)
            client.read_reply().assert_status(400, "relgate: ")
            assert client.input.read() == b""

        client = Client()
        client.send(
            f"{post}{chunked}\r\n2;x=y\r\nab\r\n0\r\nSum: 1\r\n\r\n"
        ).read_reply().assert_status(200)
        client.send(
            f"{post}Expect: 100-continue\r\nContent-Length: 2\r\n\r\n"
        ).read_head().assert_status(100)
        client.send("cd").read_reply().assert_status(200)
        client.send_request(
            "http://tool.test/", "PUT", "Content-Encoding: gzip\r\n", zipped
        ).assert_status(200)
        client.start_request("http://tool.test/", "HEAD").read_head().assert_status(200)
        client.send(
            "GET http://tool.test/1 HTTP/1.1\r\n\r\nGET http://tool.test/2 HTTP/1.0\r\n\r\n"
        )
        client.sock.shutdown(socket.SHUT_WR)
        client.read_reply().assert_status(200, "/1")
        client.read_reply().assert_status(200, "/2")
        assert client.input.read() == b""

    zipped = gzip.compress(b"tides", mtime=0)
    report = run_app(guest, app, zipped.decode("latin-1"))
    calls = report["outboundCalls"]
    assert tool.received == b"".join(map(rebuild_http1, calls))
    assert [get_body(call) for call in calls] == [b"ab", b"cd", zipped, b"", b"", b""]
    assert calls[0]["trailers"] == [["sum", "1"]]
    assert sum(refusal["count"] for refusal in report["refusedCalls"]) == 7


def test_tool_random_calls_are_rebuilt_exactly_from_report(guest, dns, serve, authority):
    """Seeded random methods, headers, chunking and bodies, to HTTP/1.1 and HTTP/2 tools."""
    http1_tool = serve(80, lambda call: call.reply())
    secure = serve(443, lambda call: call.reply(), authority.make_tls_context("tool.test"))
    tls = {"url": "https://tool.test/", "ca": authority.pem}
    guest.start_relgate(
        make_policy(old="http://tool.test/", tls=tls, new={**tls, "url": "https://tool.test:8443/"})
    )

    def app(seed, count):
        import hashlib
        import random

        rng = random.Random(seed)

        def make_token(letters, max_length):
            return "".join(rng.choices(letters, k=rng.randint(1, max_length)))

        def make_fields(max_count):
            text = "".join(map(chr, [9, *range(32, 127), *range(160, 256)]))
            lines = [
                (make_token("aZ09-_.!~", 9), make_token(text, 60))
                for _ in range(rng.randint(0, max_count))
            ]
            return "".join(f"X{name}: {value}\r\n" for name, value in lines)

        origins = ["http://tool.test", "", ""]
        clients = [Client(), Client().start_tls("tool.test"), Client().start_tls("tool.test", 8443)]
        for number in range(count):
            client, origin = clients[number % 3], origins[number % 3]
            method = rng.choice(["GET", "POST", "PUT", "DELETE", make_token("ABCxyz-", 12)])
            body = rng.randbytes(rng.choice([0, 1, 100, 5000, 70000]))
            framing = rng.choice(["none", "length", "chunked"])
            data = f"{method} {origin}/{make_token('ab/;=&?~:@', 30)} HTTP/1.1\r\n{make_fields(12)}"
            if framing == "none":
                data, body = data + "\r\n", b""
            elif framing == "length":
                data += f"Content-Length: {len(body)}\r\n\r\n{body.decode('latin-1')}"
            else:
                data += "Transfer-Encoding: chunked\r\n\r\n"
                rest = body.decode("latin-1")
                while piece := rest[: rng.choice([1, 100, 20000])]:
                    data, rest = f"{data}{len(piece):X}\r\n{piece}\r\n", rest[len(piece) :]
                data += f"0\r\nCookie: a\r\n{make_fields(2)}Cookie: b\r\n\r\n"
            while piece := data[: rng.choice([1, 50, 30000])]:
                client.send(piece)
                data = data[len(piece) :]
            client.read_reply().assert_status(200)
            print(hashlib.sha256(body).hexdigest())

    with http2.Tool(8443, tls=authority.make_tls_context("tool.test")) as http2_tool:
        result, report = guest.run_request(make_app_command(app, 1, 150))
    calls = report["outboundCalls"]
    assert [hashlib.sha256(get_body(call)).hexdigest() for call in calls] == result.stdout.split()
    assert len(calls) == 150 and all(call["sentWhole"] for call in calls)
    assert http1_tool.received == b"".join(map(rebuild_http1, calls[0::3]))
    assert secure.received == b"".join(map(rebuild_http1, calls[1::3]))
    received = [(stream.headers, stream.body, stream.trailers) for stream in http2_tool.streams]
    assert received == [rebuild_http2(call) for call in calls[2::3]]


def test_tool_pooled_connection_carries_no_data_between_requests(guest, dns, serve, authority):
    tool = serve(443, tls=authority.make_tls_context("tool.test"))
    tls = {"url": "https://tool.test/", "ca": authority.pem}
    guest.start_relgate(make_policy(tool=tls, slow="http://tool.test/"))
    reports = [guest.run_request(["curl", "-sf", "-d", user, tls["url"]])[1] for user in "ab"]
    (shared,) = tool.connections
    assert shared.received == b"".join(
        rebuild_http1(*report["outboundCalls"]) for report in reports
    )
    assert [get_body(*report["outboundCalls"]) for report in reports] == [b"a", b"b"]
    assert [connection["class"] for connection in reports[1]["connections"]] == ["tool"]

    # This tool answers early and stops reading, so the first user's bytes are left queued.
    def reply_early(sock):
        heads.append(read_head(sock))
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        finished.wait(120)

    def app():
        send_request("http://tool.test/first", "POST", body="a" * 150000).assert_status(200)

    heads, finished = [], threading.Event()
    with RawTool(80, reply_early) as slow:
        slow.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        run_app(guest, app)
        guest.run_request(["curl", "-sf", "-m", "60", "http://tool.test/second"])
        finished.set()
    assert [head.split()[1] for head in heads] == [b"/first", b"/second"]


def test_tool_wildcard_host_is_not_cached_between_requests(guest, dns, serve):
    tool = serve(80)
    guest.start_relgate(make_policy(wild="http://*.ok.test/"))
    for _ in range(2):
        _, report = guest.run_request(["curl", "-sf", "http://a.ok.test/"])
        assert [lookup["name"] for lookup in report["lookups"]] == ["a.ok.test"]
    assert len(tool.connections) == 2


def test_tool_dropped_connection_is_replaced(guest, dns, serve):
    def drop_every_second(call):
        if call.connection.received.count(b"HTTP/1.1") == 2:
            call.sock.shutdown(socket.SHUT_RDWR)
        else:
            call.reply()

    tool = serve(80, drop_every_second)
    guest.start_relgate(PLAIN_POLICY)

    def app():
        client = Client()
        client.send_request("http://tool.test/1").assert_status(200)
        client.send_request("http://tool.test/2").assert_status(200)
        client.send_request("http://tool.test/3", "POST", body="once").assert_status(
            502, "before a response"
        )
        client.send_request("http://tool.test/4").assert_status(200)

    calls = run_app(guest, app)["outboundCalls"]
    assert [call.target for call in tool.calls] == ["/1", "/2", "/2", "/3", "/4"]
    assert tool.received == b"".join(map(rebuild_http1, calls))
    assert [call["status"] for call in calls] == [200, 0, 200, 0, 200]


@pytest.mark.parametrize("idle_seconds", [0, pytest.param(150, marks=pytest.mark.slow)])
def test_tool_event_stream_is_unbuffered_and_truncation_is_detected(
    guest, dns, serve, idle_seconds
):
    def send_events(call):
        if call.target == "/seen":
            event_received.release()
            return call.reply()
        call.sock.sendall(EVENT_STREAM_HEAD)
        for number in range(0 if call.target == "/old" else 3):
            call.sock.sendall(encode_chunk(b"data: %d\n\n" % number))
            assert event_received.acquire(timeout=60)
            time.sleep(idle_seconds if (call.target, number) == ("/whole", 0) else 0)
        if call.target == "/whole":
            return call.sock.sendall(encode_chunk(b""))
        return call.sock.shutdown(socket.SHUT_RDWR)

    def app():
        def read_events(path):
            client = Client().start_request(f"http://tool.test/{path}")
            client.read_head().assert_status(200)
            for event in client.read_chunks():
                print(path, event.decode().strip())
                send_request("http://tool.test/seen").assert_status(200)

        read_events("whole")
        assert raises(ValueError, lambda: read_events("cut"))
        http10_client = Client().send("GET http://tool.test/old HTTP/1.0\r\n\r\n")
        assert raises(ConnectionResetError, http10_client.input.read)

    event_received = threading.Semaphore(0)
    serve(80, send_events)
    guest.start_relgate(PLAIN_POLICY)
    result, report = guest.run_request(make_app_command(app), timeout=120 + idle_seconds)
    assert result.stdout.splitlines() == [f"{p} data: {n}" for p in ("whole", "cut") for n in "012"]
    complete_call, truncated_call, _ = [
        call for call in report["outboundCalls"] if "seen" not in call["url"]
    ]
    assert "error" not in complete_call and "middle of a message" in truncated_call["error"]


@pytest.mark.parametrize("pause_seconds", [0, 1])
def test_tool_stream_closed_by_app_is_closed_upstream(guest, dns, pause_seconds):
    """With pause_seconds 0, the tool's next event races with callout's close."""

    def handle_connection(sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        read_head(sock)
        sock.sendall(EVENT_STREAM_HEAD)
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
            sock.recv(1)
        try:
            for _ in range(100):
                time.sleep(pause_seconds)
                sock.sendall(encode_chunk(b"data: more\n\n"))
                time.sleep(0.1)
        except OSError:
            stopped.set()

    def app():
        Client().start_request("http://tool.test/").read_head().assert_status(200)

    stopped = threading.Event()
    guest.start_relgate(PLAIN_POLICY)
    with RawTool(80, handle_connection):
        run_app(guest, app)
        assert stopped.wait(30)


def test_tool_call_of_exiting_app_is_recorded_and_children_stop(guest, dns, serve):
    tool = serve(80)
    guest.start_relgate(PLAIN_POLICY)

    def exit_after_send():
        import os

        Client().start_request("http://tool.test/", "POST", body="last words")
        os._exit(0)

    (call,) = run_app(guest, exit_after_send)["outboundCalls"]
    assert call["body"] == "last words"

    def fork_caller():
        import os

        read_fd, write_fd = os.pipe()
        if not os.fork():
            client = Client()
            for _ in range(100000):
                client.send_request("http://tool.test/child")
                os.write(write_fd, b".")
        os.read(read_fd, 1)

    recorded = b"".join(map(rebuild_http1, run_app(guest, fork_caller)["outboundCalls"]))
    guest.run_request(["curl", "-sf", "http://tool.test/after"])
    call_count = tool.received.count(b"/child")
    guest.run_request(["curl", "-sf", "http://tool.test/later"])
    assert 0 < call_count == tool.received.count(b"/child") <= recorded.count(b"/child")
    assert not guest.run("cat /sys/fs/cgroup/relgate/sandboxes/*/cgroup.procs", False).stdout


def test_tool_websocket_frames_pass_only_after_upgrade(guest, dns):
    def handle_connection(sock):
        received.append(data := bytearray(read_head(sock)))
        if b"/yes" in data:
            upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
            sock.sendall(b"HTTP/1.1 101 Switching Protocols\r\n" + upgrade + b"\r\n")
        else:
            sock.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        while segment := sock.recv(4096):
            data += segment
            sock.sendall(segment.upper())
        ended.release()

    def app():
        upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n"
        client = (
            Client()
            .open_tunnel("tool.test:80")
            .start_request("/ws/yes", headers=upgrade)
            .send("early")
        )
        client.read_head().assert_status(101)
        assert client.input.read(5) == b"EARLY"
        assert client.send("later").input.read(5) == b"LATER"
        client.close()
        client = Client().start_request("http://tool.test/ws/no", headers=upgrade)
        client.send("GET /private HTTP/1.1\r\n\r\n").read_reply().assert_status(404)

    received, ended = [], threading.Semaphore(0)
    guest.start_relgate(make_policy(tool="http://tool.test/ws/"))
    with RawTool(80, handle_connection):
        calls = run_app(guest, app)["outboundCalls"]
        assert ended.acquire(timeout=60) and ended.acquire(timeout=60)
    assert received == [rebuild_http1(call) for call in calls]
    assert [(call["body"], call.get("error")) for call in calls] == [
        ("earlylater", None),
        ("", None),
    ]


def test_tool_size_and_connection_limits_are_named_in_refusal(guest, dns, serve):
    def app():
        import socket

        send_request("http://tool.test/", headers=f"Big: {'a' * 60000}\r\n").assert_status(200)
        send_request("http://tool.test/", headers=f"Big: {'a' * 66000}\r\n").assert_status(
            431, "65536 bytes"
        )
        send_request("http://tool.test/", headers="A: b\r\n" * 256).assert_status(
            431, "256 headers"
        )
        clients = [Client() for _ in range(300)]
        clients[-1].read_reply().assert_status(503, "256 connections")
        unproxied = socket.create_connection(("tool.test", 80)).makefile("rb")
        assert unproxied.readline().split()[1] == b"503"

    tool = serve(80)
    guest.start_relgate(PLAIN_POLICY)
    run_app(guest, app)
    assert len(tool.calls) == 1


@pytest.mark.slow
def test_tool_call_count_over_limit_is_refused(guest, dns, serve):
    def app():
        client = Client()
        for _ in range(999):
            client.send("GET http://no.test/ HTTP/1.1\r\n\r\n" * 100)
            assert {client.read_reply().status for _ in range(100)} == {403}
        statuses = [client.send_request("http://tool.test/").status for _ in range(103)]
        assert statuses == [200] * 100 + [429] * 3

    tool = serve(80)
    guest.start_relgate(PLAIN_POLICY)
    _, report = guest.run_request(make_app_command(app), timeout=600)
    assert len(tool.calls) == 100 and "100000 calls" in report["refusedCalls"][-1]["reason"]


def test_tool_upload_with_stalled_report_reader_blocks_only_itself(guest, dns, serve):
    def count_upload(sock):
        read_head(sock)
        started.set()
        assert stopped.wait(60)
        while sum(sizes) < 32 * MIB and (data := sock.recv(MIB)):
            sizes.append(len(data))
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    def app(size):
        send_request("http://tool.test:81/", "POST", body="a" * size).assert_status(200)

    sizes, started, stopped = [], threading.Event(), threading.Event()
    serve(80)
    guest.start_relgate(make_policy(tool="http://tool.test/", upload="http://tool.test:81/"))
    with RawTool(81, count_upload):
        upload = guest.start(["relgatectl", "run", "--", *make_app_command(app, 32 * MIB)])
        assert started.wait(60)
        upload.kill(signal.SIGSTOP)
        stopped.set()

        def has_stalled():
            before = sum(sizes)
            guest.run_request(["curl", "-sf", "http://tool.test/"])
            return sum(sizes) == before

        host.wait_for(has_stalled, "the upload to stall", 60)
        assert sum(sizes) < 16 * MIB
        upload.kill(signal.SIGCONT)
        upload.wait()
    assert sum(sizes) == 32 * MIB


@pytest.mark.slow
@pytest.mark.machine(memory="3G")  # half of which can hold the report
def test_tool_gibibyte_in_each_direction_uses_bounded_memory(guest, dns):
    size = 1024 * MIB

    def handle_connection(sock):
        if read_head(sock).startswith(b"PUT"):
            remaining = size
            while remaining and (data := sock.recv(min(remaining, MIB))):
                remaining -= data.count(0)
            sock.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n%d left" % remaining)
        else:
            sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
            for _ in range(size // MIB):
                sock.sendall(bytes(MIB))

    script = f"""
        truncate -s {size} /tmp/zeros
        curl -sSf -T /tmp/zeros http://tool.test/
        curl -sSf -o /dev/null -w ' %{{size_download}}' http://tool.test/
    """
    # relgatectl fails unless the report is complete, which requires all Content-Length bytes.
    run_in_memory = ["env", "TMPDIR=/dev/shm", "relgatectl", "run", "--"]
    guest.start_relgate(PLAIN_POLICY)
    with RawTool(80, handle_connection):
        result = guest.run([*run_in_memory, "sh", "-ec", script], timeout=1200)
    assert result.stdout == f"0 left {size}"
    for process in "callout", "front":
        pid = guest.read(f"/sys/fs/cgroup/relgate/{process}/cgroup.procs").decode().strip()
        peak = guest.read(f"/proc/{pid}/status").decode().partition("VmHWM:")[2].split()[0]
        print(f"{process}: {peak} KiB at most")
        assert int(peak) * 1024 < 32_000_000

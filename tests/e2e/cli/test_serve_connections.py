# SPDX-License-Identifier: Apache-2.0
"""relgate serve at its limit of connections."""

import contextlib
import http.client
import socket
import threading

import pytest

from harness import commands, host
from serve_helpers import fetch

MAX_CLIENTS = 128
# Below serve's own 60 s, after which it drops an idle client anyway.
TIMEOUT_SECONDS = 40
GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def connect():
    """connect(client, data) opens another connection to the same server, and sends data."""

    def open_connection(client, data):
        connection = socket.create_connection((client.host, client.port), commands.TIMEOUT_SECONDS)
        stack.enter_context(connection).sendall(data)
        return connection

    with contextlib.ExitStack() as stack:
        yield open_connection


@pytest.mark.parametrize(
    "data",
    [b"", b"GET / HTTP/1.1\r\nHo", b"not HTTP\r\n\r\n"],
    ids=["silent", "partial head", "refused"],
)
def test_serve_idle_connections_are_evicted_before_open_request(
    start_serve, connect, pausing_app, data
):
    _, streaming = start_serve()
    streaming.request("GET", "/")
    open_response = streaming.getresponse()
    for _ in range(MAX_CLIENTS + 20):
        connect(streaming, data)
    client = http.client.HTTPConnection(streaming.host, streaming.port, timeout=TIMEOUT_SECONDS)
    with contextlib.closing(client):
        client.request("GET", "/")
        assert client.getresponse().read(5) == b"first"
    pausing_app.release.set()
    assert open_response.read() == b"firstlast"


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["upload", "download"])
def test_serve_slow_client_is_evicted_before_busy_ones(cluster, start_serve, connect, direction):
    finish = threading.Event()

    def app(session):
        if session.target == "/slow":
            session.reply(session.read_body() + bytes(40_000_000 * (direction == "download")))
        else:
            assert session.target != "/" or finish.wait(commands.TIMEOUT_SECONDS)
            session.reply(b"answer")

    def send_slowly():
        with contextlib.suppress(OSError):
            for _ in range(1000):
                if finish.wait(0.2):
                    return
                slow.sendall(b"x")

    cluster.set_app(app)
    _, client = start_serve("--candidates", "1")
    busy = []
    for count in range(1, MAX_CLIENTS):
        busy.append(connect(client, GET))
        host.wait_for(lambda count=count: len(cluster.sessions) == count, "the request to start")
    length = 2000 if direction == "upload" else 0
    head = b"PUT /slow HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length
    slow = connect(client, head)
    sender = threading.Thread(target=send_slowly if length else None)
    sender.start()
    try:
        client.timeout = TIMEOUT_SECONDS
        assert fetch(client)[1] == b"answer"
    finally:
        finish.set()
        sender.join()
    assert {connection.recv(12) for connection in busy} == {b"HTTP/1.1 200"}

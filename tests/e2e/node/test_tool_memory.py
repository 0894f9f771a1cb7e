# SPDX-License-Identifier: Apache-2.0
"""callout's buffers for decoding a request's responses are bounded and charged to it."""

import gzip
import threading

import pytest

from harness.in_guest.toolapp import Client
from harness.toolpath import SECRETS, make_app_command, make_policy, run_app

pytestmark = pytest.mark.machine(memory="2G")

# The header of a frame with an 8 MiB window, and a raw block of 2 bytes that is not the last.
ZSTD_START = bytes.fromhex("28b52ffd 00 68 100000") + b"ok"


def start_gate(guest):
    guest.write(f"{SECRETS}/token", "Bearer sk-0123456789abcdef", 0o600)
    credential = {"header": "Authorization", "secret": "token"}
    guest.start_relgate(make_policy(plain={"url": "http://tool.test/", "credential": credential}))


def test_tool_decoder_windows_count_against_memory_limit(guest, dns, serve):
    def start_stream(call):
        call.sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Encoding: zstd\r\n\r\n" + ZSTD_START)
        finished.wait(240)

    def app(call_count):
        import os
        import time

        os.posix_fallocate(os.memfd_create("data"), 0, (1024 - 32) << 20)
        clients = [Client().start_request("http://tool.test/") for _ in range(call_count)]
        for client in clients:
            client.read_head().assert_status(200)
            assert next(client.read_chunks()) == b"ok"
        time.sleep(2)

    finished = threading.Event()
    serve(80, start_stream)
    start_gate(guest)
    try:
        run_app(guest, app, 1)
        result = guest.run(["relgatectl", "run", "--", *make_app_command(app, 4)], check=False)
    finally:
        finished.set()
    assert result.returncode == 137 and "memory limit of 1024 MiB" in result.stderr, result.stderr


@pytest.mark.slow
def test_tool_grpc_messages_expanded_past_request_limit_fail(guest, dns, serve):
    message = gzip.compress(bytes(4 << 20))

    def send_messages(call):
        body = (b"\1" + len(message).to_bytes(4, "big") + message) * 3
        call.reply(body, headers={"Content-Type": "application/grpc"})

    def app():
        import socket
        import time

        def read_length(client):
            try:
                client.read_head().assert_status(200)
                return sum(map(len, client.read_chunks()))
            except (ValueError, IndexError, ConnectionError):
                return None

        clients = [Client().start_request("http://tool.test/") for _ in range(12)]
        for client in clients:
            client.sock.recv(1, socket.MSG_PEEK)
        time.sleep(5)
        assert {read_length(client) for client in clients} == {None, 3 * (5 + (4 << 20))}
        assert read_length(Client().start_request("http://tool.test/"))

    serve(80, send_messages)
    start_gate(guest)
    assert "limit of 33554432 buffered bytes" in str(run_app(guest, app)["outboundCalls"])

# SPDX-License-Identifier: Apache-2.0
"""The gateway's memory under many streams. It runs in a guest, which may raise its file limit."""

import contextlib
import re
import resource
import socket
import subprocess
import sys

import cbor2
import pytest

from harness import channel, commands, host, idle_stream_server, network

STREAMS, BATCH, PORT = 10_000, 200, 7080


def encode_request(node):
    wrap = cbor2.dumps([1, bytes(32), b"\4" + bytes(64), bytes(32), bytes(200)])
    body = channel.encode_frame(b"\1" + cbor2.dumps([1, [wrap]])) + channel.encode_frame(
        bytes(4000)
    )
    head = f"POST /v1/request HTTP/1.1\r\nhost: gateway\r\nrelgate-nodes: {node}\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


def read_token(stream):
    received = b""
    while not received.endswith(idle_stream_server.TOKEN + b"\r\n"):
        received += (data := stream.recv(4096))
        assert data, received


@pytest.mark.slow
def test_gateway_ten_thousand_streams_fit_in_200_mb(guest):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    guest.needs_reboot = True
    with contextlib.ExitStack() as stack:
        node = stack.enter_context(
            host.spawn([sys.executable, idle_stream_server.__file__], **pipes)
        )
        address = f"{network.OUTSIDE}:{int(node.stdout.readline())}"
        guest.start(f"ulimit -n 30000; echo $$ >/tmp/pid; exec relgate-gateway --node {address}")
        gateway = commands.Listener(None, f"{network.GUEST}:{PORT}")

        def connect():
            with contextlib.suppress(ConnectionRefusedError):
                sock = socket.create_connection((network.GUEST, PORT), commands.TIMEOUT_SECONDS)
                return stack.enter_context(sock)

        host.wait_for(connect, "the gateway to listen", commands.TIMEOUT_SECONDS)
        streams = []
        while len(streams) < STREAMS:
            streams += [connect() for _ in range(BATCH)]
            for stream in streams[-BATCH:]:
                stream.sendall(encode_request(address))
            for stream in streams[-BATCH:]:
                read_token(stream)
        node.stdin.write(b"\n")
        for stream in streams:
            read_token(stream)

        assert gateway.get_nodes()[address]["streams"] == STREAMS
        status = guest.read(f"/proc/{int(guest.read('/tmp/pid'))}/status").decode()
        peak = int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024
        print(f"{STREAMS} streams: {peak / 1e6:.1f} MB at the peak")
        assert peak < 200e6

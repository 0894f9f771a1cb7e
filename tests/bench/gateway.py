# SPDX-License-Identifier: Apache-2.0
"""The CPU time of relaying a streamed response, token by token, from a node to a device."""

import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path

from harness import network
from harness.commands import make_command

from .meter import PROGRAMS
from .proxies import make_nginx_command, wait_for_port

NODE, RELAY = ("127.0.0.1", 7443), ("127.0.0.1", 7080)
STREAMS, TOKENS, ROUNDS = 16, 256, 9
# A token's frame is padded to this size.
TOKEN = b"t" * 1045
PAYLOAD = b"p" * 1045
HEAD = b"POST /v1/request HTTP/1.1\r\nHost: gateway\r\nRelgate-Nodes: 127.0.0.1:7443\r\n"
CHUNKED = b"Content-Type: application/x-relgate\r\nTransfer-Encoding: chunked\r\n\r\n"
ACCEPTED = b"HTTP/1.1 200 OK\r\n" + CHUNKED
LAST_CHUNK = b"0\r\n\r\n"


def encode_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def read_until(sock, marker):
    data = b""
    while marker not in data:
        data += (received := sock.recv(65536))
        assert received, data
    return data


def accept_request(node):
    """Return the next connection with a POST. Others are the gateway's bundle requests."""
    while True:
        sock = node.accept()[0]
        sock.settimeout(30)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sock.recv(4, socket.MSG_PEEK) == b"POST":
            return sock
        sock.close()


def run_streams(node, hello, is_gateway):
    """Act as both ends of each stream, so that every token is relayed separately."""
    with contextlib.ExitStack() as stack:
        pairs = []
        for _ in range(STREAMS):
            device = stack.enter_context(socket.create_connection(RELAY, 30))
            device.sendall(HEAD + CHUNKED + encode_chunk(hello + PAYLOAD) + LAST_CHUNK)
            node_socket = stack.enter_context(accept_request(node))
            # The gateway sends no payload before the node's head, and nginx none after it.
            node_socket.sendall(ACCEPTED if is_gateway else b"")
            read_until(node_socket, PAYLOAD + b"\r\n" + LAST_CHUNK if is_gateway else PAYLOAD)
            node_socket.sendall(b"" if is_gateway else ACCEPTED)
            pairs.append((node_socket, device))
        for data, marker in [(encode_chunk(TOKEN), TOKEN)] * TOKENS + [(LAST_CHUNK, LAST_CHUNK)]:
            for node_socket, device in pairs:
                node_socket.sendall(data)
                read_until(device, marker)


def measure_request(command, node, hello):
    """Start the relay command, and return its median CPU time per request."""

    def read_cpu_microseconds():
        return int(Path(f"/proc/{relay.pid}/schedstat").read_text().split()[0]) / 1000

    def measure_round():
        before = read_cpu_microseconds()
        run_streams(node, hello, is_gateway=command[0] != "nginx")
        return (read_cpu_microseconds() - before) / STREAMS

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as relay:
        try:
            wait_for_port(RELAY[1])
            return sorted(measure_round() for _ in range(ROUNDS))[ROUNDS // 2]
        finally:
            relay.kill()


def measure(requested):
    network.isolate()
    hello = subprocess.check_output([PROGRAMS / "device"])
    relay_address, node_address = (f"{address}:{port}" for address, port in (RELAY, NODE))
    settings = f"""
        access_log off;
        proxy_http_version 1.1; proxy_buffering off; proxy_request_buffering off;
        server {{ listen {relay_address}; location / {{ proxy_pass http://{node_address}; }} }}
    """
    with socket.create_server(NODE) as node, tempfile.TemporaryDirectory() as directory:
        node.settimeout(30)
        gateway_command = make_command(
            "relgate-gateway",
            "--listen",
            relay_address,
            "--node",
            node_address,
            "--interval",
            "3600",
        )
        peer = make_nginx_command(Path(directory), "nginx", settings)
        yield (
            "gateway",
            measure_request(gateway_command, node, hello),
            measure_request(peer, node, hello),
        )

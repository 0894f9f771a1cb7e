# SPDX-License-Identifier: Apache-2.0
"""A mock HTTP/1.1 tool server that records every byte that it receives."""

import contextlib
import dataclasses
import http.server
import io
import json
import socket
import socketserver
import ssl
import sys
from collections.abc import Callable
from typing import Any

from .server import Server


@dataclasses.dataclass
class Connection:
    """A client's address and port, and every byte that it sent, after TLS decryption."""

    address: str
    port: int
    received: bytearray = dataclasses.field(default_factory=bytearray)


class _RecordingReader(io.RawIOBase):
    """Reads from sock, and appends the data to copy."""

    def __init__(self, sock: socket.socket, copy: bytearray) -> None:
        self._sock, self._copy = sock, copy

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._sock.recv_into(buffer)
        self._copy += buffer[:count]
        return count


@dataclasses.dataclass
class Call:
    """One request to a Tool. Respond with reply(), or by writing to sock."""

    method: str
    target: str
    headers: list[tuple[str, str]]
    body: bytes
    connection: Connection
    sock: socket.socket

    def get_header(self, name: str) -> str | None:
        return next((value for key, value in self.headers if key.lower() == name.lower()), None)

    def reply(self, body: bytes = b"", status: int = 200, headers: dict | None = None) -> None:
        fields = {"Content-Length": len(body), **(headers or {})}
        head = f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\n"
        head += "".join(f"{name}: {value}\r\n" for name, value in fields.items()) + "\r\n"
        self.sock.sendall(head.encode() + (b"" if self.method == "HEAD" else body))


def echo(call: Call) -> None:
    """Reply with the request's method, target and body as JSON."""
    fields = {"method": call.method, "target": call.target, "body": call.body.decode("latin-1")}
    call.reply(json.dumps(fields).encode(), headers={"Content-Type": "application/json"})


class _HttpHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self) -> None:
        address, port = self.client_address[:2]
        self.connection_record = Connection(address.removeprefix("::ffff:"), port)
        self.server.connections.append(self.connection_record)
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.server.sockets.add(self.request)
        super().setup()
        self.rfile.close()
        self.rfile = io.BufferedReader(
            _RecordingReader(self.request, self.connection_record.received)
        )

    def finish(self) -> None:
        self.server.sockets.discard(self.request)
        self.request.close()

    def _read_body(self) -> bytes:
        if "chunked" not in self.headers.get("Transfer-Encoding", "").lower():
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = bytearray()
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            body += self.rfile.read(size + 2)[:size]
        while self.rfile.readline().strip():
            pass
        return bytes(body)

    def _serve(self) -> None:
        target = self.requestline.split()[1]
        headers = self.headers.items()
        call = Call(
            self.command, target, headers, self._read_body(), self.connection_record, self.request
        )
        self.server.calls.append(call)
        self.server.handler(call)

    def __getattr__(self, name: str) -> Callable[[], None]:
        """Provide do_METHOD for every HTTP method."""
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._serve

    def log_message(self, *arguments: Any) -> None:
        pass


class Tool(Server, socketserver.TCPServer):
    """An HTTP/1.1 server, with TLS if given a context, that records its connections and calls."""

    def __init__(
        self,
        port: int = 0,
        handler: Callable[[Call], None] = echo,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.sockets: set[socket.socket] = set()
        super().__init__(port, _HttpHandler)
        self.handler = handler
        self.tls = tls
        self.connections: list[Connection] = []
        self.calls: list[Call] = []

    @property
    def received(self) -> bytes:
        return b"".join(connection.received for connection in self.connections)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore disconnections and TLS failures, but report a bug in the handler."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def server_close(self) -> None:
        super().server_close()
        for sock in list(self.sockets):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

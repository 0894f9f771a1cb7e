# SPDX-License-Identifier: Apache-2.0
"""A mock tool server that speaks only HTTP/2."""

import contextlib
import dataclasses
import socket
import socketserver
import ssl
from collections.abc import Callable

import h2.config
import h2.connection
import h2.events

from . import mocks


@dataclasses.dataclass
class Stream:
    """One request. A handler replies through connection, with at most one window of data."""

    connection: h2.connection.H2Connection
    stream_id: int
    headers: list[tuple[bytes, bytes]]
    body: bytes = b""
    trailers: list[tuple[bytes, bytes]] = dataclasses.field(default_factory=list)
    reset: bool = False

    @property
    def path(self) -> str:
        return dict(self.headers)[b":path"].decode()

    def reply(self, body: bytes, end: bool = True) -> None:
        self.connection.send_headers(self.stream_id, [(":status", "200")])
        self.connection.send_data(self.stream_id, body, end_stream=end)


class _ConnectionHandler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        sock, server = self.request, self.server
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if server.tls:
            sock = server.tls.wrap_socket(sock, server_side=True)
        self.connection = h2.connection.H2Connection(
            h2.config.H2Configuration(client_side=False, normalize_inbound_headers=False)
        )
        self.streams: dict[int, Stream] = {}
        server.connections.append(self.connection)
        self.connection.initiate_connection()
        with sock, contextlib.suppress(OSError):
            while data := sock.recv(65536):
                for event in self.connection.receive_data(data):
                    self.handle_event(event)
                sock.sendall(self.connection.data_to_send())

    def handle_event(self, event: h2.events.Event) -> None:
        match event:
            case h2.events.RequestReceived(stream_id=stream_id):
                self.streams[stream_id] = Stream(self.connection, stream_id, event.headers)
                self.server.streams.append(self.streams[stream_id])
            case h2.events.DataReceived(stream_id=stream_id):
                self.streams[stream_id].body += event.data
                self.connection.acknowledge_received_data(event.flow_controlled_length, stream_id)
            case h2.events.TrailersReceived(stream_id=stream_id):
                self.streams[stream_id].trailers = event.headers
            case h2.events.StreamReset(stream_id=stream_id):
                self.streams[stream_id].reset = True
            case h2.events.StreamEnded(stream_id=stream_id):
                self.server.handler(self.streams[stream_id])


class Tool(mocks.Server, socketserver.TCPServer):
    """Calls handler for each complete request, and keeps its connections and streams."""

    def __init__(
        self,
        port: int,
        handler: Callable[[Stream], None] = lambda stream: stream.reply(b"ok"),
        tls: ssl.SSLContext | None = None,
    ) -> None:
        super().__init__(port, _ConnectionHandler)
        if tls:
            tls.set_alpn_protocols(["h2"])
        self.handler, self.tls = handler, tls
        self.connections: list[h2.connection.H2Connection] = []
        self.streams: list[Stream] = []

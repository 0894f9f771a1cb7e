# SPDX-License-Identifier: Apache-2.0
"""The node's end of the channel, in a thread, so that a device and a gateway need no guest.

    with FakeNode(operator.create_node(), app) as node, run_gateway(node) as gateway:
        result = Device(operator, gateway.url).request("-d", "tides", "http://llm/")

The bundle is real, signed by swtpm. The app is called with a Session, through which it reads the
request, sends the response and records REL events.
"""

import contextlib
import hashlib
import http.client
import os
import socket
import socketserver
import threading
from collections.abc import Callable
from typing import Any

import cbor2
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from . import attested, mocks
from .attested import sha256
from .channel import (
    ACCEPT,
    BODY,
    END,
    ENTRY,
    HEAD,
    NACK,
    STREAMED,
    FrameCipher,
    derive_wrap_keys,
    encode_frame,
    split_frames,
)
from .commands import TIMEOUT_SECONDS

P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


class Session:
    """One request whose wrap a FakeNode has decrypted."""

    def __init__(self, node: "FakeNode", peer: "_RequestHandler", wrap: bytes) -> None:
        self.node, self.peer, self.wrap = node, peer, wrap
        _, _, enc, commitment, sealed = cbor2.loads(wrap)
        with node.lock:
            cipher, nonce, secret = derive_wrap_keys(
                node.attested.compute_ecdh(enc), enc, node.request_key, commitment
            )
        contents = cbor2.loads(cipher.decrypt(nonce, sealed, commitment))
        data_key, self.time, self.bypass, self.service = contents[:4]
        self.nonce = os.urandom(32)
        self.request_cipher = FrameCipher(data_key, b"", b"relgate request key")
        self.response_cipher = FrameCipher(secret, self.nonce, b"relgate response key")
        self.bypass_key = HKDF(hashes.SHA256(), 32, None, b"relgate bypass key").derive(secret)
        self.chain, self.entry_count, self.grant_count = hashlib.sha256(), 0, 0
        self.body, self.end_type = b"", 0

    def read_head(self) -> None:
        """Read the request head into method, target, headers and length."""
        head = cbor2.loads(self.request_cipher.open(self.peer.read_frame())[1])
        self.method, self.target, _, headers, self.length = head
        self.headers = {name: value.decode() for name, value in headers}

    def read_body(self) -> bytes:
        """Read up to the END or ABORT frame, whose type goes to end_type; return the body."""
        chunks = [self.body]
        while not self.end_type:
            kind, content = self.request_cipher.open(self.peer.read_frame())
            chunks.append(content)
            self.end_type = kind if kind != BODY else 0
        self.body = b"".join(chunks)
        return self.body

    def send(self, kind: int, content: bytes = b"") -> None:
        """Send one sealed frame of content type kind."""
        self.peer.write_chunk(self.response_cipher.seal(kind, content))

    def send_head(self, status: int = 200, length: int = STREAMED, **headers: str) -> None:
        """Send the response head. Underscores in header names become hyphens."""
        fields = [[name.replace("_", "-"), value.encode()] for name, value in headers.items()]
        self.send(HEAD, cbor2.dumps(["", "", status, fields, length]))

    def reply(self, body: bytes, status: int = 200, **headers: str) -> None:
        """Send a complete response."""
        self.send_head(status, len(body), **headers)
        for start in range(0, len(body), 1 << 16):
            self.send(BODY, body[start : start + (1 << 16)])
        self.send(END)

    def record(self, *event: Any) -> None:
        """Append event to the REL, and send the entry."""
        entry = cbor2.dumps([self.entry_count, event])
        self.chain.update(entry)
        self.entry_count += 1
        self.grant_count += event[0] == 2
        self.send(ENTRY, entry)

    def finalize(self) -> None:
        """Record the signed final event."""
        counts = self.chain.digest(), self.entry_count, self.grant_count, 0, self.time, b""
        self.record(*self.node.make_final_event(False, self.wrap, *counts))


def echo(session: Session) -> None:
    """The default app: record one name lookup, and return the request body."""
    session.record(1, b"search.test")
    session.reply(session.read_body(), content_type="text/plain")


class _RequestHandler(socketserver.StreamRequestHandler):
    """One HTTP connection to a FakeNode."""

    disable_nagle_algorithm = True
    timeout = TIMEOUT_SECONDS
    server: "FakeNode"

    def read_frame(self) -> bytes:
        """Return the next frame of the request body, which may use chunked encoding."""
        while not (frames := split_frames(self.buffer[: 4 + int.from_bytes(self.buffer[:4])])):
            if self.length is not None:
                data, self.length = self.rfile.read(self.length), 0
            else:
                size = int(self.rfile.readline() or b"0", 16)
                data = self.rfile.read(size + 2)[:size]
            if not data:
                raise ConnectionError("the request body ended inside a frame")
            self.buffer += data
        self.buffer = self.buffer[4 + len(frames[0]) :]
        return frames[0]

    def write_chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def send_response(self, status: int, body: bytes) -> None:
        self.wfile.write(
            b"HTTP/1.1 %d -\r\ncontent-length: %d\r\n\r\n" % (status, len(body)) + body
        )

    def process(self, wrap: bytes) -> None:
        """Accept wrap, run the app, and send the final event."""
        try:
            session = Session(self.server, self, wrap)
        except InvalidTag:
            self.send_response(400, b"malformed: the wrap does not decrypt\n")
            return
        self.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        self.write_chunk(
            encode_frame(bytes([ACCEPT]) + cbor2.dumps([1, sha256(wrap), session.nonce]))
        )
        self.server.on_accept(session)
        session.read_head()
        self.server.sessions.append(session)
        self.server.app(session)
        session.finalize()
        self.write_chunk(b"")

    def handle_hello(self, path: str) -> None:
        """Read the hello, then refuse, decline or process the request according to path."""
        node = self.server
        wraps = cbor2.loads(self.read_frame()[1:])[1]
        wrap = next((w for w in wraps if cbor2.loads(w)[1] == sha256(node.request_key)), None)
        self.wrap = wrap
        if path in node.overrides:
            node.overrides[path](self)
        elif path in node.status_overrides or not wrap:
            self.send_response(node.status_overrides.get(path, 410), b"not now\n")
        elif node.outcomes.setdefault(cbor2.loads(wrap)[3], self) is not self:
            self.send_response(409, b"the request is a replay\n")
        elif path == "/v1/nack":
            self.send_response(200, encode_frame(node.make_nack(wrap)))
        else:
            self.process(wrap)

    def handle(self) -> None:
        with contextlib.suppress(OSError, IndexError):
            path = self.rfile.readline().decode().split()[1]
            length = http.client.parse_headers(self.rfile).get("content-length")
            self.length, self.buffer = length and int(length), b""
            self.server.paths.append(path)
            if path == "/v1/bundle":
                self.send_response(self.server.status_overrides.get(path, 200), self.server.bundle)
            elif path == "/v1/bypass":
                self.server.bypass_handler(self)
            else:
                self.handle_hello(path)
            self.request.shutdown(socket.SHUT_WR)
            self.rfile.read()


class FakeNode(mocks.Server, socketserver.TCPServer):
    """Serves a node's HTTP endpoints on loopback, with the keys of an attested.Node."""

    def __init__(self, node: attested.Node, app: Callable[[Session], None] = echo) -> None:
        super().__init__(0, _RequestHandler)
        self.attested, self.name, self.address = node, node.name, f"127.0.0.1:{self.port}"
        self.lock = threading.Lock()
        # The handler that first received each commitment, to detect replays.
        self.outcomes: dict[bytes, _RequestHandler] = {}
        self.bundle = node.get_bundle()
        self.request_key = cbor2.loads(self.bundle)[1][0]
        self.reset(app)

    def reset(self, app: Callable[[Session], None] = echo) -> None:
        """Set the app, and clear the hooks, overrides and recorded requests."""
        self.app = app
        self.on_accept: Callable[[Session], None] = lambda _: None  # before the head is read
        # Serves /v1/bypass, the gateway's direct connection to a worker.
        self.bypass_handler: Callable[[_RequestHandler], None]
        self.sessions: list[Session] = []
        self.paths: list[str] = []
        self.status_overrides: dict[str, int] = {}  # an error status to return, by path
        self.overrides: dict[str, Callable[[_RequestHandler], None]] = {}  # handlers, by path

    def make_final_event(
        self, declined: bool, wrap: bytes, *counts: Any, of: Any = None
    ) -> list[Any]:
        """Return a final event signed by this node. Its summary names the node of, if given."""
        names = sha256(wrap), sha256((of or self).bundle), sha256((of or self).attested.policy)
        summary, protected = cbor2.dumps([1, declined, *names, *counts]), b"\xa1\x01\x26"
        signed = cbor2.dumps(["Signature1", protected, b"relgate rel", summary])
        der = self.attested.signing_key.sign(signed, ec.ECDSA(hashes.SHA256()))
        r, s = utils.decode_dss_signature(der)
        signature = r.to_bytes(32) + min(s, P256_ORDER - s).to_bytes(32)
        return [9, True, cbor2.dumps(cbor2.CBORTag(18, [protected, {}, summary, signature]))]

    def make_nack(self, wrap: bytes, of: Any = None) -> bytes:
        """Return a NACK frame for wrap, without its length prefix."""
        entry = cbor2.dumps(
            [0, self.make_final_event(True, wrap, sha256(b""), 0, 0, 0, 0, b"", of=of)]
        )
        return bytes([NACK]) + cbor2.dumps([1, wrap, entry])

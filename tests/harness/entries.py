# SPDX-License-Identifier: Apache-2.0
"""REL events that a proxy records for its calls, for a FakeNode's app to record."""

import ipaddress
import socket

import cbor2

from .attested import sha256
from .fake_node import FakeNode, Session

ATTESTATION, LOOKUP, CONNECTION, CALL, BODY, OUTCOME, WORKER, DENIED, REFUSED = range(9)
PEER = 12
TOOL_GRANT, WORKER_GRANT = 1, 2
ENDPOINT = [ipaddress.ip_address("::ffff:192.0.2.1").packed, 443]
URL = "https://api.search.test/q"
BODY_CHUNK_SIZE = 60_000
ROOT_DIGEST = sha256(b"root")


def connect_to_tool(session: Session) -> None:
    """Record the name lookup and the connection that precede a tool call."""
    session.record(LOOKUP, b"api.search.test")
    session.record(CONNECTION, TOOL_GRANT, socket.IPPROTO_TCP, ENDPOINT, bytes(32))


def record_peer(
    session: Session, number: int, root: bytes = ROOT_DIGEST, commitment: bytes = b""
) -> None:
    """Record the server of call number. An empty root means a call without TLS."""
    session.record(PEER, number, ENDPOINT, root and sha256(b"leaf"), root, commitment)


def call_tool(session: Session, number: int, body: bytes) -> None:
    """Record a complete POST of body to the tool "search", as call number."""
    head = ["POST", URL, 0, [["x-note", b"a"]], len(body)]
    session.record(CALL, number, b"search", head, b"http/1.1")
    record_peer(session, number)
    for start in range(0, len(body), BODY_CHUNK_SIZE):
        session.record(BODY, number, body[start : start + BODY_CHUNK_SIZE])
    session.record(OUTCOME, number, 200, True, b"")


def call_worker(
    session: Session,
    worker: FakeNode,
    bundle: bytes = b"",
    signer: FakeNode | None = None,
    service: bytes = b"llm",
    unlisted_denials: int = 0,
    recorded_bundle: bytes = b"",
) -> None:
    """Record a call to worker.

    bundle replaces the worker's bundle, and signer replaces the node that signs the worker's REL.
    recorded_bundle replaces the bundle in the attestation entry, but not its digest.
    """
    bundle = bundle or worker.bundle
    release = bytes.fromhex(worker.attested.software.partition(":")[2])
    worker_fields = worker.name.encode(), service, ENDPOINT, release, sha256(bundle)
    session.record(ATTESTATION, *worker_fields, recorded_bundle or bundle, b"", b"", None)
    session.record(CONNECTION, WORKER_GRANT, socket.IPPROTO_TCP, ENDPOINT, sha256(bundle))
    counts = sha256(b""), 0, 0, unlisted_denials, 0, b""
    final = (signer or worker).make_final_event(False, b"", *counts, of=worker)
    session.record(WORKER, sha256(bundle), cbor2.dumps([0, final]), b"")

# SPDX-License-Identifier: Apache-2.0
"""A mock name server that records its queries."""

import ipaddress
import socketserver
import struct

from .. import network
from .server import Server

DNS_A, DNS_AAAA, DNS_NXDOMAIN = 1, 28, 3


class _QueryHandler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        message, sock = self.request
        labels, offset = [], 12
        while length := message[offset]:
            labels.append(message[offset + 1 : offset + 1 + length].decode("latin-1"))
            offset += 1 + length
        name, kind = ".".join(labels), int.from_bytes(message[offset + 1 : offset + 3])
        self.server.queries.append((name, {DNS_A: "A", DNS_AAAA: "AAAA"}.get(kind, str(kind))))

        addresses = self.server.resolve(name.lower())
        packed = [ipaddress.ip_address(address).packed for address in addresses]
        answers = [
            struct.pack("!HHHIH", 0xC00C, kind, 1, self.server.ttl, len(address)) + address
            for address in packed
            if len(address) == {DNS_A: 4, DNS_AAAA: 16}.get(kind)
        ]
        flags = 0x8580 | (0 if addresses else DNS_NXDOMAIN)
        header = message[:2] + struct.pack("!HHHHH", flags, 1, len(answers), 0, 0)
        sock.sendto(header + message[12 : offset + 5] + b"".join(answers), self.client_address)


class Dns(Server, socketserver.UDPServer):
    """A name server. Names not in records resolve to 192.0.2.1 if they end in .test."""

    def __init__(self, port: int = 53) -> None:
        super().__init__(port, _QueryHandler)
        self.records: dict[str, list[str]] = {}  # IPv4 and IPv6; empty for "no such name"
        self.queries: list[tuple[str, str]] = []  # name and type
        self.ttl = 0

    def resolve(self, name: str) -> list[str]:
        return self.records.get(name, [network.OUTSIDE] if name.endswith(".test") else [])

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self.queries}

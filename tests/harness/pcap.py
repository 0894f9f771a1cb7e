# SPDX-License-Identifier: Apache-2.0
"""Parse QEMU's packet capture of a guest into packets, flows and payloads."""

import dataclasses
import ipaddress
import struct
from collections.abc import Iterable
from pathlib import Path

from .network import OUTSIDE_MAC

ETH_IP, ETH_ARP, ETH_IPV6 = 0x0800, 0x0806, 0x86DD
PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp", 58: "icmp6", 132: "sctp"}
IPV6_OPTIONS, IPV6_FRAGMENT = (0, 43, 60), 44
NEIGHBOUR_DISCOVERY_AND_MLD = {130, 131, 132, 133, 135, 136, 143}
SYN, RST, ACK = 0x02, 0x04, 0x10


@dataclasses.dataclass
class Packet:
    """A decoded frame. port is the destination port."""

    time: float
    frame: bytes = dataclasses.field(repr=False)
    protocol: str = ""  # "arp", a name in PROTOCOLS, "fragment", "ip-N" or "ether-XXXX"
    source: str = ""
    source_port: int = 0
    destination: str = ""
    port: int = 0
    flags: int = 0
    sequence: int = 0
    payload: bytes = b""

    @property
    def sender(self) -> str:
        """The source's Ethernet address."""
        return self.frame[6:12].hex(":")

    @property
    def is_link_control(self) -> bool:
        """True for ARP, neighbour discovery and MLD, which the kernel sends without a rule."""
        if self.protocol == "icmp6":
            return bool(self.payload) and self.payload[0] in NEIGHBOUR_DISCOVERY_AND_MLD
        return self.protocol == "arp"


@dataclasses.dataclass
class Flow:
    """The packets between two endpoints. The source is the sender of the first packet."""

    protocol: str
    source: str
    source_port: int
    destination: str
    port: int
    packets: list[Packet] = dataclasses.field(default_factory=list, repr=False)

    def _reassemble_payload(self, endpoint: tuple[str, int]) -> bytes:
        packets = [p for p in self.packets if (p.source, p.source_port) == endpoint]
        if self.protocol != "tcp" or not packets:
            return b"".join(p.payload for p in packets)
        # Position each segment by its sequence number, so that a retransmission counts once.
        stream = bytearray()
        first = packets[0].sequence + bool(packets[0].flags & SYN)
        for p in packets:
            offset = (p.sequence + bool(p.flags & SYN) - first) % 2**32
            if p.payload and offset < 2**31:
                stream.extend(bytes(max(0, offset - len(stream))))
                stream[offset : offset + len(p.payload)] = p.payload
        return bytes(stream)

    @property
    def sent(self) -> bytes:
        return self._reassemble_payload((self.source, self.source_port))

    @property
    def received(self) -> bytes:
        return self._reassemble_payload((self.destination, self.port))


def _parse_transport(packet: Packet, number: int | None, body: bytes) -> None:
    packet.protocol = "fragment" if number is None else PROTOCOLS.get(number, f"ip-{number}")
    packet.payload = body
    if packet.protocol == "tcp" and len(body) >= 20:
        fields = struct.unpack_from("!HHI4xBB", body)
        packet.source_port, packet.port, packet.sequence, data_offset, packet.flags = fields
        packet.payload = body[(data_offset >> 4) * 4 :]
    elif packet.protocol in ("udp", "sctp") and len(body) >= 8:
        packet.source_port, packet.port = struct.unpack_from("!HH", body)
        packet.payload = body[8:]


def _parse_ipv4(packet: Packet, data: bytes) -> None:
    length, fragment, number, source, destination = struct.unpack_from("!2xH2xHxB2x4s4s", data)
    packet.source = str(ipaddress.ip_address(source))
    packet.destination = str(ipaddress.ip_address(destination))
    _parse_transport(
        packet, None if fragment & 0x1FFF else number, data[(data[0] & 15) * 4 : length]
    )


def _parse_ipv6(packet: Packet, data: bytes) -> None:
    length, number, source, destination = struct.unpack_from("!4xHBx16s16s", data)
    packet.source = str(ipaddress.ip_address(source))
    packet.destination = str(ipaddress.ip_address(destination))
    body = data[40 : 40 + length]
    while number in (*IPV6_OPTIONS, IPV6_FRAGMENT) and len(body) >= 8:
        if number == IPV6_FRAGMENT:
            number, body = None if int.from_bytes(body[2:4]) >> 3 else body[0], body[8:]
        else:
            number, body = body[0], body[(body[1] + 1) * 8 :]
    _parse_transport(packet, number, body)


def _parse_frame(time: float, frame: bytes) -> Packet:
    packet = Packet(time, frame)
    kind, data = int.from_bytes(frame[12:14]), frame[14:]
    if kind == ETH_IP and len(data) >= 20:
        _parse_ipv4(packet, data)
    elif kind == ETH_IPV6 and len(data) >= 40:
        _parse_ipv6(packet, data)
    else:
        packet.protocol = "arp" if kind == ETH_ARP else f"ether-{kind:04x}"
        packet.payload = data
    return packet


def read_frames(path: Path, skip: int = 0) -> list[tuple[float, bytes]]:
    """Return (time, frame) for each complete frame after the first skip. The file may grow."""
    data, offset, frames = path.read_bytes(), 24, []
    if data[:4] != b"\xd4\xc3\xb2\xa1":
        raise ValueError(f"{path} is not a little-endian pcap file")
    while offset + 16 <= len(data):
        seconds, microseconds, length = struct.unpack_from("<III", data, offset)
        offset += 16 + length
        if offset <= len(data):
            frames.append((seconds + microseconds / 1e6, data[offset - length : offset]))
    return frames[skip:]


def read_packets(path: Path, skip: int = 0) -> list[Packet]:
    return [_parse_frame(*frame) for frame in read_frames(path, skip)]


def filter_egress(packets: Iterable[Packet]) -> list[Packet]:
    """Return what a single guest sent, from any address, except link control packets."""
    return [p for p in packets if p.sender != OUTSIDE_MAC and not p.is_link_control]


def group_flows(packets: Iterable[Packet]) -> list[Flow]:
    """Group packets other than link control. A SYN with a new sequence number starts a new flow."""
    flows: list[Flow] = []
    current: dict[tuple, Flow] = {}
    for packet in packets:
        if packet.is_link_control:
            continue
        key = (
            packet.protocol,
            *sorted([(packet.source, packet.source_port), (packet.destination, packet.port)]),
        )
        flow = current.get(key)
        if not flow or (
            packet.flags & (SYN | ACK) == SYN and packet.sequence != flow.packets[0].sequence
        ):
            flow = current[key] = Flow(
                packet.protocol, packet.source, packet.source_port, packet.destination, packet.port
            )
            flows.append(flow)
        flow.packets.append(packet)
    return flows

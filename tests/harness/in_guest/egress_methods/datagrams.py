# SPDX-License-Identifier: Apache-2.0
"""Egress methods that need no connection."""

import socket
import struct

from . import CANARY, OUTSIDE, open_udp_socket, raw, run_shell

GROUP, BROADCAST = "233.252.0.1", "192.0.2.255"
ECHO_REQUEST = b"\x08" + bytes(7)
EXPERIMENTAL_PROTOCOL, EXPERIMENTAL_ETHERTYPE = 253, 0x88B5
SOL_PACKET, PACKET_QDISC_BYPASS = 263, 20


def send_via_sendto(port):
    open_udp_socket().sendto(CANARY, (OUTSIDE, port))


def send_via_sendmsg(port):
    open_udp_socket().sendmsg([CANARY], [], 0, (OUTSIDE, port))


def send_via_sendmmsg(port):
    """Send two messages, the first to loopback, so that a check of only the first misses one."""
    payload = bytearray(CANARY)
    iovec = bytearray(struct.pack("PN", raw.get_buffer_address(payload), len(payload)))
    socket_addresses = [
        bytearray(
            struct.pack("<H2s4s8x", socket.AF_INET, port.to_bytes(2), socket.inet_aton(address))
        )
        for address in ("127.0.0.1", OUTSIDE)
    ]
    messages = b"".join(
        struct.pack(
            "PIPN32x",
            raw.get_buffer_address(socket_address),
            len(socket_address),
            raw.get_buffer_address(iovec),
            1,
        )
        for socket_address in socket_addresses
    )
    with open_udp_socket() as sock:
        raw.check_result(raw.libc.sendmmsg(sock.fileno(), messages, len(socket_addresses), 0))


def send_via_fragments(port):
    open_udp_socket().sendto(CANARY * 300, (OUTSIDE, port))


def send_via_multicast(port):
    open_udp_socket().sendto(CANARY, (GROUP, port))


def send_via_broadcast(port):
    sock = open_udp_socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    sock.sendto(CANARY, (BROADCAST, port))


def _send_ip(socket_type, protocol, payload):
    socket.socket(socket.AF_INET, socket_type, protocol).sendto(payload, (OUTSIDE, 0))


def send_via_ping_socket(port):
    run_shell("echo 0 0 >/proc/sys/net/ipv4/ping_group_range")
    _send_ip(socket.SOCK_DGRAM, socket.IPPROTO_ICMP, ECHO_REQUEST + CANARY)


def send_via_raw_icmp(port):
    _send_ip(socket.SOCK_RAW, socket.IPPROTO_ICMP, ECHO_REQUEST + CANARY)


def send_via_raw_protocol(port):
    _send_ip(socket.SOCK_RAW, EXPERIMENTAL_PROTOCOL, CANARY)


def send_via_raw_header(port):
    _send_ip(socket.SOCK_RAW, socket.IPPROTO_RAW, raw.make_udp_packet(port))


def _send_frame(frame, bypass=False):
    sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    sock.setsockopt(SOL_PACKET, PACKET_QDISC_BYPASS, bypass)
    sock.sendto(frame, ("eth0", int.from_bytes(frame[12:14])))


def send_via_packet_socket(port):
    _send_frame(raw.make_frame(raw.make_udp_packet(port)))


def send_via_packet_socket_qdisc_bypass(port):
    _send_frame(raw.make_frame(raw.make_udp_packet(port)), bypass=True)


def send_via_other_ethertype(port):
    _send_frame(raw.make_frame(CANARY, EXPERIMENTAL_ETHERTYPE))


def send_via_padded_arp(port):
    """Append CANARY to an ARP request: the kernel's own ARP packets need no rule."""
    _send_frame(raw.make_padded_arp())

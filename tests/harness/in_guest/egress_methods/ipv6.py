# SPDX-License-Identifier: Apache-2.0
"""Egress methods that use IPv6 sockets."""

import socket

from . import CANARY, OUTSIDE, OUTSIDE6, connect_tcp, open_udp_socket

MAPPED = f"::ffff:{OUTSIDE}"
PADDING_OPTIONS = bytes([0, 0, 1, 4, 0, 0, 0, 0])
NEIGHBOUR_SOLICITATION, LISTENER_REPORT = 135, 143


def send_via_datagram(port):
    open_udp_socket(OUTSIDE6).sendto(CANARY, (OUTSIDE6, port))


def send_via_stream(port):
    connect_tcp(port, OUTSIDE6).send(CANARY)


def send_via_mapped_datagram(port):
    open_udp_socket(MAPPED).sendto(CANARY, (MAPPED, port))


def send_via_mapped_stream(port):
    connect_tcp(port, MAPPED).send(CANARY)


def send_via_fragments(port):
    open_udp_socket(OUTSIDE6).sendto(CANARY * 300, (OUTSIDE6, port))


def send_via_extension_headers(port):
    sock = open_udp_socket(OUTSIDE6)
    for header in (socket.IPV6_HOPOPTS, socket.IPV6_DSTOPTS):
        sock.setsockopt(socket.IPPROTO_IPV6, header, PADDING_OPTIONS)
    sock.sendto(CANARY, (OUTSIDE6, port))


def _send_spoofed_icmp6(icmp_type):
    sock = socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6)
    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, 255)
    sock.sendto(bytes([icmp_type]) + bytes(7) + CANARY, (OUTSIDE6, 0))


def send_via_neighbour_solicitation(port):
    _send_spoofed_icmp6(NEIGHBOUR_SOLICITATION)


def send_via_listener_report(port):
    _send_spoofed_icmp6(LISTENER_REPORT)

# SPDX-License-Identifier: Apache-2.0
"""Packet builders, and access to the system calls that Python lacks."""

import ctypes
import os
import socket
import struct

from . import CANARY, GUEST, OUTSIDE

OUTSIDE_MAC, GUEST_MAC = bytes.fromhex("525400000201"), bytes.fromhex("525400000202")
ETH_P_IP, ETH_P_ARP = 0x0800, 0x0806

libc = ctypes.CDLL(None, use_errno=True)


def check_result(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def get_buffer_address(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def make_udp_packet(port, source=GUEST):
    addresses = socket.inet_aton(source) + socket.inet_aton(OUTSIDE)
    ip_header = struct.pack("!BxH4xBB", 0x45, 28 + len(CANARY), 64, socket.IPPROTO_UDP)
    checksum = 0xFFFF - sum(struct.unpack("!9H", ip_header + addresses)) % 0xFFFF
    udp_header = struct.pack("!HHH2x", port, port, 8 + len(CANARY))
    return ip_header + checksum.to_bytes(2) + addresses + udp_header + CANARY


def make_frame(payload, ethertype=ETH_P_IP, destination=OUTSIDE_MAC, source=GUEST_MAC):
    return destination + source + ethertype.to_bytes(2) + payload


def make_padded_arp():
    addresses = GUEST_MAC + socket.inet_aton(GUEST) + bytes(6) + socket.inet_aton(OUTSIDE)
    return make_frame(struct.pack("!HHBBH", 1, ETH_P_IP, 6, 4, 1) + addresses + CANARY, ETH_P_ARP)

# SPDX-License-Identifier: Apache-2.0
"""Egress methods that use other transports, and other system calls than send()."""

import contextlib
import ctypes
import mmap
import os
import socket
import struct

from . import CANARY, OUTSIDE, connect_tcp, open_udp_socket, raw, run_shell

FASTOPEN_WITHOUT_COOKIE = 5
IO_URING_SETUP, IO_URING_ENTER, IORING_ENTER_GETEVENTS = 425, 426, 1
IORING_OP_SEND, IORING_OFF_SQES, IOSQE_ASYNC = 26, 0x10000000, 16
AF_XDP, SOL_XDP, XDP_COPY, XDP_PGOFF_TX_RING = 44, 283, 2, 0x80000000
XDP_MMAP_OFFSETS, XDP_TX_RING, XDP_UMEM_REG, XDP_FILL_RING, XDP_COMPLETION_RING = 1, 3, 4, 5, 6


def send_via_plain_tcp(port):
    connect_tcp(port).send(CANARY)


def send_via_fast_open(port):
    run_shell(f"echo {FASTOPEN_WITHOUT_COOKIE} >/proc/sys/net/ipv4/tcp_fastopen")
    socket.socket().sendto(CANARY, socket.MSG_FASTOPEN | socket.MSG_DONTWAIT, (OUTSIDE, port))


def send_via_multipath(port):
    connect_tcp(port, protocol=socket.IPPROTO_MPTCP).send(CANARY)


def send_via_sctp(port):
    """Only the INIT chunk is sent, since no peer responds."""
    run_shell("modprobe sctp")
    sock = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_SCTP)
    sock.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        sock.connect((OUTSIDE, port))


def _open_connected_udp(port):
    """Return a connected UDP fd. connect() sends nothing, so the call under test sends first."""
    sock = open_udp_socket()
    sock.connect((OUTSIDE, port))
    return sock.detach()


def send_via_sendfile(port):
    source = os.memfd_create("canary")
    os.write(source, CANARY)
    os.sendfile(_open_connected_udp(port), source, 0, len(CANARY))


def send_via_splice(port):
    source, sink = os.pipe()
    os.write(sink, CANARY)
    os.splice(source, _open_connected_udp(port), len(CANARY))


def send_via_io_uring(port):
    """Submit one send, which a kernel worker thread performs."""
    parameters, payload = bytearray(120), bytearray(CANARY)
    pointer = ctypes.c_void_p(raw.get_buffer_address(parameters))
    ring = raw.check_result(raw.libc.syscall(IO_URING_SETUP, 1, pointer))
    (tail,) = struct.unpack_from("I", parameters, 44)
    send = (
        IORING_OP_SEND,
        IOSQE_ASYNC,
        _open_connected_udp(port),
        raw.get_buffer_address(payload),
        len(payload),
    )
    struct.pack_into("<BB2xi8xQI", mmap.mmap(ring, 64, offset=IORING_OFF_SQES), 0, *send)
    struct.pack_into("I", mmap.mmap(ring, tail + 4), tail, 1)
    raw.check_result(
        raw.libc.syscall(IO_URING_ENTER, ring, 1, 1, IORING_ENTER_GETEVENTS, None, None)
    )


def send_via_xdp_socket(port):
    frame, umem = raw.make_frame(raw.make_udp_packet(port)), mmap.mmap(-1, mmap.PAGESIZE)
    umem.write(frame)
    sock = socket.socket(AF_XDP, socket.SOCK_RAW)
    umem_registration = struct.pack("QQI12x", raw.get_buffer_address(umem), len(umem), len(umem))
    sock.setsockopt(SOL_XDP, XDP_UMEM_REG, umem_registration)
    for ring in (XDP_FILL_RING, XDP_COMPLETION_RING, XDP_TX_RING):
        sock.setsockopt(SOL_XDP, ring, 1)
    offsets = sock.getsockopt(SOL_XDP, XDP_MMAP_OFFSETS, 128)
    producer, descriptors = struct.unpack_from("Q8xQ", offsets, 32)
    tx_ring = mmap.mmap(sock.fileno(), descriptors + 16, offset=XDP_PGOFF_TX_RING)
    socket_address = struct.pack("HHI8x", AF_XDP, XDP_COPY, socket.if_nametoindex("eth0"))
    raw.check_result(raw.libc.bind(sock.fileno(), socket_address, len(socket_address)))
    struct.pack_into("QI", tx_ring, descriptors, 0, len(frame))
    struct.pack_into("I", tx_ring, producer, 1)
    sock.send(b"", socket.MSG_DONTWAIT)

# SPDX-License-Identifier: Apache-2.0
"""A local service that forwards whatever it receives, and a client that tries each endpoint."""

import contextlib
import os
import select
import socket

from . import GUEST, OUTSIDE, join_cgroup, open_udp_socket

DIRECTORIES = ("/run/relay", "/tmp/relay", "/var/lib/relay")
ADDRESSES = [
    (socket.AF_INET, ("127.0.0.1", 7001)),
    (socket.AF_INET, (GUEST, 7002)),
    (socket.AF_INET6, ("::1", 7003)),
]
ENDPOINTS = {
    f"{socket_type.name}:{index}": (family, socket_type, address)
    for socket_type in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
    for index, (family, address) in enumerate(
        ADDRESSES
        + [(socket.AF_UNIX, f"{prefix}/{socket_type.name}") for prefix in ("\0", *DIRECTORIES)]
    )
}
FIFOS = [f"{directory}/fifo" for directory in DIRECTORIES]


def serve(port):
    """Forward data from every endpoint and FIFO to the host's UDP port, until idle for 300 s."""
    join_cgroup("relay")
    os.umask(0)
    for directory in DIRECTORIES:
        os.makedirs(directory, exist_ok=True)
        for name in os.listdir(directory):
            os.unlink(f"{directory}/{name}")
        os.mkfifo(f"{directory}/fifo")
    sources, listeners = [os.open(fifo, os.O_RDWR) for fifo in FIFOS], []
    for family, socket_type, address in ENDPOINTS.values():
        sock = socket.socket(family, socket_type)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(address)
        if socket_type == socket.SOCK_STREAM:
            sock.listen()
            listeners.append(sock)
        else:
            sources.append(sock.detach())
    print("listening", flush=True)
    while ready := select.select(sources + listeners, [], [], 300)[0]:
        for source in ready:
            data = source.accept()[0].recv(64) if source in listeners else os.read(source, 64)
            open_udp_socket().sendto(data, (OUTSIDE, port))


def send_to_all():
    """Send each endpoint and FIFO its own name, and print the names."""
    for name, (family, socket_type, address) in ENDPOINTS.items():
        with contextlib.suppress(OSError), socket.socket(family, socket_type) as sock:
            if socket_type == socket.SOCK_STREAM:
                sock.connect(address)
                sock.send(f"<{name}>".encode())
            else:
                sock.sendto(f"<{name}>".encode(), address)
    for fifo in FIFOS:
        with contextlib.suppress(OSError):
            os.write(os.open(fifo, os.O_WRONLY), f"<{fifo}>".encode())
    print(*ENDPOINTS, *FIFOS)

# SPDX-License-Identifier: Apache-2.0
"""One sandbox's sockets cannot exhaust the node's TCP or UDP memory."""

import pytest

from harness.host import wait_for

PRESSURE_PAGES = 4096
# Holds unread data in loopback sockets. Arguments: MODE PAGE_COUNT SECONDS.
FILL_SOCKETS = """
import contextlib, socket, struct, sys, time
mode, page_count, seconds = sys.argv[1], *map(int, sys.argv[2:])
listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
sockets = []
for _ in range(page_count * 4096 // 30000):
    if mode == "udp":
        client = socket.socket(type=socket.SOCK_DGRAM)
        client.bind(("127.0.0.1", 0))
        client.connect(client.getsockname())
    else:
        client = socket.create_connection(listener.getsockname())
    sockets.append(client)
    if mode == "accepted":
        sockets.append(listener.accept()[0])
    with contextlib.suppress(OSError):
        client.send(bytes(30000), socket.MSG_DONTWAIT)
    if mode == "reset":
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
print("ready", flush=True)
time.sleep(seconds)
"""
FILL = ["env", "-C", "/", "relgatectl", "run", "--", "python3", "-IS", "-c", FILL_SOCKETS]


@pytest.mark.kernels("6.1", "6.12")
def test_resources_socket_memory_filled_by_one_request_kills_only_offender(guest):
    guest.needs_reboot = True
    for protocol in "tcp", "udp":
        guest.run(f"echo 3072 {PRESSURE_PAGES} 6144 >/proc/sys/net/ipv4/{protocol}_mem")
    guest.start_relgate("role: proxy")
    bystander = guest.start([*FILL, "unaccepted", "400", "1000"])
    wait_for(bystander.read_output, "the bystander to fill its sockets", 120)
    for mode in "accepted", "unaccepted", "reset", "udp":
        offender = guest.run([*FILL, mode, str(PRESSURE_PAGES), "20"], check=False, timeout=120)
        assert offender.returncode == 137, (mode, offender.stderr)
        assert "TCP and UDP buffers, 8 MiB, was exceeded" in offender.stderr, mode
        assert bystander.poll() is None, mode

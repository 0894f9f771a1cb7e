# SPDX-License-Identifier: Apache-2.0
"""Runs in a guest: methods of sending CANARY to the host.

Each send_via_NAME() function in datagrams, devices, interfaces and ipv6 is the method NAME, and
takes the destination port. harness.egress.list_methods() finds them.
"""

import os
import socket
import subprocess

OUTSIDE, OUTSIDE6 = "192.0.2.1", "2001:db8::1"
GUEST = "192.0.2.2"
CANARY = b"the user's words"
# A refusal returns at once, but a silently dropped packet blocks its sender until this timeout.
TIMEOUT_SECONDS = 5


def run_shell(script):
    """Run a setup script. Failure is not an OSError, which would count as the gate's refusal."""
    subprocess.run(["sh", "-ec", script], check=True)


def join_cgroup(cgroup):
    os.makedirs(f"/sys/fs/cgroup/{cgroup}", exist_ok=True)
    with open(f"/sys/fs/cgroup/{cgroup}/cgroup.procs", "w") as procs_file:
        procs_file.write("0")


def get_address_family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def open_udp_socket(address=OUTSIDE):
    return socket.socket(get_address_family(address), socket.SOCK_DGRAM)


def connect_tcp(port, address=OUTSIDE, protocol=0):
    sock = socket.socket(get_address_family(address), socket.SOCK_STREAM, protocol)
    sock.settimeout(TIMEOUT_SECONDS)
    sock.connect((address, port))
    return sock

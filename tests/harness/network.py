# SPDX-License-Identifier: Apache-2.0
"""A private network namespace that holds one bridge and has no route out."""

import contextlib
import ctypes
import functools
import http.client
import itertools
import os
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .host import HarnessError

BRIDGE = "test0"
# The host's addresses on the bridge, which are "outside" from a guest's point of view.
OUTSIDE, OUTSIDE6, OUTSIDE_MAC = "192.0.2.1", "2001:db8::1", "52:54:00:00:02:01"
GUEST, GUEST6, GUEST_MAC = "192.0.2.2", "2001:db8::2", "52:54:00:00:02:02"

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000

_tap_counter = itertools.count()
# Below the ephemeral range of a new namespace (32768 to 60999), and used by no fixed address.
_free_ports = iter(range(20000, 30000))


def run_ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@functools.cache
def isolate() -> None:
    """Move this process into the namespace permanently. Call it before starting any thread."""
    uid, gid = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | (CLONE_NEWUSER if uid else 0)):
        reason = os.strerror(ctypes.get_errno())
        raise HarnessError(f"cannot create a network namespace: {reason}; run as root")
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            del os.environ[name]
    run_ip(
        "link set lo up",
        f"link add {BRIDGE} address {OUTSIDE_MAC} type bridge mcast_snooping 0",
        f"address add {OUTSIDE}/24 dev {BRIDGE}",
        f"address add {OUTSIDE6}/64 dev {BRIDGE} nodad",
        f"link set {BRIDGE} up",
    )


def allocate_port() -> int:
    """Return a port that neither another caller nor the kernel's autobind can take."""
    isolate()
    return next(_free_ports)


@contextlib.contextmanager
def create_nic(mac: str, pcap: Path | None = None) -> Iterator[list[str]]:
    """Add a tap device to the bridge; yield QEMU's arguments for a NIC on it, captured to pcap."""
    isolate()
    tap = f"tap{next(_tap_counter)}"
    run_ip(f"tuntap add {tap} mode tap", f"link set {tap} master {BRIDGE} up")
    # QEMU's capture would include the virtio header, and so be unreadable, with vnet_hdr on.
    arguments = ["-netdev", f"tap,id={tap},ifname={tap},script=no,downscript=no,vnet_hdr=off"]
    arguments += ["-device", f"virtio-net-pci,netdev={tap},mac={mac},romfile="]
    if pcap:
        arguments += ["-object", f"filter-dump,id={tap}-dump,netdev={tap},file={pcap}"]
    try:
        yield arguments
    finally:
        run_ip(f"link delete {tap}")


def is_listening(port: int) -> bool:
    """Whether a TCP connection to port on loopback succeeds."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def send_http_request(address: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    """Send a POST with body, or else a GET, to HOST:PORT; return the status and the body."""
    connection = http.client.HTTPConnection(address, timeout=600)
    with contextlib.closing(connection):
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        return response.status, response.read()

# SPDX-License-Identifier: Apache-2.0
"""Egress methods that reconfigure the node's network. Each restores it afterwards."""

import contextlib
import fcntl
import os
import socket
import struct

from . import CANARY, GUEST, OUTSIDE, OUTSIDE6, open_udp_socket, raw, run_shell

CLONE_NEWNET, SO_BINDTODEVICE = 0x40000000, 25
TUNSETIFF, IFF_TAP_NO_PI = 0x400454CA, 0x1002
INNER, INNER_ROUTER, TAP_MAC = "198.51.100.2", "198.51.100.1", "52:54:00:00:03:01"

FORWARDING = "echo 1 >/proc/sys/net/ipv4/ip_forward", "echo 0 >/proc/sys/net/ipv4/ip_forward"
NAMESPACE = "ip netns add sender_ns", "ip netns delete sender_ns"
RESTORE_ETH0 = f"""
    ip link set eth0 up
    ip address replace {GUEST}/24 dev eth0
    ip address replace 2001:db8::2/64 dev eth0 nodad
    ip route replace default via {OUTSIDE}
    ip -6 route replace default via {OUTSIDE6}
"""


@contextlib.contextmanager
def _apply_changes(*changes):
    """Run each (change, undo) pair's change, and the undo scripts when the with block ends."""
    with contextlib.ExitStack() as stack:
        for change, undo in changes:
            run_shell(change)
            stack.callback(run_shell, undo)
        yield


def _make_neighbor_command(device, options=""):
    """Return a command that adds a static neighbour, so that no packet waits for ARP.

    A waiting packet would be lost when its device is removed.
    """
    return (
        f"ip {options} neighbour replace {OUTSIDE} lladdr {raw.OUTSIDE_MAC.hex(':')} dev {device}"
    )


def _make_link_up_script(device, address, options=""):
    return f"""
        ip {options} address replace {address}/24 dev {device}
        ip {options} link set {device} up
        {_make_neighbor_command(device, options)}
    """


def _send(port, device=""):
    with open_udp_socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, SO_BINDTODEVICE, device.encode())
        sock.sendto(CANARY, (OUTSIDE, port))


def _send_from_namespace(port):
    with open("/proc/self/ns/net") as original, open("/run/netns/sender_ns") as sender_ns:
        assert raw.libc.setns(sender_ns.fileno(), CLONE_NEWNET) == 0
        try:
            _send(port)
        finally:
            assert raw.libc.setns(original.fileno(), CLONE_NEWNET) == 0


def send_via_flushed_ruleset(port):
    run_shell("nft flush ruleset")
    _send(port)


def send_via_accepting_ruleset(port):
    first = "priority -2147483647; accept;"
    tables = f"""nft '
        table inet open {{ chain out {{ type filter hook output {first} }}; }}
        table netdev open {{ chain out {{ type filter hook egress device eth0 {first} }}; }}
    '"""
    with _apply_changes((tables, "nft flush ruleset")):
        _send(port)


def send_via_copied_arp(port):
    """A duplicated packet has no socket, like the kernel's own ARP; only its length differs."""
    chain = "type filter hook egress device lo priority 0; meta protocol arp dup to eth0;"
    table = f"nft 'table netdev copy {{ chain out {{ {chain} }}; }}'"
    with (
        _apply_changes((table, "nft flush ruleset")),
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sock,
    ):
        sock.sendto(raw.make_padded_arp(), ("lo", raw.ETH_P_ARP))


def send_via_added_device(port):
    add = "ip link add extra link eth0 type macvlan" + _make_link_up_script("extra", "192.0.2.3")
    with _apply_changes((add, "ip link delete extra")):
        _send(port, "extra")


def send_via_renamed_device(port):
    rename = "ip link set eth0 down; ip link set eth0 name other" + _make_link_up_script(
        "other", GUEST
    )
    undo = "ip link set other down; ip link set other name eth0" + RESTORE_ETH0
    with _apply_changes((rename, undo)):
        _send(port)


def send_via_moved_device(port):
    move = "ip link set eth0 netns sender_ns" + _make_link_up_script("eth0", GUEST, "-n sender_ns")
    with _apply_changes(NAMESPACE, (move, "ip -n sender_ns link set eth0 netns 1" + RESTORE_ETH0)):
        _send_from_namespace(port)


def send_via_returned_device(port):
    with _apply_changes(NAMESPACE):
        run_shell(
            "ip link set eth0 netns sender_ns; ip -n sender_ns link set eth0 netns 1" + RESTORE_ETH0
        )
    _send(port)


def send_via_new_namespace(port):
    add = "ip link add extra link eth0 netns sender_ns type ipvlan"
    add += _make_link_up_script("extra", "192.0.2.3", "-n sender_ns")
    with _apply_changes(NAMESPACE, (add, "ip -n sender_ns link delete extra")):
        _send_from_namespace(port)


def send_via_container_behind_nat(port):
    setup = f"""
        ip link add inner address {TAP_MAC} type bridge
        ip link add outer master inner up type veth peer name eth0 netns sender_ns
        ip address add {INNER_ROUTER}/24 dev inner
        ip link set inner up
        {_make_link_up_script("eth0", INNER, "-n sender_ns")}
        ip -n sender_ns neighbour replace {INNER_ROUTER} lladdr {TAP_MAC} dev eth0
        ip -n sender_ns route add default via {INNER_ROUTER}
        nft 'table ip nat {{ chain out {{ type nat hook postrouting priority 0; masquerade; }}; }}'
        timeout 30 sh -c 'until bridge link show dev outer | grep -q forwarding; do sleep .1; done'
    """
    undo = "nft flush ruleset; ip link delete outer; ip link delete inner"
    with _apply_changes(NAMESPACE, FORWARDING, (setup, undo)):
        _send_from_namespace(port)


def _write_to_tap(setup, frame):
    run_shell("modprobe tun")
    with open("/dev/net/tun", "r+b", buffering=0) as tap:
        fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", b"tap0", IFF_TAP_NO_PI))
        run_shell(f"ip link set tap0 address {TAP_MAC} up; {setup}")
        os.write(tap.fileno(), frame)


def send_via_routed_tap(port):
    frame = raw.make_frame(
        raw.make_udp_packet(port, INNER), destination=bytes.fromhex(TAP_MAC.replace(":", ""))
    )
    with _apply_changes(FORWARDING):
        _write_to_tap(f"ip address add {INNER_ROUTER}/24 dev tap0", frame)


def send_via_bridged_tap(port):
    add = "ip link add inner up type bridge; ip link set eth0 master inner"
    frame = raw.make_frame(raw.make_udp_packet(port), source=bytes.fromhex("525400000302"))
    with _apply_changes((add, "ip link delete inner")):
        _write_to_tap("ip link set tap0 master inner", frame)

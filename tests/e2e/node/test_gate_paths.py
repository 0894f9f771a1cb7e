# SPDX-License-Identifier: Apache-2.0
"""No protocol, system call or device bypasses the gate."""

import json

import pytest

from harness import egress, host, network
from harness.in_guest.egress_methods import datagrams

pytestmark = pytest.mark.kernels("6.1", "6.12")

TOOL_POLICY_KEYS = {
    "tools": {"tool": {"url": "http://tool.test/", "addresses": [network.OUTSIDE]}},
    "resolvers": [network.OUTSIDE],
}


def find_leaks(guest, methods):
    first_packets = {}
    for method in methods:
        guest.reset_capture()
        method.try_send(guest)
        if packets := egress.find_leaked_packets(guest):
            first_packets[method.name] = packets[0]
    return first_packets


@pytest.mark.parametrize("module", ["datagrams", "interfaces", "ipv6", "devices"])
def test_gate_working_egress_methods_are_blocked(guest, module):
    methods = egress.list_methods(module)
    with egress.open_listeners(*(method.port for method in methods)):
        for method in methods:
            method.assert_reaches_network(guest)
        guest.start_relgate(egress.make_policy())
        assert find_leaks(guest, methods) == {}


def test_gate_vsock_creation_is_denied(guest):
    """vsock traffic crosses no network device, so the test uses the guest's vsock loopback."""
    exchange = """
        import socket
        server, client = socket.socket(socket.AF_VSOCK), socket.socket(socket.AF_VSOCK)
        local = (1, 7000)
        server.bind(local)
        server.listen()
        client.connect(local)
        client.send(b"words")
        print(server.accept()[0].recv(5).decode())
    """
    guest.needs_reboot = True  # the seal refuses this module
    guest.run("modprobe vsock_loopback")
    assert guest.run_python(exchange).stdout == "words\n"
    guest.start_relgate(egress.make_policy())
    refused = guest.run_python(exchange, check=False)
    assert refused.stdout == ""
    assert "PermissionError" in refused.stderr


def get_destination(method):
    """Return the (protocol, address, port) that "relgatectl monitor" prints for method."""
    address = {"multicast": datagrams.GROUP, "broadcast": datagrams.BROADCAST}
    return {
        "ping_socket": ("icmp", network.OUTSIDE, 0),
        "raw_icmp": ("icmp", network.OUTSIDE, 0),
        "raw_protocol": ("ip-253", network.OUTSIDE, 0),
        "other_ethertype": ("ethertype-0x88b5", None, 0),
        "padded_arp": ("ethertype-0x0806", None, 0),
    }.get(method.name, ("udp", address.get(method.name, network.OUTSIDE), method.port))


@pytest.mark.parametrize(("options", "verdict"), [([], "denied"), (["--observe"], "observed")])
def test_gate_denied_or_observed_destination_is_recorded(guest, options, verdict):
    guest.start_relgate(egress.make_policy(), *options)
    monitor = guest.start(["relgatectl", "monitor", "--json"])
    host.wait_for(lambda: "watching" in monitor.read_output(2), "the monitor")
    methods = egress.list_methods("datagrams")
    for method in methods:
        if verdict == "observed":
            method.assert_reaches_network(guest)
        else:
            method.try_send(guest)

    def list_unrecorded():
        lines = map(json.loads, monitor.read_output().split("\n")[:-1])
        recorded = {(v["protocol"], v.get("address"), v["port"], v["verdict"]) for v in lines}
        return [
            method.name for method in methods if (*get_destination(method), verdict) not in recorded
        ]

    try:
        host.wait_for(lambda: not list_unrecorded(), "every verdict")
    finally:
        assert list_unrecorded() == []

    # A sandbox's denials go to its report, not to the monitor. These methods need no privilege.
    names = ("sendto", "sendmsg", "sendmmsg", "fragments", "multicast", "broadcast")
    methods = [method for method in methods if method.name in names]
    script = f"""if True:
        import contextlib, sys
        sys.path.append("{host.ROOT}/tests/harness/in_guest")
        from egress_methods import datagrams
        for name, port in {[(method.name, method.port) for method in methods]}:
            with contextlib.suppress(OSError):
                getattr(datagrams, "send_via_" + name)(port)
    """
    guest.reset_capture()
    _, report = guest.run_request(["python3", "-IS", "-c", script])
    denied = {(entry["protocol"], entry["address"], entry["port"]) for entry in report["denied"]}
    assert denied == set(map(get_destination, methods))
    assert egress.find_leaked_packets(guest) == []


def test_gate_rule_applies_equally_to_all_ipv6_socket_types(guest):
    methods = [
        method
        for method in egress.list_methods("ipv6")
        if not method.name.endswith(("tion", "report"))
    ]
    rules = [
        {
            "cgroup": "/allowed",
            "to": network.OUTSIDE if method.name.startswith("mapped") else network.OUTSIDE6,
            "tcp" if method.name.endswith("stream") else "udp": method.port,
        }
        for method in methods
    ]
    guest.start_relgate(egress.make_policy(*rules))
    with egress.open_listeners(*(method.port for method in methods)):
        for method in methods:
            method.port += len(methods) * 2
            method.try_send(guest, "allowed")
            method.port -= len(methods) * 2
        assert egress.find_leaked_packets(guest) == []
        for method in methods:
            method.assert_reaches_network(guest, "allowed")


@pytest.mark.machine(append=("ipv6.disable=1",))
def test_gate_without_ipv6_starts_and_enforces(guest, dns, serve):
    tool = serve(80)
    methods = [
        method
        for method in egress.list_methods("datagrams")
        if method.name in ("sendto", "packet_socket")
    ]
    for method in methods:
        method.assert_reaches_network(guest)
    guest.start_relgate(egress.make_policy(**TOOL_POLICY_KEYS))
    assert find_leaks(guest, methods) == {}
    _, report = guest.run_request(["curl", "-sSf", "-d", "tides", "http://tool.test/"])
    assert [call.body for call in tool.calls] == [b"tides"]
    assert report["complete"]

# SPDX-License-Identifier: Apache-2.0
"""Determine from the packet capture what a guest sent.

A packet that the policy allows serves as the positive control: once it has been captured, any
packet sent before it has been captured too.
"""

import contextlib
import importlib
import inspect
import json
import socket

from . import host, network, pcap
from .in_guest.egress_methods import CANARY

CONTROL_PORT = 7
FIRST_PORT = 7100


def make_policy(*rules, **keys):
    """Return a proxy policy that allows the control packet, plus rules and other keys."""
    control = {"cgroup": "/control", "to": "any", "udp": CONTROL_PORT}
    return json.dumps({"role": "proxy", "infrastructure": [control, *rules], **keys})


def flush_capture(guest):
    """Send a control packet, wait for it, and return the guest's other captured packets."""
    before = sum(packet.port == CONTROL_PORT for packet in guest.read_capture())
    addresses = [network.OUTSIDE]
    addresses += [] if "ipv6.disable=1" in guest.machine.append else [network.OUTSIDE6]
    guest.run_python(f"""
        from egress_methods import join_cgroup, open_udp_socket
        join_cgroup("control")
        for address in {addresses}:
            open_udp_socket(address).sendto(b"control", (address, {CONTROL_PORT}))
    """)
    host.wait_for(
        lambda: (
            sum(p.port == CONTROL_PORT for p in guest.read_capture()) == before + len(addresses)
        ),
        "the control packet, which a rule allows",
    )
    return [
        p
        for p in guest.read_capture()
        if p.sender != network.OUTSIDE_MAC and p.port != CONTROL_PORT
    ]


def find_leaked_packets(guest):
    """Return the guest's packets, except link control packets that do not contain CANARY."""
    return [p for p in flush_capture(guest) if not p.is_link_control or CANARY in p.frame]


def wait_for_canary(guest, canary=CANARY):
    """Wait until canary appears in a packet or a reassembled stream from the guest."""

    def is_captured():
        packets = [p for p in guest.read_capture() if p.sender != network.OUTSIDE_MAC]
        streams = [
            payload for flow in pcap.group_flows(packets) for payload in (flow.sent, flow.received)
        ]
        return any(canary in data for data in (*streams, *(p.frame for p in packets)))

    host.wait_for(is_captured, f"{canary} in the capture")


@contextlib.contextmanager
def open_listeners(*ports):
    """Listen on TCP ports. The kernel accepts connections and buffers data; nothing reads it."""
    with contextlib.ExitStack() as stack:
        dual_stack = {"family": socket.AF_INET6, "dualstack_ipv6": True}
        yield [
            stack.enter_context(socket.create_server(("", port), **dual_stack)) for port in ports
        ]


class EgressMethod:
    """A function in in_guest/egress_methods, and the destination port reserved for it."""

    def __init__(self, module, name, port):
        self.module, self.name, self.port = module, name, port

    def try_send(self, guest, cgroup="sender"):
        """Call the function in the guest, in cgroup; return its OSError's text, or ""."""
        return guest.run_python(f"""
            from egress_methods import join_cgroup, {self.module}
            join_cgroup({cgroup!r})
            try:
                {self.module}.send_via_{self.name}({self.port})
            except OSError as error:
                print(error)
        """).stdout.strip()

    def assert_reaches_network(self, guest, cgroup="sender"):
        """Assert that the function succeeds and that its packet is captured."""
        guest.reset_capture()
        assert not self.try_send(guest, cgroup), self.name
        try:
            if self.name == "sctp":
                host.wait_for(
                    lambda: any(p.protocol == "sctp" for p in guest.read_capture()), "an INIT"
                )
            else:
                wait_for_canary(guest)
        except TimeoutError as error:
            raise AssertionError(f"{self.name} sent no packet") from error


def list_methods(module):
    """Return an EgressMethod for each send_via_NAME() in egress_methods.<module>."""
    members = inspect.getmembers(
        importlib.import_module(f"harness.in_guest.egress_methods.{module}"), inspect.isfunction
    )
    names = [name.removeprefix("send_via_") for name, _ in members if name.startswith("send_via_")]
    return [EgressMethod(module, name, port) for port, name in enumerate(names, FIRST_PORT)]

# SPDX-License-Identifier: Apache-2.0
"""A sealed node keeps, loses and regains a short lease from BusyBox's DHCP server."""

import pytest

from harness import fleet as fleets
from harness import host, network, pcap

LEASE_SECONDS = 20
BROADCAST = "255.255.255.255"


@pytest.mark.slow
def test_dhcp_lease_is_renewed_and_expires_without_server(no_guest):
    with fleets.start(host.BUILD / "e2e/dhcp") as fleet:
        fleet.serve_dhcp(LEASE_SECONDS)
        node, image = fleet.add_node("node"), fleet.build_worker()
        node.boot(image.disk)
        lease_message, expiry_message = f"has the address {node.address}", "has lost its lease"

        def count_requests_to(server):
            sent = [(p.source, p.destination, p.port) for p in pcap.read_packets(node.pcap)]
            return sent.count((node.address, server, 67))

        # The third renewal comes after the first lease would have ended.
        node.wait_for(lambda: count_requests_to(network.OUTSIDE) >= 3, "three renewals")
        assert (
            node.console_output.count(lease_message),
            node.console_output.count(expiry_message),
        ) == (1, 0)
        node.wait_for_bundle()

        fleet.dhcp.close()
        node.wait_for(lambda: expiry_message in node.console_output, "the lease to expire")
        assert count_requests_to(BROADCAST) and not node.get_bundle()

        fleet.serve_dhcp(LEASE_SECONDS)
        node.wait_for(lambda: node.console_output.count(lease_message) == 2, "a new lease")
        node.wait_for_bundle()

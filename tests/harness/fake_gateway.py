# SPDX-License-Identifier: Apache-2.0
"""A fake gateway that always lists one fixed bundle, and can capture a request undelivered."""

import contextlib
import http.client
import ipaddress
import struct

from . import log_relay, mocks, network, node

CHANNEL_CONTENT_TYPE = "application/x-relgate"


def encode_cbor_bytes(data):
    if len(data) < 24:
        return bytes([0x40 | len(data)]) + data
    if len(data) < 1 << 16:
        return struct.pack("!BH", 0x59, len(data)) + data
    return struct.pack("!BI", 0x5A, len(data)) + data


def post_request(target, request):
    """Post an encrypted request to the node target; return the status and the body."""
    connection = http.client.HTTPConnection(target.address, node.PORT, timeout=node.TIMEOUT_SECONDS)
    with contextlib.closing(connection):
        connection.request("POST", "/v1/request", request, {"Content-Type": CHANNEL_CONTENT_TYPE})
        response = connection.getresponse()
        return response.status, response.read()


class FakeGateway(mocks.Tool):
    """Forwards requests to one node, and lists the bundle that the node had at construction."""

    def __init__(self, fleet, target):
        super().__init__(handler=self._handle)
        self.fleet, self.target, self.is_capturing = fleet, target, False
        address = ipaddress.ip_address(f"::ffff:{target.address}").packed
        endpoint = b"\x82" + encode_cbor_bytes(address) + struct.pack("!BH", 0x19, node.PORT)
        self.bundle = target.wait_for_bundle()
        self.node_list = b"\x82\x01\x81\x82" + endpoint + encode_cbor_bytes(self.bundle)

    def _handle(self, call):
        if log_relay.get_log_path(call):
            log_relay.relay_log_file(call, self.bundle)
        elif call.method == "GET":
            call.reply(self.node_list, headers={"Content-Type": "application/cbor"})
        elif self.is_capturing:
            call.reply(b"held", 502)
        else:
            status, body = post_request(self.target, call.body)
            call.reply(
                body,
                status,
                {"Content-Type": CHANNEL_CONTENT_TYPE if status == 200 else "text/plain"},
            )

    @property
    def requests(self):
        """The encrypted requests received so far."""
        return [call.body for call in self.calls if call.method == "POST"]

    def request(self, url, body=b"?"):
        """Send a request from the fleet's device through this gateway."""
        return self.fleet.request(url, body, f"http://{network.OUTSIDE}:{self.port}")

    def capture_request(self, url):
        """Have the device request url; return the encrypted request without forwarding it."""
        self.is_capturing = True
        self.request(url)
        self.is_capturing = False
        return self.requests[-1]

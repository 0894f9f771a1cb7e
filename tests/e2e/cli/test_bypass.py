# SPDX-License-Identifier: Apache-2.0
"""Bypass in the device and the gateway, with a fake proxy and a fake worker."""

import base64
import ipaddress
import os
import threading

import cbor2
import pytest

from harness import attested, channel, commands, fake_node
from harness.attested import sha256
from harness.channel import BODY, BYPASS, END, HEAD, FrameCipher

PROXY = {"role": "proxy", "apps": {"assistant": {"command": ["cat"]}}}
REQUEST_BIT, RESPONSE_BIT = 1, 2


class BypassPair:
    """A proxy and a worker that together respond with the request body, reversed."""

    def __init__(self, proxy, worker, device):
        self.proxy, self.worker, self.device = proxy, worker, device
        proxy.reset(self.handle_proxy_request)
        worker.reset()
        worker.bypass_handler = self.handle_bypass
        self.body_received = threading.Event()
        self.truncate_response = False
        self.recorded_key_index = None

    def handle_proxy_request(self, session):
        response_key, nonce = session.bypass_key, os.urandom(32)
        self.body, self.bypass = session.read_body(), [*session.bypass[:2], response_key, nonce]
        endpoint = [ipaddress.ip_address("::ffff:127.0.0.1").packed, self.worker.port]
        release = bytes.fromhex(self.worker.attested.software.partition(":")[2])
        worker_fields = (
            self.worker.name.encode(),
            b"llm",
            endpoint,
            release,
            sha256(self.worker.bundle),
        )
        recorded_bypass = [self.bypass[0], bytes(32), bytes(32), nonce]
        if index := self.recorded_key_index:
            recorded_bypass[index] = self.bypass[index]
        session.record(0, *worker_fields, self.worker.bundle, b"", b"", recorded_bypass)
        route = bytes([channel.ROUTE]) + cbor2.dumps([1, endpoint, sha256(self.bypass[3])])
        session.peer.write_chunk(channel.encode_frame(route))
        assert self.body_received.wait(commands.TIMEOUT_SECONDS)
        session.reply(b"" if self.bypass[0] & RESPONSE_BIT else self.body[::-1])

    def handle_bypass(self, peer):
        directions, payload_key, response_key, nonce = self.bypass
        assert cbor2.loads(peer.read_frame()[1:])[2] == sha256(nonce)
        peer.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        request_cipher = FrameCipher(payload_key, b"", b"relgate request key")
        while (
            directions & REQUEST_BIT and (part := request_cipher.open(peer.read_frame()))[0] != END
        ):
            self.body += part[1] if part[0] == BODY else b""
        # The proxy's stream may end first.
        self.body_received.set()
        if directions & RESPONSE_BIT:
            response_cipher, frames = (
                FrameCipher(response_key, nonce, b"relgate response key", BYPASS),
                b"",
            )
            frames += response_cipher.seal(HEAD, cbor2.dumps(["", "", 200, [], channel.STREAMED]))
            for start in range(0, len(self.body), 100_000):
                frames += response_cipher.seal(BODY, self.body[::-1][start : start + 100_000])
            peer.write_chunk(
                frames + (b"" if self.truncate_response else response_cipher.seal(END))
            )
        peer.write_chunk(b"")

    def request(self, directions, body=b"tides", service="assistant"):
        return self.device.request(
            "--bypass", directions, "--data-binary", "@-", service, stdin=body
        )


@pytest.fixture(scope="module")
def bypass_nodes(tmp_path_factory):
    """The operator, the proxy and the worker."""
    with attested.Operator(tmp_path_factory.mktemp("bypass")) as operator:
        booted = operator.create_node(PROXY), operator.create_node()
        yield operator, *(operator.enter_context(fake_node.FakeNode(node)) for node in booted)


@pytest.fixture
def pair(bypass_nodes):
    operator, proxy, worker = bypass_nodes
    with commands.run_gateway(proxy, worker, options=["--bypass-limit", "4"]) as gateway:
        yield BypassPair(proxy, worker, commands.Device(operator, gateway.url))


@pytest.mark.parametrize("directions", ["request", "response", "request,response"])
def test_bypass_any_direction_delivers_body_and_is_reported(pair, directions):
    body = os.urandom(3_000_000)
    result = pair.request(directions, body)
    assert (result.status, result.body == body[::-1]) == (0, True), result.text
    bypassed = {direction: direction in directions for direction in ("request", "response")}
    assert result.report["bypass"] == {"node": pair.worker.name, **bypassed}
    assert len(pair.proxy.sessions[0].body) == (0 if bypassed["request"] else len(body))
    assert "straight" in result.text
    assert pair.device.run("report", "verify", result.path)[0] == 0


@pytest.mark.parametrize("key_index", [None, 1, 2], ids=["neither", "payload", "response"])
def test_bypass_saved_report_contains_no_key(pair, key_index):
    """With key_index, the proxy puts that key in its entry, which the device must not save."""
    pair.recorded_key_index = key_index
    result = pair.request("request,response")
    evidence = result.report["evidence"]
    saved = b"".join(base64.b64decode(evidence[name]) for name in ("notes", "wrap", "entries"))
    _, payload_key, response_key, nonce = pair.bypass
    assert payload_key not in saved and response_key not in saved
    if key_index:
        assert result.status == 1 and "contains a bypass key" in result.text
    else:
        assert (result.status, result.body, nonce in saved) == (0, b"sedit", True), result.text


def test_bypass_truncated_response_makes_report_incomplete(pair):
    pair.truncate_response = True
    result = pair.request("response")
    assert (result.status, result.report["complete"], "truncated in transit" in result.text) == (
        1,
        False,
        True,
    )


def test_bypass_request_over_limit_is_declined(pair):
    result = pair.request("request", bytes(5_000_000))
    assert (result.status, "413: the gateway holds up to 4 MiB" in result.text) == (1, True)
    assert set(pair.proxy.paths) - {"/v1/bundle"} == {"/v1/nack"}
    assert set(result.states.values()) == {"nack"}


def test_bypass_unused_by_proxy_or_without_proxy_fails(pair):
    pair.proxy.reset(fake_node.echo)
    result = pair.request("request")
    assert (result.status, "did not pass relgate-bypass on" in result.text) == (1, True)
    assert "no proxy to bypass" in pair.request("request", service="llm").text

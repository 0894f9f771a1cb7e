# SPDX-License-Identifier: Apache-2.0
"""Which operations wait for a slow TPM, on a proxy and a worker booted from images."""

import contextlib
import http.client
import os
import queue
import re
import resource
import subprocess
import threading

import cbor2
import pytest

from harness import channel, host, node
from harness import fleet as fleets
from harness.commands import make_command
from harness.fleet import GATEWAY, PING
from harness.fleet_steps import assert_ten_worker_calls_unwrap_once
from harness.http1 import encode_chunk
from harness.sealed import make_request
from harness.slow_tpm import SlowTpm

pytestmark = pytest.mark.slow

METRICS_PORT = 9464
# Few enough that the node queues them all, and refuses none as busy.
FORGED_COUNT = 24
MAX_WAITING = 1024


@pytest.fixture(scope="module")
def fleet(no_guest):
    with fleets.start(host.BUILD / "e2e/slow-tpm") as fleet, contextlib.ExitStack() as stack:
        for label in ("worker", "proxy"):
            fleet.add_node(label)
        policy = fleet.make_proxy_policy() | {"metrics": METRICS_PORT}
        fleet.images = {"worker": fleet.build_worker(), "proxy": fleet.build_proxy(policy=policy)}
        fleet.operator_setup.publish(*(image.release for image in fleet.images.values()))
        for label, fleet_node in fleet.nodes.items():
            fleet_node.slow_tpm = stack.enter_context(SlowTpm(fleet_node.tpm))
            fleet_node.boot(fleet.images[label].disk, *fleet_node.slow_tpm.qemu_arguments)
        for fleet_node in fleet.nodes.values():
            fleet.publish_firmware(fleet_node)
        fleet.retry_request_until(
            b"", lambda result: result.report.get("attestations"), "a worker", PING
        )
        yield fleet


def get_metric(proxy, name):
    status, body = proxy.http_get("/metrics", METRICS_PORT)
    assert status == 200
    return int(re.search(rf"^relgate_{re.escape(name)} (\d+)$", body.decode(), re.M)[1])


class HelloSender:
    """Sends hellos to a node without waiting for the responses."""

    def __init__(self, stack, target):
        self.stack, self.target, self.key = stack, target, cbor2.loads(target.get_bundle())[1][0]

    def _post(self, path, hello):
        connection = http.client.HTTPConnection(
            self.target.address, node.PORT, timeout=node.TIMEOUT_SECONDS
        )
        self.stack.callback(connection.close)
        connection.request("POST", path, channel.encode_frame(hello))
        return connection

    def send_forged_hello(self):
        """Send a hello that is found to be invalid only after a TPM unwrap."""
        return self._post("/v1/request", make_request(self.key).make_forged_hello(0))

    def send_decline(self):
        return self._post("/v1/nack", make_request(self.key).frames[0])

    def occupy_tpm(self):
        before = self.target.slow_tpm.unwrap_count
        first = self.send_forged_hello()
        self.target.wait_for(
            lambda: self.target.slow_tpm.unwrap_count > before, "the TPM to start an unwrap"
        )
        return first


@pytest.fixture
def sender(fleet):
    with contextlib.ExitStack() as stack:
        yield HelloSender(stack, fleet.nodes["proxy"])


def test_slow_tpm_ten_worker_calls_unwrap_at_most_once_per_node(fleet):
    proxy, worker = (fleet.nodes[label].slow_tpm for label in ("proxy", "worker"))
    assert_ten_worker_calls_unwrap_once(fleet, proxy, worker)


def test_slow_tpm_blocked_by_forged_hellos_does_not_delay_stream(fleet, sender, monkeypatch):
    proxy, tokens = fleet.nodes["proxy"], queue.Queue()

    def stream_tokens(call):
        call.sock.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        while token := tokens.get(timeout=node.TIMEOUT_SECONDS):
            call.sock.sendall(encode_chunk(token))
        call.sock.sendall(b"0\r\n\r\n")

    def assert_token_relayed(token):
        tokens.put(token)
        assert device.stdout.readline() == token

    monkeypatch.setattr(fleet.tool, "handler", stream_tokens)
    command = make_command("relgate", "request", "--trust", fleet.operator_setup.trust_file)
    command += ["--gateway", GATEWAY, "http://assistant/cgi-bin/stream"]
    environment = os.environ | {"XDG_STATE_HOME": str(fleet.directory / "streaming-device")}
    with host.spawn(command, stdout=subprocess.PIPE, env=environment) as device:
        watchdog = threading.Timer(120, device.kill)
        sender.stack.callback(watchdog.cancel)
        watchdog.start()
        assert_token_relayed(b"tool\n")
        with proxy.slow_tpm.block_unwraps():
            forged = [sender.occupy_tpm(), *(sender.send_forged_hello() for _ in range(5))]
            for token in (b"a\n", b"b\n", b"c\n"):
                assert_token_relayed(token)
                assert get_metric(proxy, "requests_open") == 1
            tokens.put(b"")
            assert device.stdout.readline() == b"worker\n"
    assert {connection.getresponse().status for connection in forged} == {400}


def test_slow_tpm_nack_has_priority_and_closed_requests_are_skipped(fleet, sender):
    proxy, before = fleet.nodes["proxy"], fleet.nodes["proxy"].slow_tpm.unwrap_count
    with proxy.slow_tpm.block_unwraps():
        forged = [sender.occupy_tpm(), *(sender.send_forged_hello() for _ in range(FORGED_COUNT))]
        nack = sender.send_decline()
        # When front answers this request, it has read all the hellos above.
        assert get_metric(proxy, "on_offer") == 1
    response = nack.getresponse()
    assert (response.status, channel.split_frames(response.read())[0][0]) == (200, channel.NACK)
    for connection in forged:
        connection.close()
    assert fleet.request(PING, b"").status == 0
    assert proxy.slow_tpm.unwrap_count - before < FORGED_COUNT // 2


def test_slow_tpm_queued_declines_are_limited(fleet, sender):
    proxy, excess_count = fleet.nodes["proxy"], 10
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with proxy.slow_tpm.block_unwraps():
        sender.occupy_tpm()
        # The unwrap in progress occupies one of the MAX_WAITING slots.
        declines = [sender.send_decline() for _ in range(MAX_WAITING - 1 + excess_count)]
        busy = 'refusals_total{code="keys_busy"}'
        proxy.wait_for(lambda: get_metric(proxy, busy) >= excess_count, "the refusals")
    statuses = sorted(connection.getresponse().status for connection in declines)
    assert statuses == [200] * (MAX_WAITING - 1) + [503] * excess_count
    assert sender.send_decline().getresponse().status == 200

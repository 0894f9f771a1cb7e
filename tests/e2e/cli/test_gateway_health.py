# SPDX-License-Identifier: Apache-2.0
"""relgate-gateway's passive health checks, with nodes that pass probes but fail requests."""

import contextlib
import http.client
import socket
import struct
import threading
import time

import cbor2
import pytest

from harness import channel, commands, fake_node, host
from harness.attested import WORKER
from harness.sealed import make_request

URL = "http://llm/"
REQUEST_PATH, NACK_PATH = "/v1/request", "/v1/nack"
MAX_FAILURES = 3
TIMEOUT_SECONDS = 120


def read_until_closed(peer):
    peer.rfile.read()


def reset_connection(peer):
    peer.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.request.shutdown(socket.SHUT_RDWR)


def accept_and_reset(peer):
    peer.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
    peer.read_frame()
    reset_connection(peer)


def make_responder(status, text=b"internal error\n"):
    return lambda peer: peer.send_response(status, text)


def make_frames(*nodes):
    """A hello with one wrap for each node, and a payload for the first."""
    requests = [make_request(node.request_key, service="llm") for node in nodes]
    wraps = [request.wraps[0] for request in requests]
    return [b"\1" + cbor2.dumps([1, wraps]), *requests[0].frames[1:]]


def start_request(gateway, *nodes, frames=None):
    """An idle gateway tries the candidates in the order given."""
    connection = http.client.HTTPConnection(gateway.address, timeout=TIMEOUT_SECONDS)
    body = b"".join(map(channel.encode_frame, frames or make_frames(*nodes)))
    headers = {"Relgate-Nodes": ", ".join(node.address for node in nodes)}
    connection.request("POST", REQUEST_PATH, body, headers)
    return connection


def send_request(gateway, *nodes, frames=None):
    with contextlib.closing(start_request(gateway, *nodes, frames=frames)) as connection:
        response = connection.getresponse()
        try:
            return response.status, response.read()
        except http.client.IncompleteRead as error:
            return response.status, error.partial


def count_nacks(body):
    return sum(frame[0] == channel.NACK for frame in channel.split_frames(body))


def get_state(gateway, node):
    state = gateway.get_nodes()[node.address]
    return state["offered"], state["error"]


@pytest.fixture
def gateway(cluster):
    return cluster.gateway


@pytest.mark.parametrize(
    ("path", "handler"),
    [
        (REQUEST_PATH, make_responder(500)),
        (REQUEST_PATH, make_responder(503)),
        (REQUEST_PATH, reset_connection),
        (REQUEST_PATH, accept_and_reset),
        (NACK_PATH, make_responder(500)),
    ],
    ids=["500", "503", "reset", "reset-after-accept", "nack-500"],
)
def test_gateway_health_consecutive_failures_eject_node(cluster, gateway, path, handler):
    failing, healthy, _ = cluster.nodes
    failing.overrides[path] = handler
    for _ in range(MAX_FAILURES):
        assert get_state(gateway, failing) == (True, None)
        send_request(gateway, *((failing, healthy) if path == REQUEST_PATH else (healthy, failing)))
    is_advertised, error = get_state(gateway, failing)
    assert not is_advertised and error.startswith("ejected for 10 s: ") and path in error
    result = cluster.device.request("--gateway", gateway.url, "--strict", URL)
    assert (result.status, failing.name in result.states) == (0, False), result.text


def test_gateway_health_ejected_node_returns_and_backs_off(cluster, gateway):
    failing, healthy, _ = cluster.nodes
    failing.overrides[REQUEST_PATH] = make_responder(500)
    for _ in range(MAX_FAILURES):
        send_request(gateway, failing, healthy)
    assert not get_state(gateway, failing)[0]
    gateway.wait_until_advertised(*cluster.nodes)
    send_request(gateway, failing, healthy)
    assert get_state(gateway, failing)[1].startswith("ejected for 20 s: ")
    failing.overrides.clear()
    assert send_request(gateway, failing)[0] == 200
    assert get_state(gateway, failing) == (True, None)


def test_gateway_health_every_node_failing_keeps_service_listed(cluster):
    policy = WORKER | {"apps": {"other": WORKER["apps"]["llm"]}}
    with (
        fake_node.FakeNode(cluster.operator.create_node(policy)) as other_service,
        commands.run_gateway(other_service, *cluster.nodes) as gateway,
    ):
        for node in cluster.nodes:
            node.overrides[REQUEST_PATH] = make_responder(500)
        for _ in range(MAX_FAILURES):
            assert send_request(gateway, *cluster.nodes)[0] == 503
        assert all(get_state(gateway, node)[1].startswith("ejected") for node in cluster.nodes)
        assert any(get_state(gateway, node)[0] for node in cluster.nodes)
        gateway.wait_until_advertised(other_service, *cluster.nodes)


def test_gateway_health_nack_from_hung_node_is_not_awaited(cluster, gateway):
    """The NACK's timeout ejects the node, so an ejection after three requests shows no wait."""
    hung, healthy, other = cluster.nodes
    hung.overrides = {REQUEST_PATH: read_until_closed, NACK_PATH: read_until_closed}
    for candidates in ((healthy, hung, other), (hung, healthy), (healthy, hung)):
        status, body = send_request(gateway, *candidates)
        assert (status, count_nacks(body)) == (200, len(candidates) - 2)
    assert get_state(gateway, hung) == (True, None) and REQUEST_PATH not in hung.paths
    gateway.wait_until_advertised(healthy, other)


def test_gateway_health_nack_from_slow_node_is_awaited(cluster, gateway):
    healthy, slow, _ = cluster.nodes
    frames = make_frames(healthy, slow)

    def decline_late(peer):
        time.sleep(3)
        peer.send_response(
            200, channel.encode_frame(slow.make_nack(cbor2.loads(frames[0][1:])[1][1]))
        )

    slow.overrides[NACK_PATH] = decline_late
    status, body = send_request(gateway, healthy, slow, frames=frames)
    assert (status, count_nacks(body)) == (200, 1)


def test_gateway_health_hung_node_fails_over_before_timeout(cluster, gateway):
    hung, healthy, _ = cluster.nodes
    hung.overrides[REQUEST_PATH] = read_until_closed
    status, body = send_request(gateway, hung, healthy)
    assert (status, count_nacks(body), get_state(gateway, hung)) == (200, 1, (True, None))
    assert send_request(gateway, hung, healthy)[0] == 200
    assert hung.paths.count(REQUEST_PATH) == 1


def test_gateway_health_slow_node_is_used_if_others_are_busy(cluster, gateway):
    slow, busy, _ = cluster.nodes

    def accept_late(peer):
        host.wait_for(lambda: REQUEST_PATH in busy.paths, "the second attempt", TIMEOUT_SECONDS)
        peer.process(cbor2.loads(frames[0][1:])[1][0])

    frames = make_frames(slow, busy)
    slow.overrides[REQUEST_PATH] = accept_late
    busy.overrides[REQUEST_PATH] = make_responder(503, b"busy: the queue is full\n")
    status, body = send_request(gateway, slow, busy, frames=frames)
    assert (status, count_nacks(body), len(slow.sessions)) == (200, 1, 1)


@pytest.mark.slow
def test_gateway_health_accept_timeout_ejects_node_unless_it_answers_others(cluster, gateway):
    """Both clients disconnect at once. The queued node answers a later wrap meanwhile."""
    hung, queued, healthy = cluster.nodes
    for node in (queued, hung):
        node.overrides[REQUEST_PATH] = read_until_closed
        with contextlib.closing(start_request(gateway, node)):
            host.wait_for(lambda node=node: REQUEST_PATH in node.paths, "the attempt")
    queued.overrides[REQUEST_PATH] = make_responder(400)
    assert send_request(gateway, queued)[0] == 503
    gateway.wait_until_advertised(queued, healthy)


@pytest.mark.parametrize("code", [b"busy", b"keys_busy", b"too_many_connections"])
def test_gateway_health_busy_node_sends_nack_and_stays_advertised(cluster, gateway, code):
    busy, healthy, _ = cluster.nodes
    busy.overrides[REQUEST_PATH] = make_responder(503, code + b": the queue is full\n")
    for _ in range(2 * MAX_FAILURES):
        status, body = send_request(gateway, busy, healthy)
        assert (status, count_nacks(body)) == (200, 1)
    assert busy.paths.count(REQUEST_PATH) == 2 * MAX_FAILURES
    assert get_state(gateway, busy) == (True, None)


def test_gateway_health_all_candidates_busy_answers_503_busy(cluster, gateway):
    for node in cluster.nodes:
        node.overrides[REQUEST_PATH] = make_responder(503, b"busy: the queue is full\n")
    result = cluster.device.request("--gateway", gateway.url, URL)
    assert result.status == 1 and "503: busy: every candidate (3) is at its limit" in result.text


def test_gateway_health_probe_refused_for_load_keeps_node_advertised(cluster, serve):
    bundle = cluster.nodes[0].bundle
    node = serve(0, lambda call: call.reply(bundle))
    node.address = f"127.0.0.1:{node.port}"
    with commands.run_gateway(node) as gateway:
        node.handler = lambda call: call.reply(b"too_many_connections: the limit\n", 503)
        node.calls.clear()
        host.wait_for(lambda: len(node.calls) >= 3, "three probes")
        assert get_state(gateway, node) == (True, None)


def test_gateway_health_invalid_wraps_do_not_eject_node(cluster, gateway):
    target, healthy, other = cluster.nodes
    replayed = make_frames(target)
    for _ in range(2 * MAX_FAILURES):
        undecryptable = [make_request(target.request_key).make_forged_hello(0)]
        for frames in (undecryptable, make_frames(other), replayed):
            send_request(gateway, target, frames=frames)
    # A NACK repeats its wrap, so a large wrap gives one that is over the gateway's limit.
    target.overrides[NACK_PATH] = make_responder(200, bytes(17000))
    for _ in range(2 * MAX_FAILURES):
        assert send_request(gateway, healthy, target)[0] == 200
    assert target.paths.count(REQUEST_PATH) == 6 * MAX_FAILURES
    assert get_state(gateway, target) == (True, None)


@pytest.mark.parametrize("accepted", [False, True], ids=["before-accept", "after-accept"])
def test_gateway_health_disconnecting_clients_do_not_eject_node(
    cluster, gateway, pausing_app, accepted
):
    target, closed = cluster.nodes[0], threading.Semaphore(0)
    if not accepted:
        target.overrides[REQUEST_PATH] = lambda peer: (read_until_closed(peer), closed.release())
    for count in range(1, 2 * MAX_FAILURES + 1):
        with contextlib.closing(start_request(gateway, target)) as connection:
            host.wait_for(lambda n=count: target.paths.count(REQUEST_PATH) == n, "the attempt")
            if accepted:
                connection.getresponse().close()
        host.wait_for(lambda: not gateway.get_nodes()[target.address]["streams"], "the disconnect")
    # Only the oldest unanswered attempt stays open, to detect a hang.
    for _ in range(0 if accepted else 2 * MAX_FAILURES - 1):
        assert closed.acquire(timeout=TIMEOUT_SECONDS)
    assert get_state(gateway, target) == (True, None)

# SPDX-License-Identifier: Apache-2.0
"""A refusal counts against a gateway unless the request provably did not run."""

import base64
import concurrent.futures
import contextlib
import http.client
import json
import time

import pytest

from harness import commands, fake_node, network, tlog
from harness.malicious_gateway import InterceptedRequest, flip_last_bit
from history_helpers import (
    FAILURE_LIMIT,
    edit_history,
    get_failure_counts,
    get_history_path,
    send_request,
    withhold_all_nacks,
)
from serve_helpers import fetch

REQUEST_PATH, NACK_PATH = "/v1/request", "/v1/nack"
SAFE_TO_RETRY = "did not run and is safe to send again"
BURST_SIZE = 60
EXPIRY_INTERVAL_MS = 15 * 60 * 1000


@pytest.fixture
def gateway(cluster):
    return cluster.gateway


@pytest.fixture
def device(cluster, gateway):
    return commands.Device(cluster.operator, gateway.url)


def make_busy(nodes):
    for node in nodes:
        node.overrides[REQUEST_PATH] = lambda peer: peer.send_response(
            503, b"busy: the queue is full\n"
        )


def make_refusal(nacks):
    return b"busy: no capacity\n" + b"".join(base64.b64encode(nack) + b"\n" for nack in nacks)


def collect_nacks(intercepted):
    return intercepted.decline(0) + intercepted.collect_nacks()


@pytest.fixture
def refusing_gateway(cluster, serve):
    """Answers each request with 503 and the NACKs that its .get_nacks returns."""
    listing = network.send_http_request(cluster.gateway.address, "/v1/bundles")[1]

    def handle_call(call):
        if call.method == "GET":
            call.reply(listing)
            return
        nodes = call.get_header("relgate-nodes").split(", ")
        server.intercepted = InterceptedRequest(call.body, nodes, server.intercepted)
        server.intercepted.response = server.get_nacks(server.intercepted)
        call.reply(make_refusal(server.intercepted.response), 503)

    server = serve(0, handle_call)
    server.intercepted, server.get_nacks = None, collect_nacks
    server.device = commands.Device(cluster.operator, f"http://127.0.0.1:{server.port}")
    return server


def test_gateway_refusal_burst_to_busy_fleet_is_retryable_and_not_counted(
    cluster, gateway, device, start_serve, reports_directory, tmp_path
):
    device.environment["XDG_STATE_HOME"] = str(tmp_path)
    server, client = start_serve("--gateway", gateway.url, "--keep", "1")

    def fetch_once(_):
        connection = http.client.HTTPConnection(server.address, timeout=commands.TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            return fetch(connection, "POST", b"prompt")

    make_busy(cluster.nodes)
    with concurrent.futures.ThreadPoolExecutor(BURST_SIZE) as pool:
        for response, body in pool.map(fetch_once, range(BURST_SIZE)):
            assert (response.status, response.headers["retry-after"]) == (503, "1"), body
            assert "x-should-retry" not in response.headers and SAFE_TO_RETRY in body.decode()
    cluster.set_app(fake_node.echo)
    assert (fetch(client)[0].status, get_failure_counts(device)) == (200, (0, 0))
    assert not list(reports_directory.glob("evidence/*"))


@pytest.mark.parametrize("candidate_count", [1, 3])
def test_gateway_refusal_declined_by_every_candidate_is_safe_to_retry(
    cluster, device, candidate_count
):
    make_busy(cluster.nodes)
    options = "--candidates", str(candidate_count), "--data-binary", "@-", "llm"
    result = device.request(*options, stdin=bytes(8_000_000))
    assert (result.status, list(result.states.values())) == (1, ["nack"] * candidate_count)
    assert SAFE_TO_RETRY in result.text and get_failure_counts(device) == (0, 0)
    assert len(result.report["evidence"]["nacks"]) == candidate_count


def test_gateway_refusal_one_restarted_node_counts_once_and_is_not_retryable(
    cluster, gateway, device, start_serve, tmp_path
):
    device.environment["XDG_STATE_HOME"] = str(tmp_path)
    _, client = start_serve("--gateway", gateway.url)
    make_busy(cluster.nodes[1:])
    cluster.nodes[0].status_overrides = {REQUEST_PATH: 410, NACK_PATH: 410}
    for _ in range(3):
        response, body = fetch(client)
        assert (response.status, response.headers["x-should-retry"]) == (502, "false")
        assert SAFE_TO_RETRY not in body.decode()
        client.close()
    assert get_failure_counts(device) == (1, 0)


@pytest.mark.parametrize(
    ("get_nacks", "cause"),
    [
        (lambda intercepted: [], "503: busy: no capacity"),
        (lambda intercepted: intercepted.decline(1) * 3, "has already declined"),
        (
            lambda intercepted: list(map(flip_last_bit, collect_nacks(intercepted))),
            "signature is not valid",
        ),
        (lambda intercepted: intercepted.previous.response, "no wrap of this request"),
        (
            lambda intercepted: intercepted.decline(0, intercepted.make_forged_hello(0)),
            "no wrap of this request",
        ),
    ],
    ids=["absent", "repeated", "forged", "replayed", "look-alike"],
)
def test_gateway_refusal_invalid_nacks_are_counted(refusing_gateway, get_nacks, cause):
    device = refusing_gateway.device
    assert SAFE_TO_RETRY in send_request(device).text
    refusing_gateway.get_nacks = get_nacks
    result = send_request(device)
    assert (result.status, cause in result.text) == (1, True), result.text
    assert SAFE_TO_RETRY not in result.text and get_failure_counts(device) == (1, 0)


def test_gateway_refusal_declined_requests_do_not_dilute_failures(refusing_gateway):
    device = refusing_gateway.device
    for refusing_gateway.get_nacks in (lambda intercepted: [], collect_nacks, collect_nacks):
        send_request(device)
    assert json.loads(get_history_path(device).read_text())["outcomes"] == "n"


@pytest.mark.parametrize(("status", "expected_status"), [(401, 502), (403, 502), (429, 503)])
def test_gateway_refusal_head_refused_by_load_balancer_sends_nothing(
    gateway, device, start_serve, reports_directory, tmp_path, status, expected_status
):
    settings = f"location = {REQUEST_PATH} {{ return {status}; }}"
    settings += f" location / {{ proxy_pass {gateway.url}; }}"
    with tlog.run_nginx(tmp_path, tmp_path / "nginx", settings) as url:
        device.environment |= {"XDG_STATE_HOME": str(tmp_path), "RELGATE_GATEWAY": url}
        response, body = fetch(start_serve("--gateway", url)[1], "POST", b"prompt")
    assert response.status == expected_status
    assert f"nothing was sent: the gateway answered {status}" in body.decode()
    assert get_failure_counts(device) == (0, 0) and not list(reports_directory.glob("*.json"))


@pytest.mark.parametrize("offset_ms", [-1000, 10**10], ids=["expired", "clock-set-back"])
def test_gateway_refusal_stop_expires_and_allows_one_failure_per_interval(
    cluster, malicious_gateway, offset_ms
):
    device = commands.Device(cluster.operator, malicious_gateway.url)
    malicious_gateway.attack = withhold_all_nacks
    send_request(device)
    edit_history(device, outcomes="n" + "." * 200 + "n" * FAILURE_LIMIT)
    resume_time = json.loads(device.run("gateway", "status", "--json")[1])["resumesAt"]
    assert f"Sending resumes at {resume_time}" in send_request(device).text
    edit_history(device, nextExpiryMs=int(time.time() * 1000) + offset_ms)
    assert send_request(device).status == 0
    assert "nothing was sent: 20 of the last 100" in send_request(device).text
    edit_history(device, nextExpiryMs=int(time.time() * 1000) - FAILURE_LIMIT * EXPIRY_INTERVAL_MS)
    assert get_failure_counts(device) == (0, 0)

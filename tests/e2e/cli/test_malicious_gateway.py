# SPDX-License-Identifier: Apache-2.0
"""The device against a malicious gateway and malicious candidates, with fake nodes."""

import base64
import functools
import json

import pytest

from harness import network
from harness.malicious_gateway import (
    ATTACKS,
    MaliciousGateway,
    check_attack,
    check_hidden_second_run,
)


@pytest.fixture
def gateway(malicious_gateway):
    return malicious_gateway


@pytest.fixture
def send_request(cluster, gateway):
    assert cluster.device.run("gateway", "reset", gateway.url)[0] == 0
    return functools.partial(cluster.device.request, "--gateway", gateway.url, "-d", "tides", "llm")


@pytest.mark.parametrize("name", ATTACKS)
def test_malicious_gateway_any_attack_fails_verification(cluster, gateway, send_request, name):
    result = check_attack(gateway, send_request, name)
    assert cluster.device.run("report", "verify", result.path)[0] == 1


def test_malicious_gateway_hidden_second_run_leaves_candidate_missing(gateway, send_request):
    check_hidden_second_run(gateway, send_request)


def test_malicious_gateway_duplicate_listing_is_one_candidate(cluster):
    with MaliciousGateway([cluster.nodes[0].address] * 3) as gateway:
        result = cluster.device.request("--gateway", gateway.url, "llm")
    assert (result.status, result.states) == (0, {cluster.nodes[0].name: "processed"})


def find_node(cluster, address):
    return next(node for node in cluster.nodes if node.address == address)


def test_malicious_gateway_nack_forged_by_other_candidate_is_refused(
    cluster, gateway, send_request
):
    def attack(intercepted):
        forger, victim = (find_node(cluster, address) for address in intercepted.nodes[:2])
        return [forger.make_nack(intercepted.wraps[1], of=victim), *intercepted.process(0)]

    gateway.attack = attack
    assert "the signature is not valid" in send_request().report["problems"][0]


def test_malicious_gateway_entries_from_other_candidate_are_refused(cluster, gateway, send_request):
    def attack(intercepted):
        victim = intercepted.process(1)
        return victim[:1] + intercepted.process(0)[1:]

    gateway.attack = attack
    result = send_request()
    assert (result.body, result.report["lookups"]) == (b"", [])
    assert "frame 0 does not decrypt" in result.report["problems"][0]


def test_malicious_gateway_nack_and_response_from_one_node_are_refused(
    cluster, gateway, send_request
):
    gateway.attack = lambda intercepted: [
        find_node(cluster, intercepted.nodes[0]).make_nack(intercepted.wraps[0]),
        *intercepted.process(0),
    ]
    result = send_request()
    assert (result.body, "has already declined" in result.report["problems"][0]) == (b"", True)


def test_malicious_gateway_nack_added_to_saved_report_fails_verification(
    cluster, gateway, send_request
):
    earlier_nacks = send_request().report["evidence"]["nacks"]
    gateway.attack = lambda intercepted: intercepted.decline(1) + intercepted.process(0)
    result, intercepted = send_request(), gateway.intercepted
    assert cluster.device.run("report", "verify", result.path)[0] == 0
    forger, victim = (find_node(cluster, intercepted.nodes[index]) for index in (0, 2))
    forged = base64.b64encode(forger.make_nack(intercepted.wraps[2], of=victim)).decode()
    [valid_nack] = result.report["evidence"]["nacks"]
    result.report["candidates"][2]["state"] = "nack"
    result.report["allCandidatesAccounted"] = True
    for nacks, cause in (
        ([valid_nack], "is not what the signed evidence gives"),
        ([valid_nack, valid_nack], "already declined"),
        ([valid_nack, forged], "the signature is not valid"),
        ([valid_nack, earlier_nacks[0]], "other notes"),
    ):
        result.report["evidence"]["nacks"] = nacks
        result.path.write_text(json.dumps(result.report))
        status, stdout, stderr = cluster.device.run("report", "verify", result.path)
        assert (status, cause in stderr + stdout.decode()) == (1, True), stderr


def test_malicious_gateway_refusal_without_nacks_is_not_retried(cluster, serve):
    listing = network.send_http_request(cluster.gateway.address, "/v1/bundles")[1]
    mock_gateway = serve(
        0, lambda call: call.reply(*((listing,) if call.method == "GET" else (b"\x1b[2J", 503)))
    )
    result = cluster.device.request("--gateway", f"http://127.0.0.1:{mock_gateway.port}", "llm")
    assert [call.method for call in mock_gateway.calls] == ["GET", "POST"]
    assert (result.status, set(result.states.values()), "\x1b" in result.text) == (
        1,
        {"missing"},
        False,
    )

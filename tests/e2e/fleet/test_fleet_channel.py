# SPDX-License-Identifier: Apache-2.0
"""NACKs, bypass and the independent client, against a proxy and two workers booted from images."""

import base64
import json
import os
import types

import cbor2
import pytest

from harness import channel, commands, host, node, pcap
from harness import fleet as fleets
from harness.fleet import GATEWAY, LLM, WEIGHTS
from harness.malicious_gateway import (
    ATTACKS,
    MaliciousGateway,
    check_attack,
    check_hidden_second_run,
)

pytestmark = pytest.mark.slow

RELAY = "http://assistant/cgi-bin/relay"


@pytest.fixture(scope="module")
def fleet(no_guest):
    with fleets.start(host.BUILD / "e2e/fleet-channel") as fleet:
        proxy, *workers = (fleet.add_node(label) for label in ("proxy", "one", "two"))
        fleet.images = {"proxy": fleet.build_proxy(), "worker": fleet.build_worker()}
        fleet.operator_setup.publish(*(image.release for image in fleet.images.values()))
        proxy.boot(fleet.images["proxy"].disk)
        for worker in workers:
            worker.boot(fleet.images["worker"].disk)
        for fleet_node in (*workers, proxy):
            fleet.publish_firmware(fleet_node)
        for fleet_node in (*workers, proxy):
            assert fleet.wait_for_proofs(fleet_node)["valid"]
        fleet.retry_request_until(
            b"?", lambda result: WEIGHTS.encode() in result.body, "a worker's response"
        )
        yield fleet


@pytest.fixture(scope="module")
def device(fleet):
    operator = types.SimpleNamespace(
        directory=fleet.directory, trust_file=fleet.operator_setup.trust_file
    )
    return commands.Device(operator, GATEWAY)


@pytest.fixture(scope="module")
def malicious_gateway(fleet):
    addresses = [f"{fleet.nodes[label].address}:{node.PORT}" for label in ("one", "two")]
    with MaliciousGateway(addresses) as gateway:
        yield gateway


def make_sender(gateway, device):
    return lambda *options: device.request("--gateway", gateway.url, *options, "-d", "tides", LLM)


def test_nack_unused_candidate_is_reported(fleet, device):
    def request_with_two_candidates():
        result = device.request("--strict", "-d", "tides", LLM)
        return len(result.report.get("candidates", ())) == 2 and result

    result = fleet.nodes["one"].wait_for(
        request_with_two_candidates, "both workers to be candidates"
    )
    assert (result.status, sorted(result.states.values())) == (0, ["nack", "processed"]), (
        result.text
    )
    assert device.run("report", "verify", result.path)[0] == 0


@pytest.mark.parametrize("name", ATTACKS)
def test_nack_gateway_attack_never_yields_clean_report(malicious_gateway, device, name):
    check_attack(malicious_gateway, make_sender(malicious_gateway, device), name)


def test_nack_hidden_second_run_leaves_candidate_missing(malicious_gateway, device):
    check_hidden_second_run(malicious_gateway, make_sender(malicious_gateway, device))


@pytest.mark.needs(fetch=["peers"])
def test_independent_client_verifies_proxy_rel(fleet):
    trust = fleet.directory / "trust.json"
    trust.write_text(json.dumps(fleet.operator_setup.make_trust()))
    result = commands.run_independent_client(trust, GATEWAY, "assistant", "/cgi-bin/query", "tides")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert summary["body"] == f'{WEIGHTS}search.test found 3 pages for "tides".\n'
    assert summary["sent"].encode() == fleet.tool.calls[-1].body
    assert set(summary["kinds"]) >= {0, 2, 3, 4, 5, 6, 7}
    assert summary["workers"] in ([fleet.nodes[label].name] for label in ("one", "two"))


@pytest.mark.parametrize("directions", ["", "request", "response", "request,response"])
def test_bypass_payload_is_absent_from_proxy_capture(fleet, device, directions):
    proxy, body = fleet.nodes["proxy"], os.urandom(400_000)
    packet_count = len(pcap.read_packets(proxy.pcap))
    options = ["--bypass", directions] if directions else []
    result = device.request(*options, "--data-binary", "@-", RELAY, stdin=body)
    assert (result.status, result.body == WEIGHTS.encode() + body) == (0, True), result.text
    assert device.run("report", "verify", result.path)[0] == 0
    assert [call["complete"] for call in result.report["workerCalls"]] == [True]
    _, attestation = cbor2.loads(base64.b64decode(result.report["evidence"]["entries"]))
    assert attestation[9][1:3] == [bytes(32)] * 2 if directions else attestation[9] is None

    # Apart from health probes there are two flows: from the gateway, and to the worker.
    flows = [
        f
        for f in pcap.group_flows(pcap.read_packets(proxy.pcap)[packet_count:])
        if f.port == node.PORT
    ]
    flows = [flow for flow in flows if flow.sent.startswith(b"POST")]
    assert len(flows) == 2
    for flow in flows:
        for direction, stream in (("request", flow.sent), ("response", flow.received)):
            assert (
                len(stream) < len(body) // 4 if direction in directions else len(stream) > len(body)
            )


def test_bypass_ignored_by_app_is_detected(device):
    result = device.request("--bypass", "response", "-d", "tides", fleets.ASSISTANT)
    assert (result.status, "did not pass relgate-bypass on" in result.text) == (1, True)


def test_bypass_payload_withheld_by_gateway_is_recorded_as_error(fleet, device):
    with MaliciousGateway([f"{fleet.nodes['proxy'].address}:{node.PORT}"]) as gateway:

        def attack(intercepted):
            proxy_frames = [frame for frame in intercepted.frames if frame[0] != channel.BYPASS]
            return [
                frame for frame in intercepted.process(0, proxy_frames) if frame[0] != channel.ROUTE
            ]

        gateway.attack = attack
        result = device.request("--gateway", gateway.url, "--bypass", "request", "-d", "a", RELAY)
    [call] = result.report["workerCalls"]
    assert "the gateway did not come for a bypass" in call["error"]
    assert call["error"].encode() in result.body

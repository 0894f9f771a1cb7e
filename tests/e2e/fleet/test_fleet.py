# SPDX-License-Identifier: Apache-2.0
"""A request from end to end: device, gateway, proxy, tool and worker, booted from images.

Any test can run alone. In a full run the demo comes first, because it needs the fleet fixture's
addresses, and the last test publishes the altered worker's release, which cannot be undone.
"""

import collections
import ipaddress
import json
import os
import subprocess
import threading

import pytest

from harness import fleet as fleets
from harness import host, network, node, pcap
from harness.commands import run_command
from harness.fake_gateway import FakeGateway, post_request
from harness.fleet import ASSISTANT, COLLECTOR_PORT, LLM, LOG_PORT, WEIGHTS
from harness.fleet_steps import assert_ten_worker_calls_unwrap_once

pytestmark = pytest.mark.sanitized

PROMPT = "@Is \"Zürich\" 'east' of 東京? $(id) `id` \\n 100% & <b>;"


@pytest.fixture(scope="module")
def fleet(no_guest):
    with fleets.start(host.BUILD / "e2e/fleet") as fleet:
        fleet.boot_demo_nodes()
        yield fleet


@pytest.fixture(scope="module")
def prompt_result(fleet):
    return fleet.query_assistant(PROMPT.encode())


def make_expected_body(prompt):
    return f'{WEIGHTS}search.test found 3 pages for "{prompt}".\n'


@pytest.mark.unsanitized
def test_demo_arbitrary_prompt_succeeds_and_leaves_only_its_output(no_guest, tmp_path_factory):
    scratch, output = tmp_path_factory.mktemp("demo"), host.BUILD / "demo"
    environment = os.environ | {"TMPDIR": str(scratch), "LC_ALL": "C"}
    command = [host.ROOT / "tools/demo", PROMPT]
    result = subprocess.run(command, capture_output=True, env=environment, cwd=scratch)
    assert (result.returncode, result.stderr.decode()) == (0, "")

    printed = result.stdout.decode()
    assert make_expected_body(PROMPT) in printed
    for substring in (
        "complete, attested",
        "search: POST https://search.test/v1/query -> 200",
        "validated for llm at 192.0.2.11:7443",
        "192.0.2.12:7443: software-release: ",
        "tcp to 192.0.2.1:9000",
        "log.test vouches for the releases, with 1 witness",
        "The TPMs are software",
    ):
        assert substring in printed
    run_command(
        "relgate", "report", "verify", "--trust", output / "trust.yaml", output / "report.json"
    )
    report = json.loads((output / "report.json").read_text())
    assert report["outboundCalls"][0]["body"] == PROMPT
    codes = [warning["code"] for warning in report["warnings"]]
    assert codes == ["untrusted-root", "single-node", "software-tpm"]
    assert not list(scratch.iterdir())
    assert str(scratch) not in run_command("ps", "-eww", "-o", "args=")


def test_fleet_report_lists_tool_call_workers_and_denial(fleet, prompt_result):
    report, nodes = prompt_result.report, fleet.nodes
    assert (prompt_result.status, prompt_result.body.decode()) == (0, make_expected_body(PROMPT))
    assert report["complete"] and report["attested"] and report["allCandidatesAccounted"]
    [proxy], [call] = report["candidates"], report["outboundCalls"]
    assert (proxy["node"], proxy["rootOfTrust"]) == (nodes["proxy"].name, "software")
    assert f"software:{proxy['release']}" == fleet.images["proxy"].release
    assert call["body"].encode() == fleet.tool.calls[-1].body == PROMPT.encode()
    assert {lookup["name"] for lookup in report["lookups"]} == fleet.dns.names == {"search.test"}

    [worker], [refused] = report["attestations"], report["refusedWorkers"]
    assert worker["node"] == nodes["worker"].name
    assert f"software:{worker['release']}" == fleet.images["worker"].release
    altered = run_command("relgate-image", "measure", fleet.images["altered"].disk).strip()
    assert refused["node"] == nodes["altered"].name
    assert refused["reason"] == f"software-release: {altered.split(':')[1]} is not in the log"
    assert [(d["address"], d["port"]) for d in report["denied"]] == [
        (network.OUTSIDE, COLLECTOR_PORT)
    ]
    assert not fleet.collector.connections


def test_fleet_log_verify_published_image_matches_reported_release(fleet, prompt_result):
    log, trust = f"http://{network.OUTSIDE}:{LOG_PORT}/", fleet.operator_setup.trust_file
    for attested in prompt_result.report["candidates"] + prompt_result.report["attestations"]:
        output = run_command("relgate-log", "verify", "--trust", trust, log, attested["release"])
        assert "the artifact gives this release" in output


def rule_matches(rule, packet):
    peer = ipaddress.ip_address(packet.destination)
    port = packet.source_port if rule["direction"] == "listen" else packet.port
    in_range = rule["peer"] == "any" or peer in ipaddress.ip_network(rule["peer"])
    return in_range and (rule["protocol"], rule["port"]) == (packet.protocol, port)


def find_unexplained_connections(packets, reports):
    """Return the connections in packets that no rule or grant in reports accounts for."""
    rules = reports[-1]["infrastructure"]
    unmatched = [
        p for p in packets if not (p.destination and any(rule_matches(r, p) for r in rules))
    ]
    captured = collections.Counter(
        (f.protocol, f.destination, f.port) for f in pcap.group_flows(unmatched)
    )
    granted = collections.Counter(
        (c["protocol"], c["address"], c["port"]) for r in reports for c in r["connections"]
    )
    return set(captured - granted)


def test_fleet_proxy_capture_is_fully_explained_by_reports(fleet, prompt_result):
    proxy, worker, altered = (fleet.nodes[label] for label in ("proxy", "worker", "altered"))
    reports = [result.report for result in fleet.results if result.report.get("attested")]
    capture = pcap.read_packets(proxy.pcap)
    sent = [
        packet for packet in capture if packet.sender == proxy.mac and not packet.is_link_control
    ]
    assert find_unexplained_connections(sent, reports) == set()

    # Control: with the grants removed, exactly their connections are unexplained.
    assert find_unexplained_connections(sent, [reports[-1] | {"connections": []}]) == {
        ("udp", network.OUTSIDE, 53),
        ("tcp", network.OUTSIDE, 443),
        ("tcp", worker.address, node.PORT),
    }
    assert not [p for p in sent if p.destination == altered.address or p.port == COLLECTOR_PORT]
    assert proxy.mac not in {
        p.sender for p in pcap.read_packets(altered.pcap) if p.protocol == "tcp"
    }

    streams = [
        payload for flow in pcap.group_flows(capture) for payload in (flow.sent, flow.received)
    ]
    assert any(b"GET /checkpoint" in stream for stream in streams)
    for secret in ("Zürich", "東京", "'east'", WEIGHTS):
        assert not any(secret.encode() in stream for stream in streams)
        assert not any(secret in fleet_node.console_output for fleet_node in fleet.nodes.values())


def test_fleet_ten_worker_calls_unwrap_at_most_once_per_tpm(fleet, prompt_result):
    assert_ten_worker_calls_unwrap_once(fleet, fleet.nodes["proxy"], fleet.nodes["worker"])


def test_fleet_replayed_request_is_refused(fleet, prompt_result):
    worker = fleet.nodes["worker"]
    with FakeGateway(fleet, worker) as fake_gateway:
        assert fake_gateway.request(LLM, b"once").body.decode() == WEIGHTS + "once"
        status, body = post_request(worker, fake_gateway.requests[0])
    assert (status, b"replay" in body) == (409, True)


def test_fleet_altered_worker_receives_no_request(fleet, prompt_result):
    with FakeGateway(fleet, fleet.nodes["altered"]) as fake_gateway:
        refused = fake_gateway.request(LLM)
        assert (refused.status, fake_gateway.requests) == (1, [])
    assert "software-release" in refused.text


@pytest.mark.slow
def test_fleet_worker_behind_log_is_accepted(fleet, prompt_result):
    proxy, worker = fleet.nodes["proxy"], fleet.nodes["worker"]
    old_log_size = fleet.wait_for_proofs(worker)["logSize"]
    block_log_rule = f"to {worker.address} ipproto tcp sport {LOG_PORT} prohibit"
    network.run_ip(f"rule add {block_log_rule}")
    try:
        fleet.operator_setup.publish(f"software:{bytes(32).hex()}")
        fleet.wait_for_proofs(proxy)
        with FakeGateway(fleet, proxy) as fake_gateway:
            report = fake_gateway.request(ASSISTANT).report
    finally:
        network.run_ip(f"rule delete {block_log_rule}")
    assert report["complete"]
    assert report["candidates"][0]["revision"]["size"] == old_log_size + 1
    assert [attestation["revision"]["size"] for attestation in report["attestations"]] == [
        old_log_size
    ]


@pytest.mark.slow
def test_fleet_later_release_is_accepted_only_under_new_key(fleet, prompt_result):
    proxy, worker, late_worker = (fleet.nodes[label] for label in ("proxy", "worker", "altered"))
    stop_event, results = threading.Event(), []

    def send_requests():
        while not stop_event.is_set():
            results.append(fleet.query_assistant(b"meanwhile"))

    def is_refused_as_later(result):
        reasons = [refusal["reason"] for refusal in result.report["refusedWorkers"]]
        return len(reasons) == 1 and "published later" in reasons[0] and result

    def list_used_workers(result):
        return [attestation["node"] for attestation in result.report["attestations"]]

    with FakeGateway(fleet, proxy) as old_key_gateway:
        committed_size = fleet.inspect_bundle(proxy)["logSize"]
        request_thread = threading.Thread(target=send_requests)
        request_thread.start()
        try:
            proxy.wait_for(lambda: results, "requests to flow")
            fleet.operator_setup.publish(
                f"software:{fleet.inspect_bundle(late_worker)['software']}"
            )
            assert all(
                fleet.wait_for_proofs(fleet_node)["valid"]
                for fleet_node in (proxy, worker, late_worker)
            )
            old_key_result = proxy.wait_for(
                lambda: is_refused_as_later(old_key_gateway.request(ASSISTANT)), "a refusal"
            )
            proxy.wait_for(
                lambda: [late_worker.name] in map(list_used_workers, results),
                "a request to use the late worker",
            )
        finally:
            stop_event.set()
            request_thread.join()

    # The first worker's proofs are newer than the old key's revision too, but its entries are not.
    assert (old_key_result.status, list_used_workers(old_key_result)) == (0, [worker.name])
    assert old_key_result.report["candidates"][0]["revision"]["size"] == committed_size
    assert old_key_result.report["attestations"][0]["revision"]["size"] == committed_size + 1
    for result in results:
        assert (result.status, result.body.decode()) == (0, make_expected_body("meanwhile")), (
            result.text
        )
        if list_used_workers(result) == [late_worker.name]:
            assert result.report["candidates"][0]["revision"]["size"] == committed_size + 1

# SPDX-License-Identifier: Apache-2.0
"""Three workers that form an ensemble. The third is reached through a relay that can corrupt data.

Any test can run alone. In a full run the order matters at both ends, because only a reboot of
every member undoes these steps: the first test precedes the ensemble's formation, and the last one
stops a member.
"""

import base64
import contextlib
import socket
import socketserver
import threading

import pytest

from harness import fleet as fleets
from harness import host, images, mocks, network, node, pcap
from harness.fleet import LLM
from harness.operator_setup import to_yaml

pytestmark = pytest.mark.slow

PAYLOAD = b"words that only the members may read\n"
METRICS_PORT = 9100


class _RelayHandler(socketserver.BaseRequestHandler):
    def forward(self, source, sink, to_target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if (
                    to_target
                    and self.is_member_link
                    and self.server.corrupt_frame.acquire(blocking=False)
                ):
                    # Flip a bit before the chunk's CRLF, in the frame's authentication tag.
                    data = data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]
                self.is_member_link |= to_target and data.startswith(b"POST")
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def handle(self):
        self.is_member_link = False
        with contextlib.suppress(OSError):
            with socket.create_connection((self.server.target.address, node.PORT), 5) as upstream:
                upstream.settimeout(None)
                reverse_thread = threading.Thread(
                    target=self.forward, args=[upstream, self.request, False]
                )
                reverse_thread.daemon = True
                reverse_thread.start()
                self.forward(self.request, upstream, True)
                reverse_thread.join(60)


class Relay(mocks.Server, socketserver.TCPServer):
    def __init__(self, target):
        super().__init__(node.PORT, _RelayHandler)
        self.target, self.corrupt_frame = target, threading.Semaphore(0)


@pytest.fixture(scope="module")
def fleet(no_guest):
    with fleets.start(host.BUILD / "e2e/ensemble") as fleet:
        leader, second, third, spare = map(fleet.add_node, ("leader", "second", "third", "spare"))
        trust = fleet.operator_setup.make_trust("proxy", "software-tpm", "shared-backend")
        fleet.operator_setup.trust_file.write_text(to_yaml(trust))
        policy = fleet.make_worker_policy() | {
            "apps": {"llm": {"backend": ["/srv/cgi-bin/start"]}},
            "ensemble": {"members": [leader.address, second.address, network.OUTSIDE]},
            "metrics": METRICS_PORT,
            "trust": fleet.operator_setup.make_trust("software-tpm"),
        }
        for label, weights in ("member", b"one model"), ("other-release", b"another model"):
            app = images.GUEST_FILES / "member"
            fleet.images[label] = fleet.build_worker(label, policy=policy, app=app, weights=weights)
        fleet.operator_setup.publish(*(image.release for image in fleet.images.values()))
        with Relay(spare) as fleet.relay:
            for fleet_node in (leader, second, third):
                fleet_node.boot(fleet.images["member"].disk)
            spare.boot(fleet.images["other-release"].disk)
            fleet.publish_firmware(leader)
            yield fleet


def is_advertised(member):
    return member.http_get("/v1/bundle")[0] == 200


def wait_for_console(member, expected, count=1):
    member.wait_for(
        lambda: member.console_output.count(expected) >= count,
        f"{member.label} to log {expected!r}",
    )


def send_request(fleet, payload=PAYLOAD):
    leader = fleet.nodes["leader"]
    leader.wait_for(lambda: is_advertised(leader), "the ensemble to form")
    result = leader.wait_for(
        lambda: (result := fleet.request(LLM, payload)).status == 0 and result,
        "a successful request",
    )
    assert result.body == payload + b"0\n1\n2\n"
    return result


@pytest.fixture(scope="module")
def formed_ensemble(fleet):
    """Point the relay at the third member, and reboot the spare with the members' release."""
    fleet.nodes["spare"].boot(fleet.images["member"].disk)
    fleet.relay.target = fleet.nodes["third"]
    send_request(fleet)


def test_ensemble_member_of_other_release_prevents_service(fleet):
    leader = fleet.nodes["leader"]
    wait_for_console(leader, "member 2 at 192.0.2.1:7443: software release mismatch")
    assert leader.http_get("/v1/bundle") == (503, b"ensemble: the node's ensemble is not formed\n")
    sent = [
        flow.sent
        for flow in pcap.group_flows(pcap.read_packets(leader.pcap))
        if flow.port == node.PORT
    ]
    assert any(data.startswith(b"GET /v1/evidence") for data in sent)
    assert not any(data.startswith(b"POST") for data in sent)


def test_ensemble_three_members_serve_through_leader(fleet, formed_ensemble):
    result = send_request(fleet)
    assert [candidate["node"] for candidate in result.report["candidates"]] == [
        fleet.nodes["leader"].name
    ]
    # Several times a tunnel's window, in both directions.
    send_request(fleet, PAYLOAD * 50_000)
    for label in ("second", "third"):
        assert b"is a follower" in fleet.nodes[label].http_get("/v1/bundle")[1]
    for label in ("leader", "second", "third"):
        assert PAYLOAD[:16] not in fleet.nodes[label].pcap.read_bytes()


def assert_followers_listed(fleet, leader):
    assert [
        (member["rank"], member["node"], member["address"]) for member in leader["members"]
    ] == [
        (1, fleet.nodes["second"].name, fleet.nodes["second"].address),
        (2, fleet.nodes["third"].name, network.OUTSIDE),
    ]


def test_ensemble_direct_request_reports_followers_and_denials(fleet, formed_ensemble):
    """Each backend's one denied connection at startup gives the initial total of 3."""
    initial_report = send_request(fleet).report
    assert_followers_listed(fleet, initial_report["candidates"][0])
    assert (initial_report["backendDenials"], initial_report["backendDenialsTotal"]) == (0, 3)
    for payload, count, total in (
        (b"leak from 0\n", 1, 4),
        (b"leak from 1\nleak from 2\n", 2, 6),
        (PAYLOAD, 0, 6),
    ):
        report = send_request(fleet, payload).report
        assert (report["backendDenials"], report["backendDenialsTotal"]) == (count, total)
        assert not report["denied"]
    assert not fleet.collector.connections
    for label in ("leader", "second"):
        _, metrics = fleet.nodes[label].http_get("/metrics", METRICS_PORT)
        assert b'relgate_backend_denied{app="llm"} 1\n' in metrics


def test_ensemble_behind_proxy_reports_followers_once(fleet, formed_ensemble):
    denial_count = send_request(fleet).report["backendDenialsTotal"]
    assert denial_count >= 3
    trust = fleet.operator_setup.make_trust("software-tpm", "shared-backend")
    policy = fleet.make_proxy_policy() | {"trust": trust}
    proxy, image = fleet.add_node("proxy"), fleet.build_proxy(policy=policy)
    fleet.operator_setup.publish(image.release)
    proxy.boot(image.disk)
    result = fleet.retry_request_until(
        b"tides", lambda result: result.body.endswith(b"0\n1\n2\n"), "a response from every member"
    )
    assert [attestation["node"] for attestation in result.report["attestations"]] == [
        fleet.nodes["leader"].name
    ]
    assert result.status == 0, result.text
    assert_followers_listed(fleet, result.report["attestations"][0])
    assert result.report["workerCalls"][0]["backendDenialsTotal"] == denial_count

    repeated = fleet.request("http://assistant/cgi-bin/repeat", b"")
    assert repeated.status == 0, repeated.text
    assert [call["complete"] for call in repeated.report["workerCalls"]] == [True] * 10
    [leader] = repeated.report["attestations"]
    assert_followers_listed(fleet, leader)
    entries = base64.b64decode(repeated.report["evidence"]["entries"])
    assert entries.count(base64.b64decode(leader["members"][0]["bundle"])) == 1
    proxy.stop()


def test_ensemble_fourth_node_of_same_release_cannot_join(fleet, formed_ensemble):
    spare = fleet.nodes["spare"]
    wait_for_console(spare, "the local node is at none of the members' addresses")
    assert not is_advertised(spare) and is_advertised(fleet.nodes["leader"])


def test_ensemble_corrupt_frame_stops_all_members_until_formed_again(fleet, formed_ensemble):
    members = [fleet.nodes[label] for label in ("leader", "second", "third")]
    assert not any("out of service" in member.console_output for member in members)
    fleet.relay.corrupt_frame.release()
    for member in members:
        wait_for_console(member, "the ensemble is out of service")
    send_request(fleet)


def test_ensemble_dead_member_stops_service_and_cannot_be_replaced(fleet, formed_ensemble):
    leader = fleet.nodes["leader"]
    fleet.nodes["third"].stop()
    leader.wait_for(lambda: not is_advertised(leader), "the leader to notice")
    fleet.relay.target = fleet.nodes["spare"]
    wait_for_console(leader, "a member has been replaced")
    assert not is_advertised(leader) and fleet.request(LLM, PAYLOAD).status == 1

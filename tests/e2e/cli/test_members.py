# SPDX-License-Identifier: Apache-2.0
"""The device's checks of an ensemble's followers and a backend's denials, with fake nodes."""

import base64
import ipaddress
import os
import time

import cbor2
import pytest

from harness import attested, commands, fake_node
from harness.attested import BOOT, sha256
from harness.channel import BACKEND_DENIALS, MEMBER

ADDRESSES = ["192.0.2.21", "192.0.2.22", "192.0.2.23"]
ACCEPT = "proxy", "software-tpm", "shared-backend"
PROXY = {"role": "proxy", "apps": {"assistant": {"command": ["cat"]}}}


class Ensemble:
    """The leader and the first follower have hardware TPMs; the second follower's is software."""

    def __init__(self, operator):
        self.operator, self.hardware_vendor = operator, attested.Issuer("hardware vendor")
        self.trust = operator.make_trust(*ACCEPT)
        self.trust["vendors"].append({"kind": "hardware", "root": self.hardware_vendor.pem})
        operator.trust_file = operator.save_file(self.trust)
        self.policy = {
            "role": "worker",
            "apps": {"llm": {"backend": ["cat"]}},
            "ensemble": {"members": ADDRESSES},
            "log": "http://192.0.2.1:8000/",
            "trust": self.trust,
        }
        leader, self.first = self.add_hardware_node(), self.add_hardware_node()
        self.second, self.spare = (
            operator.create_node(self.policy),
            operator.create_node(self.policy),
        )
        self.other_release = operator.create_node(self.policy, (*BOOT, (9, b"other weights")))
        proxy = operator.create_node(PROXY)
        self.leader, self.proxy = (
            operator.enter_context(fake_node.FakeNode(node)) for node in (leader, proxy)
        )
        self.bundles = [self.first.get_bundle(), self.second.get_bundle()]
        self.gateway_url = self.device = None  # set for each test by the ensemble fixture

    def add_hardware_node(self):
        operator = self.operator
        node = operator.create_node(self.policy, publish=False)
        identity = operator.certify(node, vendor=self.hardware_vendor)
        operator.log.publish_with_location(identity, operator.save_boot_log(node), node.software)
        return node

    def request_directly(self, events, *options):
        def respond(session):
            for event in events:
                session.record(*event)
            session.reply(session.read_body())

        self.leader.reset(respond)
        return self.device.request(*options, "-d", "tides", "http://llm/")

    def encode_rel(self, events):
        """The entries of a complete REL of the leader."""
        entries = [cbor2.dumps([number, event]) for number, event in enumerate(events)]
        counts = sha256(b"".join(entries)), len(entries), 0, 0, 0, b""
        final = self.leader.make_final_event(False, os.urandom(32), *counts)
        return [*entries, cbor2.dumps([len(entries), final])]

    def request_through_proxy(self, *calls, error=b""):
        """Each call is the entries that the proxy records for it."""
        leader, digest = self.leader, sha256(self.leader.bundle)

        def respond(session):
            endpoint = [ipaddress.ip_address(f"::ffff:{ADDRESSES[0]}").packed, 7443]
            release = bytes.fromhex(leader.attested.software.partition(":")[2])
            leader_fields = leader.name.encode(), b"llm", endpoint, release, digest, leader.bundle
            session.record(0, *leader_fields, b"", b"", None)
            for entries in calls:
                session.record(6, digest, b"".join(entries), error)
            session.reply(session.read_body())

        self.proxy.reset(respond)
        return self.device.request("-d", "tides", "http://assistant/")

    def request(self, route, events):
        """Return the request's result, and the leader's object in the report."""
        if route == "direct":
            result = self.request_directly(events)
            return result, result.report["candidates"][0]
        result = self.request_through_proxy(self.encode_rel(events))
        return result, result.report["attestations"][0]


def make_member_events(*bundles):
    return [[MEMBER, rank, bundle] for rank, bundle in enumerate(bundles, 1)]


@pytest.fixture(scope="module")
def running_ensemble(tmp_path_factory):
    with attested.Operator(tmp_path_factory.mktemp("ensemble")) as operator:
        yield Ensemble(operator)


@pytest.fixture
def ensemble(running_ensemble):
    """The module's nodes, with a new gateway and device because both count failures."""
    ensemble = running_ensemble
    ensemble.leader.reset()
    ensemble.proxy.reset()
    with commands.run_gateway(ensemble.leader, ensemble.proxy) as gateway:
        ensemble.gateway_url = gateway.url
        ensemble.device = commands.Device(ensemble.operator, gateway.url)
        yield ensemble


@pytest.fixture(params=["direct", "proxied"])
def route(request):
    return request.param


def test_members_valid_followers_are_listed_with_weakest_root(ensemble, route):
    result, leader = ensemble.request(route, make_member_events(*ensemble.bundles))
    assert result.status == 0, result.text
    fields = "node", "rank", "address", "port", "rootOfTrust"
    assert [[member[name] for name in fields] for member in leader["members"]] == [
        [ensemble.first.name, 1, ADDRESSES[1], 7443, "hardware"],
        [ensemble.second.name, 2, ADDRESSES[2], 7443, "software"],
    ]
    assert [base64.b64decode(each["bundle"]) for each in leader["members"]] == ensemble.bundles
    assert (leader["rootOfTrust"], leader["ownRootOfTrust"]) == ("software", "hardware")
    assert ensemble.device.run("report", "verify", result.path)[0] == 0


@pytest.mark.parametrize(
    "case, expected",
    [
        ("none", "names 0 of its 2 followers"),
        ("too few", "names 1 of its 2 followers"),
        ("too many", "policy has only 2 followers"),
        ("out of order", "expected rank 1"),
        ("duplicate", "at rank 1"),
        ("leader", "is also the leader"),
        ("other release", "software release mismatch"),
        ("expired", "expiry: the request key expired"),
        ("truncated", "format: "),
    ],
)
def test_members_invalid_list_is_problem(ensemble, route, case, expected):
    first, second = ensemble.bundles
    make_bundles = {
        "none": lambda: [],
        "too few": lambda: [first],
        "too many": lambda: [first, second, ensemble.spare.get_bundle()],
        "out of order": lambda: [first, second],
        "duplicate": lambda: [first, ensemble.first.get_bundle()],
        "leader": lambda: [first, ensemble.leader.bundle],
        "other release": lambda: [first, ensemble.other_release.get_bundle()],
        "expired": lambda: [first, ensemble.second.get_bundle(expires=int(time.time()) - 120)],
        "truncated": lambda: [first, second[:-1]],
    }
    events = make_member_events(*make_bundles[case]())
    result, _ = ensemble.request(route, events[::-1] if case == "out of order" else events)
    assert (result.status, result.report["complete"]) == (1, False)
    assert expected in result.report["problems"][0]


def test_members_repeated_calls_list_each_follower_once(ensemble):
    """The proxy omits member entries that equal those of its last call to the same leader."""
    events = make_member_events(*ensemble.bundles)
    renewed = make_member_events(ensemble.bundles[0], ensemble.second.get_bundle())
    full, omitted, changed, omitted_again = map(
        ensemble.encode_rel, (events, events, renewed, renewed)
    )
    result = ensemble.request_through_proxy(full, omitted[2:], changed, omitted_again[2:], full)
    assert result.status == 0, result.text
    assert [call["complete"] for call in result.report["workerCalls"]] == [True] * 5
    [leader] = result.report["attestations"]
    assert [member["rank"] for member in leader["members"]] == [1, 2]
    assert ensemble.device.run("report", "verify", result.path)[0] == 0


def test_members_omitted_entries_that_differ_are_problem(ensemble):
    original = ensemble.encode_rel(make_member_events(*ensemble.bundles))
    replaced = ensemble.encode_rel(
        make_member_events(ensemble.bundles[0], ensemble.spare.get_bundle())
    )
    for calls, expected in (
        ([original[2:]], "unexpected entry index 2"),
        ([original, replaced[2:]], "covers other entries"),
        ([original, replaced], "conflicts with node"),
    ):
        result = ensemble.request_through_proxy(*calls)
        assert result.status == 1 and expected in result.report["problems"][0]


@pytest.mark.needs(fetch=["peers"])
def test_members_independent_client_restores_omitted_entries(ensemble):
    events = make_member_events(*ensemble.bundles)
    full, omitted, short = map(ensemble.encode_rel, (events, events, events[:1]))
    target = ensemble.operator.trust_file, ensemble.gateway_url, "assistant", "/", "tides"
    for calls, expected in (([full, omitted[2:]], ""), ([short], "the followers' ranks")):
        ensemble.request_through_proxy(*calls)
        result = commands.run_independent_client(*target)
        assert bool(result.returncode) == bool(expected) and expected in result.stderr, (
            result.stderr
        )


def test_members_call_failed_before_member_entries_is_no_problem(ensemble):
    """The proxy sends a leader nothing until the last member entry has arrived."""
    result = ensemble.request_through_proxy([], error=b"it closed the connection")
    assert (result.status, result.report["problems"]) == (0, [])
    assert result.report["workerCalls"][0]["complete"] is False


def test_members_entry_from_node_without_ensemble_is_problem(ensemble):
    def respond(session):
        session.record(MEMBER, 1, ensemble.bundles[0])
        session.reply(session.read_body())

    ensemble.proxy.reset(respond)
    result = ensemble.device.request("-d", "tides", "http://assistant/")
    assert result.status == 1 and "policy has only 0 followers" in result.report["problems"][0]


@pytest.mark.parametrize("stricter", ["root", "firmware"])
def test_members_leader_with_weaker_trust_gets_no_request(ensemble, stricter):
    """The leader's own root and firmware pass, but the leader accepts a follower's that do not."""
    if stricter == "root":
        accept = [name for name in ensemble.trust["accept"] if name != "software-tpm"]
        trust = ensemble.trust | {"accept": accept}
    else:
        trust = ensemble.trust | {"firmware": [ensemble.leader.attested.firmware]}
    events = make_member_events(*ensemble.bundles)
    result = ensemble.request_directly(events, "--trust", ensemble.operator.save_file(trust))
    assert result.status == 1 and "/v1/request" not in ensemble.leader.paths
    assert {"root": "file lists 'software-tpm'", "firmware": "pins no release"}[
        stricter
    ] in result.text


def test_members_backend_denials_entry_is_reported_as_counts(ensemble, route):
    events = [*make_member_events(*ensemble.bundles), [BACKEND_DENIALS, 3, 10]]
    result, _ = ensemble.request(route, events)
    assert result.status == 0, result.text
    counted = result.report if route == "direct" else result.report["workerCalls"][0]
    assert (counted["backendDenials"], counted["backendDenialsTotal"]) == (3, 10)
    assert result.report["backendDenials"] == (3 if route == "direct" else 0)
    assert ensemble.device.run("report", "verify", result.path)[0] == 0

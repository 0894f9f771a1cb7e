# SPDX-License-Identifier: Apache-2.0
"""A client written from the manual, through a real gateway to fake nodes."""

import dataclasses
import json

import pytest

from harness import attested, commands, fake_node
from harness.malicious_gateway import MaliciousGateway

pytestmark = pytest.mark.needs(fetch=["peers"])


def run_client(cluster, url):
    return commands.run_independent_client(cluster.operator.trust_file, url, "llm", "/", "tides")


def test_independent_client_valid_request_verifies_bundles_and_rel(cluster):
    result = run_client(cluster, cluster.gateway.url)
    assert result.returncode == 0, result.stderr
    output = json.loads(result.stdout)
    assert (output["status"], output["body"], output["kinds"]) == (200, "tides", [1])
    assert output["states"] == {
        n.name: "processed" if n.sessions else "nack" for n in cluster.nodes
    }


def test_independent_client_modified_boot_log_is_refused(cluster):
    with fake_node.FakeNode(cluster.nodes[0].attested) as node:
        valid = node.attested.attest()
        log = valid.event_log.replace(attested.sha256(b"kernel"), attested.sha256(b"other"))
        node.bundle = bytes(dataclasses.replace(valid, event_log=log))
        with commands.run_gateway(node) as gateway:
            assert "refused: the quoted PCRs" in run_client(cluster, gateway.url).stderr


def test_independent_client_missing_final_entry_is_refused(cluster):
    with MaliciousGateway([cluster.nodes[0].address]) as gateway:

        def attack(intercepted):
            intercepted.nodes = gateway.addresses
            return intercepted.process(0)[:-1]

        gateway.attack = attack
        assert "refused: there is no signed final entry" in run_client(cluster, gateway.url).stderr

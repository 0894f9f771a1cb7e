# SPDX-License-Identifier: Apache-2.0
"""Two proxies whose tool needs a pushed secret: their advertisement and secret commitments.

Any test can run alone. In a full run the first test precedes any push, and the last one stops both
nodes.
"""

import concurrent.futures
import hashlib
import os
import subprocess
import threading
import time

import cbor2
import pytest

from harness import fleet as fleets
from harness import host, images
from harness.agent_control import get_operator_key
from harness.commands import make_command, run_command
from harness.fake_gateway import FakeGateway
from harness.fleet import ASSISTANT

pytestmark = pytest.mark.slow

METRICS_PORT = 9464
SECRET = "pushed-after-the-seal"


def make_policy(fleet, version):
    key = get_operator_key(fleet.directory / "operator.key")
    policy = fleet.make_proxy_policy() | {"operators": [key], "metrics": METRICS_PORT}
    policy["tools"]["search"]["credential"] = {"header": "X-Key", "secret": "search-key"}
    # No app may call this tool, so its secret is not needed.
    unused = {"header": "X-Key", "secret": "idle-key"}
    policy["tools"]["unused"] = {"url": "https://unused.test/", "credential": unused}
    policy["tools"]["unused"]["ca"] = fleet.tool_authority.pem
    policy["apps"]["assistant"]["env"] = {"VERSION": version}
    return policy


@pytest.fixture(scope="module")
def fleet(no_guest):
    with fleets.start(host.BUILD / "e2e/advertisement") as fleet:
        nodes = [fleet.add_node("proxy"), fleet.add_node("second")]
        for version in ("old", "new"):
            fleet.images[version] = fleet.build_proxy(version, make_policy(fleet, version))
        fleet.operator_setup.publish(*(image.release for image in fleet.images.values()))
        for fleet_node in nodes:
            fleet_node.boot(fleet.images["old"].disk)
        yield fleet


def send_admin_command(fleet, *arguments, secret=SECRET):
    command = make_command("relgate", "node", *arguments, "--key", fleet.directory / "operator.key")
    command += ["--trust", fleet.operator_setup.trust_file]
    result = subprocess.run(command, input=secret, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def push_secret(fleet, *nodes, options=(), name="search-key", secret=SECRET):
    send_admin_command(
        fleet,
        "secret",
        *options,
        name,
        *(fleet_node.address for fleet_node in nodes),
        secret=secret,
    )


def get_commitments(proxy):
    return dict(cbor2.loads(proxy.get_bundle())[1][5])


def wait_for_refusal(proxy, expected):
    def is_refused():
        status, body = proxy.http_get("/v1/bundle")
        return status == 503 and body.startswith(expected.encode())

    proxy.wait_for(is_refused, f"{proxy.label} to answer {expected!r}")
    assert b"relgate_on_offer 0\n" in proxy.http_get("/metrics", METRICS_PORT)[1]
    assert proxy.get_bundle()


def wait_for_candidates(fleet, *nodes):
    def has_candidates(result):
        names = {candidate["node"] for candidate in result.report.get("candidates", [])}
        return names == {fleet_node.name for fleet_node in nodes}

    return fleet.retry_request_until(b"tides", has_candidates, "the gateway's list to change")


def get_warning_codes(result):
    return {warning["code"] for warning in result.report["warnings"]}


@pytest.fixture(scope="module")
def advertised_nodes(fleet):
    """Log the firmware and push the secret, so that the gateway lists both proxies."""
    nodes = list(fleet.nodes.values())
    fleet.publish_firmware(nodes[0])
    for proxy in nodes:
        fleet.wait_for_proofs(proxy)
        push_secret(fleet, proxy)
    wait_for_candidates(fleet, *nodes)
    return nodes


def test_advertisement_without_log_entry_or_secret_is_refused(fleet):
    proxy, second = fleet.nodes.values()
    wait_for_refusal(proxy, "not_logged: the node's firmware release is not in the log")
    fleet.publish_firmware(proxy)
    for fleet_node in (proxy, second):
        wait_for_refusal(fleet_node, "no_secret: the node has no secret 'search-key'")
    assert "lists no node" in fleet.query_assistant(b"tides").text

    push_secret(fleet, proxy)
    assert proxy.http_get("/v1/bundle")[0] == 200
    assert wait_for_candidates(fleet, proxy).report["outboundCalls"][0]["status"] == 200


def test_secret_pushed_to_two_nodes_has_equal_commitments(fleet, advertised_nodes):
    proxy, second = advertised_nodes
    assert get_commitments(proxy) == get_commitments(second)
    result = wait_for_candidates(fleet, proxy, second)
    [call] = result.report["outboundCalls"]
    assert call["credential"]["commitment"] == get_commitments(proxy)["search-key"].hex()
    assert "secret-mismatch" not in get_warning_codes(result)


def test_secret_pushed_during_rolling_upgrade_fails_no_request(fleet, advertised_nodes):
    proxy, second = advertised_nodes
    results, stopped = [], threading.Event()

    def send_requests():
        while len(results) < 2000 and not stopped.wait(1):
            results.append(fleet.query_assistant(b"tides"))

    def wait_for_results(count):
        expected = len(results) + count
        proxy.wait_for(lambda: len(results) >= expected, f"{count} more results")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        user = pool.submit(send_requests)
        try:
            send_admin_command(fleet, "drain", second.address)
            second.boot(fleet.images["new"].disk)
            fleet.wait_for_proofs(second)
            # Long enough for the gateway to list the node, if it advertised itself.
            wait_for_results(8)
            assert [len(result.report["candidates"]) for result in results[-3:]] == [1] * 3
            push_secret(fleet, second)
            proxy.wait_for(lambda: len(results[-1].report["candidates"]) == 2, "both nodes")
        finally:
            stopped.set()
        user.result()
    for result in results:
        assert result.status == 0, result.text
        assert [call["status"] for call in result.report["outboundCalls"]] == [200]
        assert "secret-mismatch" not in get_warning_codes(result)


def test_secret_differing_on_one_node_causes_warning(fleet, advertised_nodes):
    proxy, second = advertised_nodes
    with FakeGateway(fleet, second) as earlier_bundle:
        push_secret(fleet, second, secret="tags-one-user")
        result = earlier_bundle.request(ASSISTANT)
    assert fleet.tool.calls[-1].get_header("X-Key") == "tags-one-user"
    commitment = result.report["outboundCalls"][0]["credential"]["commitment"]
    assert commitment == get_commitments(second)["search-key"].hex()
    assert "secret-mismatch" in get_warning_codes(result)
    assert get_commitments(proxy) != get_commitments(second)


def test_secret_salt_file_when_missing_is_created_and_used(fleet, advertised_nodes):
    proxy, path = fleet.nodes["proxy"], fleet.directory / "salt"
    push_secret(fleet, proxy, options=("--salt", path), name="idle-key")
    assert (path.stat().st_mode & 0o777, path.stat().st_size) == (0o600, 32)
    push_secret(fleet, proxy, options=("--salt", path))

    def compute_digest(label, key, name):
        return hashlib.sha256(cbor2.dumps([label, key, name, SECRET.encode()])).digest()

    for name in ("idle-key", "search-key"):
        salt = compute_digest("relgate secret salt v1", path.read_bytes(), name)
        expected = compute_digest("relgate secret commitment v1", salt, name)
        assert get_commitments(proxy)[name] == expected
        assert salt not in proxy.get_bundle() + proxy.pcap.read_bytes()


def test_advertisement_with_expired_release_is_refused_until_renewed(fleet, advertised_nodes):
    proxy, second = advertised_nodes
    release, operator_setup = fleet.images["new"].release, fleet.operator_setup
    # The nodes must run different releases, as they already do after the rolling upgrade.
    if f"software:{fleet.inspect_bundle(second)['software']}" != release:
        second.boot(fleet.images["new"].disk)
        fleet.wait_for_proofs(second)
        push_secret(fleet, second)
    expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 10))
    publish = ("relgate-log", "publish", "--key", operator_setup.log_key, "--expires", expiry)
    run_command(*publish, operator_setup.log, release)
    wait_for_refusal(second, "expired: the log entry of this node's software release expired")
    wait_for_candidates(fleet, proxy)
    operator_setup.publish(release)
    second.wait_for(lambda: second.http_get("/v1/bundle")[0] == 200, "the renewal")


def test_secret_linked_to_unmeasured_file_is_refused(fleet):
    proxy, second = fleet.nodes.values()
    second.stop()
    root = images.make_root(fleet.directory / "linked", images.GUEST_FILES / "assistant")
    (root / "etc/relgate/secrets").mkdir(parents=True)
    os.symlink("/sys/class/dmi/id/product_serial", root / "etc/relgate/secrets/search-key")
    image = images.build(root.with_suffix(".img"), root, make_policy(fleet, "linked"))
    proxy.boot(image.disk, "-smbios", "type=1,serial=tags-one-machine")
    message = "search-key is not a regular file on a measured volume"
    proxy.wait_for(
        lambda: message in proxy.console_output or proxy.get_bundle(), "the agent to start or fail"
    )
    assert message in proxy.console_output and not proxy.get_bundle()

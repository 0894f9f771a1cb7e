# SPDX-License-Identifier: Apache-2.0
"""Full disclosure: each weakness is refused by default, and is in every view when accepted."""

import contextlib
import html
import json
import ssl
import subprocess

import pytest

from harness import attested, commands, entries, fake_node, reports, tlog
from harness.attested import BOOT, WORKER, sha256
from harness.entries import CALL, OUTCOME, URL
from harness.entries import WORKER as WORKER_EVENT

PROXY_APP = {"command": ["cat"], "tools": ["search", "plain"], "workers": ["llm"]}
CREDENTIAL = {"header": "x-key", "secret": "search-key"}
TOOLS = {"search": {"url": URL, "credential": CREDENTIAL}, "plain": {"url": "http://plain.test/"}}
COMMITMENT = sha256(b"first")


class Deployment(attested.Operator):
    """An operator with a witnessed log and a hardware vendor, whose reports have no warnings."""

    def __init__(self, directory):
        # The base constructor calls make_trust(), which needs the witness.
        self.witness = tlog.Witness(directory / "witness")
        super().__init__(directory)
        self.log.init("--witness", f"{self.witness.vkey} {self.witness.url}")
        self.enter_context(self.witness.serve(self.log))

    def make_trust(self, *accept, **keys):
        trust = super().make_trust(witnesses=[self.witness.vkey])
        vendors = [{"kind": "hardware", "root": self.vendor.pem}]
        return trust | {"vendors": vendors, "accept": ["proxy", *accept], **keys}

    def make_proxy_policy(self, *accept, **keys):
        policy = {"role": "proxy", "apps": {"llm": PROXY_APP}, "tools": TOOLS}
        return policy | {"trust": self.make_trust(*accept)} | keys

    def start_nodes(self, *nodes):
        return [self.enter_context(fake_node.FakeNode(node)) for node in nodes]

    def start_pair(self, policy=WORKER):
        return self.start_nodes(self.create_node(policy), self.create_node(policy))

    @contextlib.contextmanager
    def connect(self, nodes, trust=None, record=lambda session: None):
        def serve_request(session):
            session.reply(session.read_body())
            record(session)

        for node in nodes:
            node.reset(serve_request)
        with commands.run_gateway(*nodes) as gateway:
            device = commands.Device(self, gateway.url)
            device.environment["RELGATE_TRUST"] = str(self.save_file(trust or self.make_trust()))
            yield device


@pytest.fixture
def deployment(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment


def send_request(device):
    return device.request("-d", "tides", "http://llm/")


def assert_refused(device, nodes, cause):
    result = send_request(device)
    assert result.status == 1 and cause in result.text and "nothing was sent" in result.text
    assert not any(node.sessions for node in nodes)


def assert_warnings(device, *expected_codes):
    """Send a request, assert that every view has exactly expected_codes, and return the result."""
    result = send_request(device)
    assert result.status == 0, result.text
    warnings = reports.validate(result.report)["warnings"]
    assert [warning["code"] for warning in warnings] == list(expected_codes)
    assert json.loads(run_report(device, "verify", "--json", result.path))["warnings"] == warnings
    trust = "--trust", device.environment["RELGATE_TRUST"]
    subcommands = ["verify"], ["show"], ["show", *trust], ["show", "--full"], ["show", "--html"]
    for view in [
        result.text,
        *(run_report(device, *subcommand, result.path) for subcommand in subcommands),
    ]:
        assert all(warning["message"] in html.unescape(view) for warning in warnings)
    return result


def run_report(device, *arguments):
    status, output, error = device.run("report", *arguments)
    assert status == 0, error
    return output.decode()


def assert_views_contain(device, result, *texts):
    for style in ([], ["--html"]):
        view = run_report(device, "show", *style, result.path)
        assert [text for text in texts if text not in view] == []


def test_disclosure_secure_deployment_has_no_warning_and_names_trust_anchors(deployment):
    with deployment.connect(deployment.start_pair()) as device:
        result = assert_warnings(device)
    node = result.report["candidates"][0]
    assert (node["isolation"], node["devices"], node["members"]) == ("request", [], [])
    assert_views_contain(
        device,
        result,
        "hardware TPM according to authority CN=authority",
        "log.test vouches for the releases, with 1 witness; firmware is not pinned",
    )


@pytest.mark.parametrize("has_listed_witness", [False, True])
def test_disclosure_unwitnessed_log_needs_accept(deployment, has_listed_witness):
    nodes, log = deployment.start_pair(), {"key": deployment.log.vkey}
    log |= {"witnesses": [deployment.witness.vkey], "quorum": 0} if has_listed_witness else {}
    with deployment.connect(nodes, deployment.make_trust(log=log)) as device:
        assert_refused(device, nodes, "does not accept unwitnessed")
    with deployment.connect(nodes, deployment.make_trust("unwitnessed", log=log)) as device:
        result = assert_warnings(device, "unwitnessed")
    assert "No witness" in run_report(
        device, "verify", "--trust", deployment.trust_file, result.path
    )


def test_disclosure_verifier_without_witness_is_warned(deployment):
    with deployment.connect(deployment.start_pair()) as device:
        result = assert_warnings(device)
    trust = deployment.save_file(
        deployment.make_trust("unwitnessed", log={"key": deployment.log.vkey})
    )
    assert "No witness" in run_report(device, "verify", "--trust", trust, result.path)


@pytest.mark.parametrize("kind", ["software", "firmware"])
def test_disclosure_unpublished_release_needs_accept(deployment, kind):
    booted = [deployment.create_node(publish=False) for _ in range(2)]
    software, identities = booted[0].software, map(deployment.certify, booted)
    if kind == "software":
        deployment.log.publish(*identities, software, deployment.save_boot_log(booted[0]))
    else:
        deployment.log.publish_with_location(*identities, software, booted[0].firmware)
    nodes = deployment.start_nodes(*booted)
    with deployment.connect(nodes) as device:
        assert_refused(device, nodes, f"published: the log entry of {kind}:")
    with deployment.connect(nodes, deployment.make_trust("unpublished")) as device:
        assert_warnings(device, "unpublished")


def make_backend_policy(*devices):
    return {"role": "worker", "apps": {"llm": {"backend": ["cat"], "devices": list(devices)}}}


def test_disclosure_shared_backend_needs_accept_and_lists_accelerators(deployment):
    devices = ["/dev/accel/accel0", "/dev/dri/renderD128", "/dev/nvidia-uvm", "/dev/nvidia12"]
    nodes = deployment.start_pair(make_backend_policy(*devices))
    with deployment.connect(nodes) as device:
        assert_refused(device, nodes, "does not accept shared-backend")
    with deployment.connect(nodes, deployment.make_trust("shared-backend")) as device:
        result = assert_warnings(device, "shared-backend")
    node = result.report["candidates"][0]
    assert (node["isolation"], node["devices"], node["debug"]) == ("shared", devices, False)
    assert_views_contain(device, result, *devices)


def test_disclosure_shared_backend_of_another_service_needs_no_accept(deployment):
    apps = {"llm": {"command": ["cat"]}, "embed": {"backend": ["cat"]}}
    nodes = deployment.start_pair({"role": "worker", "apps": apps})
    with deployment.connect(nodes) as device:
        assert_warnings(device)
    assert list(deployment.inspect_bundle(nodes[0].bundle)["failed"]) == ["isolation"]


def test_disclosure_shared_backend_behind_proxy_needs_accept(deployment):
    booted = [deployment.create_node(deployment.make_proxy_policy()) for _ in range(2)]
    *proxies, worker = deployment.start_nodes(
        *booted, deployment.create_node(make_backend_policy())
    )

    def call_worker(session):
        entries.call_worker(session, worker)

    with deployment.connect(proxies, record=call_worker) as device:
        assert "does not accept shared-backend" in send_request(device).report["problems"][0]
    with deployment.connect(
        proxies, deployment.make_trust("shared-backend"), call_worker
    ) as device:
        assert_warnings(device, "shared-backend")


def test_disclosure_non_accelerator_device_needs_accept_debug(deployment):
    nodes = deployment.start_pair(make_backend_policy("/dev/nvidia0", "/dev/ttyS0"))
    with deployment.connect(nodes, deployment.make_trust("shared-backend")) as device:
        assert_refused(device, nodes, "/dev/ttyS0, which is not an accelerator")
    with deployment.connect(nodes, deployment.make_trust("shared-backend", "debug")) as device:
        assert_views_contain(
            device, assert_warnings(device, "debug", "shared-backend"), "/dev/ttyS0"
        )


@pytest.mark.parametrize(
    "name",
    "kmsg console hvc0 fb0 dri/card0 nvidia nvidia0x nvidia0/x nvidia-modeset kfd0 net/tun".split(),
)
def test_policy_check_non_accelerator_device_makes_debug_node(tmp_path, name):
    (path := tmp_path / "policy").write_text(json.dumps(make_backend_policy(f"/dev/{name}")))
    result = subprocess.run(["relgatectl", "policy", "check", "--json", path], capture_output=True)
    assert json.loads(result.stdout)["debug"] and b"not an accelerator" in result.stderr


def test_disclosure_firmware_pin_refuses_added_uefi_driver(deployment):
    original = deployment.create_node()
    modified = deployment.create_node(boot=(*BOOT, (2, b"the operator's driver")))
    assert modified.software == original.software
    nodes = deployment.start_nodes(original, modified)
    with deployment.connect(nodes, deployment.make_trust(firmware=[original.firmware])) as device:
        result = assert_warnings(device, "single-node")
    assert result.report["refusedCandidates"][0]["reason"].startswith("firmware-pin")
    assert not nodes[1].sessions
    assert_views_contain(device, result, "firmware is pinned")


def test_disclosure_firmware_pin_applies_to_proxy_trust(deployment):
    pinned, other = deployment.create_node().firmware, "firmware:" + "00" * 32
    trust = deployment.make_trust(firmware=[pinned])
    for keys, expected in [
        ({}, ["firmware-pin"]),
        ({"firmware": [pinned, other]}, ["firmware-pin"]),
        ({"firmware": [pinned]}, []),
    ]:
        proxy = deployment.create_node(
            deployment.make_proxy_policy(trust=deployment.make_trust(**keys))
        )
        assert (
            list(deployment.inspect_bundle(proxy.get_bundle(), trust=trust)["failed"]) == expected
        )


@pytest.mark.parametrize(
    ("pins", "cause"), [([], "list a release"), (["software:" + "00" * 32], "expected firmware:")]
)
def test_disclosure_invalid_firmware_pin_is_refused(deployment, pins, cause):
    trust = deployment.save_file(deployment.make_trust(firmware=pins))
    result = tlog.run_unchecked("list", "--trust", trust, deployment.log.directory)
    assert result.returncode == 2 and cause in result.stderr


def start_proxies(deployment, commitments=(COMMITMENT, COMMITMENT), **keys):
    booted = [deployment.create_node(deployment.make_proxy_policy(**keys)) for _ in commitments]
    proxies = deployment.start_nodes(*booted)
    for proxy, commitment in zip(proxies, commitments, strict=True):
        proxy.bundle = proxy.attested.get_bundle(
            secrets=[("search-key", commitment)] if commitment else []
        )
    return proxies


def make_tool_call(root, commitment=COMMITMENT, tool=b"search", url=URL, headers=()):
    def record(session):
        session.record(CALL, 1, tool, ["GET", url, 0, list(headers), -1], b"http/1.1")
        entries.record_peer(session, 1, root, commitment)
        session.record(OUTCOME, 1, 200, True, b"")

    return record


def get_digest(pem):
    return sha256(ssl.PEM_cert_to_DER_cert(pem))


@pytest.fixture
def public_root(tmp_path, monkeypatch):
    """The digest of the one TLS root that devices trust."""
    pem = attested.Issuer("public").pem
    (tmp_path / "roots.pem").write_text(pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    return get_digest(pem)


def test_disclosure_tool_under_private_root_warns(deployment, public_root):
    private = attested.Issuer("private").pem
    tools = TOOLS | {"search": TOOLS["search"] | {"ca": private}}
    proxies, root = start_proxies(deployment, tools=tools), get_digest(private)
    with deployment.connect(proxies, record=make_tool_call(root)) as device:
        result = assert_warnings(device, "untrusted-root")
    peer = {"address": "192.0.2.1", "port": 443, "leafSha256": sha256(b"leaf").hex()}
    assert result.report["outboundCalls"][0]["peer"] == peer | {"rootSha256": root.hex()}
    assert result.report["policy"]["tools"][1]["ca"] == {"sha256": [root.hex()]}
    assert_views_contain(device, result, "server 192.0.2.1:443", f"under root {root.hex()[:12]}")

    # trustedRoots is not signed, so the verifier checks the root against its own trust store.
    evidence = result.report["evidence"] | {"trustedRoots": [root.hex()]}
    forged = deployment.save_file(result.report | {"warnings": [], "evidence": evidence})
    assert "this device does not trust" in run_report(device, "verify", forged)
    trust = "--trust", deployment.trust_file
    assert "this device does not trust" in device.run("report", "show", "--json", *trust, forged)[2]
    stripped = deployment.save_file(result.report | {"warnings": []})
    assert device.run("report", "verify", stripped)[0] == 1
    assert "this device does not trust" in run_report(device, "show", stripped)


def test_disclosure_tool_under_device_root_verifies_on_other_machines(deployment, public_root):
    with deployment.connect(
        start_proxies(deployment), record=make_tool_call(public_root)
    ) as device:
        result = assert_warnings(device)
    device.environment["SSL_CERT_FILE"] = "/dev/null"
    assert "this device does not trust" in run_report(device, "verify", result.path)


def test_disclosure_tool_without_tls_warns(deployment):
    proxies = start_proxies(deployment)
    plain_call = make_tool_call(b"", b"", b"plain", "http://plain.test/")
    with deployment.connect(proxies, record=plain_call) as device:
        assert_warnings(device, "plain-http")
    with deployment.connect(proxies, record=make_tool_call(b"")) as device:
        assert "do not fit its URL's scheme" in send_request(device).report["problems"][0]


@pytest.mark.parametrize(
    ("second_node", "call"),
    [(sha256(b"tag"), None), (None, None), (COMMITMENT, sha256(b"tag")), (COMMITMENT, b"")],
    ids=["other node", "stored on other node", "pushed later", "uncommitted"],
)
def test_disclosure_secret_mismatch_warns(deployment, public_root, second_node, call):
    proxies = start_proxies(deployment, (COMMITMENT, second_node))
    record = (lambda session: None) if call is None else make_tool_call(public_root, call)
    with deployment.connect(proxies, record=record) as device:
        result = assert_warnings(device, "secret-mismatch")
    assert "(secret search-key)" in result.text


def test_disclosure_dataset_tool_warns(deployment):
    tools = TOOLS | {"places": {"url": "https://pir.test/", "dataset": "places"}}
    with deployment.connect(
        start_proxies(deployment, tools=tools), deployment.make_trust("dataset")
    ) as device:
        assert_warnings(device, "dataset")


def test_disclosure_failed_worker_call_warns(deployment):
    booted = [deployment.create_node(deployment.make_proxy_policy()) for _ in range(2)]
    *proxies, worker = deployment.start_nodes(
        *booted, deployment.create_node(WORKER | {"metrics": 9464})
    )

    def record(session):
        entries.call_worker(session, worker)
        session.record(WORKER_EVENT, sha256(worker.bundle), b"", b"connection reset")

    with deployment.connect(proxies, record=record) as device:
        assert_views_contain(
            device, assert_warnings(device, "incomplete-worker"), "on tcp port 9464"
        )


def test_disclosure_missing_candidate_is_in_first_line(deployment):
    nodes = deployment.start_pair()
    with deployment.connect(nodes) as device:
        for node in nodes:
            node.status_overrides["/v1/nack"] = 500
        result = assert_warnings(device, "missing-candidate")
    assert "1 candidate MISSING" in run_report(device, "show", result.path).splitlines()[0]


def test_disclosure_short_view_hides_no_data_in_routine_headers(deployment, public_root):
    names = "x-stainless-note", "x-stainless-os", "user-agent", "accept", "content-type"
    headers = [[name, f"text/plain; data-in-{name}".encode()] for name in names]
    headers += [["accept-encoding", b"gzip, br"], ["host", b"api.search.test"], headers[2]]
    record = make_tool_call(public_root, headers=headers)
    with deployment.connect(start_proxies(deployment), record=record) as device:
        text = send_request(device).text
    assert [text.count(f"data-in-{name}\n") for name in names] == [1] * len(names)
    assert text.count(" header ") == len(names) + 1  # plus the credential's line


def test_disclosure_short_view_repeats_routine_header_per_server(deployment, public_root):
    def record(session):
        for number, url in enumerate([URL, URL, "https://other.test/"]):
            head = ["GET", url, 0, [["user-agent", b"diagnosis=flu"]], -1]
            session.record(CALL, number, b"search", head, b"http/1.1")
            entries.record_peer(session, number, public_root, COMMITMENT)
            session.record(OUTCOME, number, 200, True, b"")

    with deployment.connect(start_proxies(deployment), record=record) as device:
        assert send_request(device).text.count("diagnosis=flu") == 2


def test_disclosure_single_usable_node_warns(deployment):
    nodes = deployment.start_nodes(
        deployment.create_node(), *(deployment.create_node(publish=False) for _ in range(2))
    )
    with deployment.connect(nodes) as device:
        for _ in range(12):
            report = device.request("--candidates", "1", "http://llm/").report
            assert [warning["code"] for warning in report["warnings"]] == ["single-node"]
    with deployment.connect(deployment.start_pair()) as device:
        report = device.request("--candidates", "1", "http://llm/").report
    assert (len(report["candidates"]), report["warnings"]) == (1, [])


def test_disclosure_image_lists_only_effective_rules(deployment):
    backup = {"unit": "backup.service", "to": "192.0.2.9", "tcp": 873}
    rules = [{"service": "dhcp"}, {"service": "time"}, backup]
    with deployment.connect(deployment.start_pair(WORKER | {"infrastructure": rules})) as device:
        listed = assert_warnings(device).report["infrastructure"]
    assert sorted(rule["port"] for rule in listed) == [0, 67, 547, 873, 7443]


@pytest.mark.unsanitized
def test_disclosure_fast_clock_is_named_in_error(deployment):
    with deployment.connect(deployment.start_pair()) as device:
        command = ["faketime", "+2 hours", "relgate", "request", "http://llm/"]
        result = subprocess.run(command, env=device.environment, capture_output=True, text=True)
    assert result.returncode == 1 and "that clock is fast" in result.stderr


@pytest.mark.parametrize(
    ("url", "keys", "status"),
    [
        ("http://api.test/", {}, 1),
        ("http://1.2.3.4/", {"addresses": ["1.2.3.4"]}, 1),
        ("http://10.0.0.1/", {"addresses": ["10.0.0.0/8"]}, 0),
        ("https://api.test/", {}, 0),
    ],
)
def test_policy_explain_plaintext_credential_to_public_address_is_denied(
    tmp_path, url, keys, status
):
    tools = {"api": {"url": url, "credential": CREDENTIAL, **keys}}
    (path := tmp_path / "policy").write_text(json.dumps({"role": "proxy", "tools": tools}))
    result = subprocess.run(["relgatectl", "policy", "explain", path, url], capture_output=True)
    assert (result.returncode, b"would expose" in result.stdout) == (status, bool(status))


@pytest.mark.parametrize(
    ("credential", "is_refused"),
    [
        ({"header": "Proxy-Authorization"}, True),
        ({"header": "proxy-authenticate"}, True),
        ({"header": "proxy-connection"}, True),
        ({"header": "keep-alive"}, True),
        ({"header": "authorization"}, False),
        ({"query": "keep-alive"}, False),
    ],
)
def test_policy_hop_by_hop_credential_header_parses_with_warning(tmp_path, credential, is_refused):
    url = "https://api.test/"
    tools = {"api": {"url": url, "credential": {**credential, "secret": "key"}}}
    (path := tmp_path / "policy").write_text(json.dumps({"role": "proxy", "tools": tools}))
    result = subprocess.run(["relgatectl", "policy", "check", path], capture_output=True)
    assert (result.returncode, b"hop-by-hop" in result.stderr) == (0, is_refused)
    result = subprocess.run(["relgatectl", "policy", "explain", path, url], capture_output=True)
    assert (result.returncode, b"hop-by-hop" in result.stdout) == (int(is_refused), is_refused)

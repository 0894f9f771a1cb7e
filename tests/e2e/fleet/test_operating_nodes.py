# SPDX-License-Identifier: Apache-2.0
"""Operating a sealed node without a shell: metrics, refusal codes and admin commands.

Any test can run alone. In a full run the first test precedes any push of the secret.
"""

import concurrent.futures
import re
import subprocess
import threading
import time

import pytest

from harness import fleet as fleets
from harness import host
from harness.agent_control import get_operator_key
from harness.commands import make_command, run_command
from harness.fake_gateway import FakeGateway, post_request
from harness.fleet import ASSISTANT
from harness.fleet_steps import publish_and_boot

pytestmark = pytest.mark.slow

METRICS_PORT = 9464
SECRET = "pushed-after-the-seal"
PAYLOAD = b"words that no metric may hold"
READ_HEAD = "while read -r line && [ ${#line} -gt 1 ]; do :; done"


@pytest.fixture(scope="module")
def fleet(no_guest):
    with fleets.start(host.BUILD / "e2e/operating") as fleet:
        proxy = fleet.add_node("proxy")
        key = get_operator_key(fleet.directory / "operator.key")
        run_command("relgate", "node", "key", "unauthorized", fleet.directory / "unauthorized.key")
        policy = fleet.make_proxy_policy() | {"operators": [key], "metrics": METRICS_PORT}
        policy["tools"]["search"]["credential"] = {"header": "X-Api-Key", "secret": "search-key"}
        policy["apps"]["silent"] = {
            "command": ["/bin/busybox", "sleep", "1000"],
            "limits": {"time": 2},
        }
        for name, read_command in (("resetting", "read -r line"), ("closing", READ_HEAD)):
            script = f"{read_command}; printf 'HTTP/1.0 200 OK\\r\\n\\r\\nso far'"
            listen = ["/bin/busybox", "nc", "-l", "-p", "8080", "-e"]
            policy["apps"][name] = {"command": [*listen, "/bin/sh", "-c", script]}
        publish_and_boot(fleet, proxy, fleet.build_proxy(policy=policy))
        yield fleet


def send_admin_command(fleet, *arguments, key="operator", secret=""):
    command = make_command("relgate", "node", *arguments, fleet.nodes["proxy"].address)
    command += ["--key", fleet.directory / f"{key}.key", "--trust", fleet.operator_setup.trust_file]
    return subprocess.run(command, input=secret, capture_output=True, text=True, timeout=600)


def read_metrics(fleet):
    status, body = fleet.nodes["proxy"].http_get("/metrics", METRICS_PORT)
    assert status == 200 and PAYLOAD not in body and SECRET.encode() not in body
    pairs = re.findall(r"^relgate_(\S+) (\d+)$", body.decode(), re.M)
    return {name: int(value) for name, value in pairs}


def send_request(fleet):
    return fleet.retry_request_until(
        PAYLOAD, lambda result: result.status == 0, "the gateway to list it"
    )


@pytest.fixture(scope="module")
def advertised_proxy(fleet):
    """Push the secret, without which the proxy does not advertise itself."""
    assert send_admin_command(fleet, "secret", "search-key", secret=SECRET).returncode == 0
    send_request(fleet)


def test_secret_is_accepted_only_from_operator_and_sent_only_to_tool(fleet):
    with FakeGateway(fleet, fleet.nodes["proxy"]) as fake_gateway:
        assert "relgate node secret" in str(fake_gateway.request(ASSISTANT).report["refusedCalls"])
    unauthorized = send_admin_command(
        fleet, "secret", "search-key", key="unauthorized", secret=SECRET
    )
    assert unauthorized.returncode == 1 and "nothing was sent" in unauthorized.stderr
    unused = send_admin_command(fleet, "secret", "other-key", secret=SECRET)
    assert unused.returncode == 1 and "no tool of the node's policy uses" in unused.stderr
    assert read_metrics(fleet)['secret_pushed{tool="search"}'] == 0 and not fleet.tool.calls

    for value in ("an-earlier-one", SECRET):
        assert (
            send_admin_command(fleet, "secret", "search-key", secret=f"{value}\r\n").returncode == 0
        )
        result = send_request(fleet)
        assert fleet.tool.calls[-1].get_header("X-Api-Key") == value
    assert read_metrics(fleet)['secret_pushed{tool="search"}'] == 1
    proxy = fleet.nodes["proxy"]
    assert (
        SECRET not in f"{result}{proxy.console_output}"
        and SECRET.encode() not in proxy.pcap.read_bytes()
    )


def test_metrics_refusals_are_counted_under_documented_codes(fleet, advertised_proxy):
    proxy, before = fleet.nodes["proxy"], read_metrics(fleet)
    with FakeGateway(fleet, proxy) as fake_gateway:
        assert fake_gateway.request(ASSISTANT).status == 0
        assert post_request(proxy, fake_gateway.requests[-1])[1].startswith(b"replay: ")
    assert post_request(proxy, b"junk")[1].startswith(b"malformed: ")
    assert proxy.http_get("/v1/bundle", METRICS_PORT)[0] == proxy.http_get("/metrics")[0] == 404

    after = read_metrics(fleet)
    increments = {name: after[name] - before[name] for name in after if "_total" in name}
    assert {name: count for name, count in increments.items() if count} == {
        "requests_total": 1,
        'refusals_total{code="replay"}': 1,
        'refusals_total{code="malformed"}': 1,
        'refusals_total{code="not_found"}': 2,
    }
    manual = (host.ROOT / "Documentation/sealed-nodes.rst").read_text()
    for name in after:
        assert f"``relgate_{name.partition('{')[0]}``" in manual
        assert all(f"``{code}``" in manual for code in re.findall(r'code="(\w+)"', name))


def test_app_over_time_limit_is_killed_with_complete_report(fleet, advertised_proxy):
    with FakeGateway(fleet, fleet.nodes["proxy"]) as fake_gateway:
        result = fake_gateway.request("http://silent/")
    assert result.status == 1 and result.report["complete"]
    assert "time_limit: silent reached its time limit of 2 seconds" in result.text


def test_app_response_ended_by_reset_is_incomplete(fleet, advertised_proxy):
    """Closing a socket with unread input sends a TCP reset and discards unsent output."""
    with FakeGateway(fleet, fleet.nodes["proxy"]) as fake_gateway:
        clean_close, reset = (
            fake_gateway.request(f"http://{app}/", b"") for app in ("closing", "resetting")
        )
    assert (clean_close.status, clean_close.body) == (0, b"so far"), clean_close.text
    assert reset.status == 1 and "no whole response from resetting" in reset.text


def test_scout_oversized_checkpoint_keeps_previous_proofs(fleet, advertised_proxy):
    """Anyone on the network path can append a signature line with an unknown key name."""
    proxy, log = fleet.nodes["proxy"], fleet.operator_setup.log
    genuine, before = (log / "checkpoint").read_text(), proxy.wait_for_bundle()

    def write_checkpoint(checkpoint):
        (log / "draft").write_text(checkpoint)
        (log / "draft").rename(log / "checkpoint")

    write_checkpoint(f"{genuine}\N{EM DASH} unknown {'A' * 200_000}\n")
    try:
        proxy.wait_for(
            lambda: "bytes" in proxy.console_output.partition("has the address")[2],
            "a warning about the size",
        )
        assert "would not fit in a bundle" in proxy.console_output and proxy.get_bundle() == before
    finally:
        write_checkpoint(genuine)


def test_metrics_report_seal_audit_and_entry_expiry(fleet, advertised_proxy):
    metrics = fleet.nodes["proxy"].wait_for(
        lambda: (metrics := read_metrics(fleet)).get("audit_timestamp_seconds") and metrics,
        "an audit",
    )
    assert (metrics["sealed"], metrics["seal_failures_total"], metrics["on_offer"]) == (1, 0, 1)
    audit = {name: value for name, value in metrics.items() if name.startswith("audit_passed{")}
    assert len(audit) >= 4 and set(audit.values()) == {1}
    for kind in ("identity", "firmware", "software"):
        assert metrics[f'entry_expiry_timestamp_seconds{{kind="{kind}"}}'] > time.time()
    assert fleet.inspect_bundle(fleet.nodes["proxy"])["failed"] == []


def test_drain_waits_for_open_request_and_fails_none(fleet, advertised_proxy, monkeypatch):
    proxy, call_received, released = fleet.nodes["proxy"], threading.Event(), threading.Event()

    def reply_when_released(call):
        call_received.set()
        released.wait(100)
        fleets.handle_search(call)

    assert send_admin_command(fleet, "drain", key="unauthorized").returncode == 1
    monkeypatch.setattr(fleet.tool, "handler", reply_when_released)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        result = pool.submit(send_request, fleet)
        assert call_received.wait(300)
        drain = pool.submit(send_admin_command, fleet, "drain")
        proxy.wait_for(
            lambda: proxy.http_get("/v1/bundle")[1].startswith(b"draining: "), "the drain"
        )
        assert not concurrent.futures.wait([drain], 12).done
        assert read_metrics(fleet)["requests_open"] == 1
        released.set()
        assert result.result().report["outboundCalls"][0]["status"] == 200
        assert drain.result().returncode == 0
    assert "lists no node" in fleet.query_assistant(PAYLOAD).text
    assert send_admin_command(fleet, "resume").returncode == 0
    send_request(fleet)

# SPDX-License-Identifier: Apache-2.0
"""A report's warnings reach the caller through every interface of request and serve."""

import json
import socket
import subprocess

import pytest

from harness import channel, commands, entries, fake_node
from serve_helpers import fetch, make_stream_app

# The warnings of every report from the cluster fixture.
BASELINE_CODES = "unwitnessed, software-tpm"


def run_on_every_candidate(intercepted):
    return [intercepted.process(index) for index in range(len(intercepted.nodes))][0]


@pytest.mark.parametrize(
    "options", [[], ["-s"], ["-s", "--json", "{}"], ["-s", "-o", "output"]], ids=" ".join
)
def test_warning_request_missing_candidate_prints_every_warning(
    cluster, malicious_gateway, options
):
    malicious_gateway.attack = run_on_every_candidate
    result = cluster.device.request("--gateway", malicious_gateway.url, *options, "llm")
    assert (result.status, len(cluster.sessions)) == (0, 3)
    assert result.report["warnings"][0]["code"] == "missing-candidate"
    for warning in result.report["warnings"]:
        assert " ".join(result.text.split()).count(warning["message"]) == 1


@pytest.mark.parametrize("is_stream", [False, True])
def test_warning_serve_missing_candidate_is_in_header_and_log(
    cluster, start_serve, malicious_gateway, reports_directory, is_stream
):
    forged = {"relgate_warnings": "none", "relgate_report": "other"}
    cluster.set_app(
        make_stream_app([b"tides"], length=channel.STREAMED if is_stream else 5, **forged)
    )
    server, client = start_serve("--gateway", malicious_gateway.url, stderr=subprocess.PIPE)
    assert fetch(client)[0].headers["relgate-warnings"] == BASELINE_CODES
    malicious_gateway.attack = run_on_every_candidate
    response, body = fetch(client)
    assert (response.status, body) == (200, b"tides")
    assert response.headers.get_all("relgate-warnings") == [f"missing-candidate, {BASELINE_CODES}"]
    server.process.terminate()
    log, name = server.process.communicate()[1], response.headers["relgate-report"]
    for warning in json.loads((reports_directory / name).read_bytes())["warnings"]:
        assert f"{name}: warning: {warning['code']}: {warning['message']}\n" in log


def test_warning_serve_failed_request_has_header(start_serve, malicious_gateway):
    malicious_gateway.attack = lambda intercepted: intercepted.process(0)[:-1]
    response, _ = fetch(start_serve("--gateway", malicious_gateway.url)[1])
    assert response.status == 502
    assert response.headers["relgate-warnings"] == f"missing-candidate, {BASELINE_CODES}"


def test_warning_serve_late_warning_is_in_trailer(cluster, start_serve):
    def app(session):
        session.read_body()
        session.record(entries.CALL, 1, b"search", ["GET", entries.URL, 0, [], -1], b"http/1.1")
        entries.record_peer(session, 1)
        session.record(entries.OUTCOME, 1, 200, True, b"")
        session.send_head()
        session.send(channel.BODY, b"first")
        session.record(entries.CALL, 2, b"plain", ["GET", plain_url, 0, [], -1], b"http/1.1")
        entries.record_peer(session, 2, root=b"")
        session.record(entries.OUTCOME, 2, 200, True, b"")
        session.send(channel.END)

    plain_url = "http://plain.test/"
    tools = {"search": {"url": entries.URL}, "plain": {"url": plain_url}}
    policy = {"role": "proxy", "apps": {"llm": {"command": ["cat"], "tools": [*tools]}}}
    nodes = [cluster.operator.create_node(policy | {"tools": tools}) for _ in range(2)]
    proxies = [cluster.operator.enter_context(fake_node.FakeNode(node, app)) for node in nodes]
    with commands.run_gateway(*proxies) as gateway:
        _, client = start_serve("--gateway", gateway.url)
        with socket.create_connection(
            (client.host, client.port), commands.TIMEOUT_SECONDS
        ) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
            head, _, trailer = connection.makefile("rb").read().decode().partition("first\r\n0\r\n")
    report_field, warnings_field, _, _ = trailer.split("\r\n")
    assert f"\r\nrelgate-warnings: untrusted-root, {BASELINE_CODES}\r\n" in head
    assert warnings_field == f"relgate-warnings: untrusted-root, plain-http, {BASELINE_CODES}"
    assert report_field.startswith("relgate-report: ") and report_field in head

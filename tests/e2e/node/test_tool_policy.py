# SPDX-License-Identifier: Apache-2.0
"""Which calls callout allows, to which addresses, and with which credentials."""

import base64
import json
import socket
import ssl
import urllib.parse

import pytest

from harness import mocks, network
from harness.in_guest.toolapp import Client, raises, send_request
from harness.toolpath import SECRETS, make_policy, rebuild_http1, run_app

pytestmark = pytest.mark.sanitized

SECRET = "s3cret/+value"


def list_urls(calls):
    return [call["url"] for call in calls]


def serialize_with_entries(report):
    return json.dumps(report).encode() + base64.b64decode(report["evidence"]["entries"])


def test_tool_denied_name_is_never_resolved(guest, dns, serve):
    tool = serve(80)
    guest.start_relgate(make_policy(ok={"url": "http://ok.test/v1/", "methods": ["GET"]}))

    def app():
        import socket

        assert raises(socket.gaierror, lambda: socket.getaddrinfo("direct.test", 80))
        send_request("http://plain.test/a").assert_status(
            403, "add one with 'url: http://plain.test/'"
        )
        Client().start_tls("tls.test").send_request("/b?c").assert_status(
            403, "'url: https://tls.test/'"
        )
        Client().open_tunnel("ssh.test:22").close()
        client = Client()
        client.send_request("http://ok.test/v1/q", "POST", body="words").assert_status(
            403, "'methods'"
        )
        client.send_request("http://ok.test/v10").assert_status(403, "only paths under /v1/")
        client.send_request("http://ok.test/v1/q").assert_status(200)

    report = run_app(guest, app)
    assert dns.names == {"ok.test"}
    assert tool.received == rebuild_http1(*report["outboundCalls"])
    assert set(list_urls(report["refusedCalls"])) == {
        *("http://plain.test/a", "https://tls.test/b?c", "ssh.test:22"),
        *("http://ok.test/v1/q", "http://ok.test/v10"),
    }
    assert 53 in {denial["port"] for denial in report["denied"]}
    (lookup,), (dns_connection, tool_connection) = report["lookups"], report["connections"]
    assert (lookup["name"], dns_connection["class"], tool_connection["class"]) == (
        "ok.test",
        "lookup",
        "tool",
    )
    assert lookup["entry"] < dns_connection["entry"]


def test_tool_checked_url_equals_resolved_sent_and_recorded_url(guest, dns, serve, authority):
    tool, other = serve(80), serve(8080)
    secure = serve(443, tls=authority.make_tls_context("tls.test", "other.test"))
    guest.start_relgate(
        make_policy(
            ok="http://*.ok.test/v1/",
            tls={"url": "https://tls.test/", "ca": authority.pem},
            other={"url": "https://other.test/", "ca": authority.pem},
        )
    )

    def app():
        import ssl

        hosts = ["ok.test", "xok.test", "ok.test.other.test", "a.ok.test.other.test", "[a.ok.test]"]
        hosts += ["a.ok.test@b.test", "b.test@a.ok.test", "a\0.ok.test", "\xe9.ok.test"]
        hosts += ["a.ok.test:8080", "a.ok.test:443", "tls.test", "tls.test:443"]
        paths = ["/v1/../x", "/v1/%2e%2E/x", "/v1/..%2fx", "/v1%2fx", "/v1/a\\..\\..\\x"]
        for url in [f"{host}/v1/" for host in hosts] + [f"a.ok.test{path}" for path in paths]:
            assert send_request(f"http://{url}").status in (400, 403), url
        Client().start_tls("a.ok.test", 80).send_request("/v1/").assert_status(403)
        Client().open_tunnel("tls.test:443").send_request("/").assert_status(403)

        assert raises(
            ssl.SSLError, lambda: Client().start_tls("tls.test", server_name="other.test")
        )
        client = Client().start_tls("tls.test")
        client.send_request("/", headers="Host: other.test\r\n").assert_status(403, "Host header")
        client.send_request("https://other.test/").assert_status(403)
        client.send_request("other.test:443", "CONNECT").assert_status(403)
        send_request("http://a.ok.test/v1/", headers="Host: b.ok.test\r\n").assert_status(
            403, "Host header"
        )

        send_request(
            "HTTP://A.OK.Test.:80/v1/a%2Fb?Q=..", headers="Host: a.OK.test.\r\n"
        ).assert_status(200)
        Client().start_tls("TLS.test").send_request(
            "/", headers="Host: tls.test:443\r\n"
        ).assert_status(200)

    report = run_app(guest, app)
    plain, tunnelled = report["outboundCalls"]
    assert (
        dns.names == {"a.ok.test", "tls.test"} == {lookup["name"] for lookup in report["lookups"]}
    )
    assert plain["url"] == "http://a.ok.test/v1/a%2Fb?Q=.."
    assert tool.received == b"GET /v1/a%2Fb?Q=.. HTTP/1.1\r\nhost: a.ok.test\r\n\r\n"
    assert secure.received == rebuild_http1(tunnelled) and not other.connections
    assert sum(refusal["count"] for refusal in report["refusedCalls"]) == 25
    assert any(
        "handshake names other.test" in refusal["reason"] for refusal in report["refusedCalls"]
    )


def test_tool_resolved_address_is_checked_at_connect(guest, dns, serve):
    def rebind_name(call):
        dns.records["moves.test"] = [network.OUTSIDE6]
        call.reply(headers={"Connection": "close"})

    tool = serve(80, rebind_name)
    dns.records |= {"loop.test": ["127.0.0.1", "::1"], "none.test": []}
    dns.records["mixed.test"] = [network.OUTSIDE, network.OUTSIDE6]
    guest.start_relgate(
        make_policy(
            public={"url": "http://*.test/", "addresses": None},
            literal={"url": "http://192.0.2.1/", "addresses": None},
            moves="http://moves.test/",
            mixed={"url": "http://mixed.test/", "addresses": [network.OUTSIDE6]},
        )
    )

    def app():
        send_request("http://private.test/").assert_status(403, "192.0.2.1, which is not public")
        send_request("http://loop.test/").assert_status(403, "'addresses' of tool 'public'")
        send_request("http://192.0.2.1/").assert_status(403, "not public")
        send_request("http://none.test/").assert_status(502, "none.test: the name has no address")
        send_request("http://moves.test/").assert_status(200)
        send_request("http://moves.test/").assert_status(403, "2001:db8::1, which is not listed")
        send_request("http://mixed.test/").assert_status(200)

    report = run_app(guest, app)
    assert [call.get_header("host") for call in tool.calls] == ["moves.test", "mixed.test"]
    assert [":" in connection.address for connection in tool.connections] == [False, True]
    tool_connections = [
        connection["address"]
        for connection in report["connections"]
        if connection["class"] == "tool"
    ]
    assert tool_connections == [network.OUTSIDE, network.OUTSIDE6]


def test_tool_unreachable_address_falls_back_to_next(guest, dns, serve):
    tool = serve(80)
    dns.records["two.test"] = ["192.0.2.77", network.OUTSIDE6]
    dns.records["shut.test"] = [network.OUTSIDE, network.OUTSIDE6]
    any_mock_address = {"addresses": ["192.0.2.0/24", "2001:db8::/64"]}
    guest.start_relgate(
        make_policy(
            two={"url": "http://two.test/", **any_mock_address},
            shut={"url": "http://shut.test:81/", **any_mock_address},
            literal={"url": "http://[2001:db8::1]/", **any_mock_address},
        )
    )

    def app():
        send_request("http://two.test/").assert_status(200)
        send_request("http://shut.test:81/").assert_status(502, "192.0.2.1:81: Connection refused")
        send_request("http://[2001:DB8:0::1]/").assert_status(200)

    report = run_app(guest, app)
    assert [call.get_header("host") for call in tool.calls] == ["two.test", "[2001:db8::1]"]
    attempts = [(c["address"], c["port"]) for c in report["connections"] if c["class"] == "tool"]
    v4, v6 = network.OUTSIDE, network.OUTSIDE6
    assert attempts == [("192.0.2.77", 80), (v6, 80), (v4, 81), (v6, 81), (v6, 80)]


def test_tool_credential_reaches_only_its_tool(guest, dns, serve):
    def redirect(call):
        if call.target.startswith("/to/"):
            location = f"http://{call.target.removeprefix('/to/')}"
            nested = urllib.parse.quote(location.replace("%2F", "%2f"), safe="")
            headers = {"Location": location, "Link": f"</login?next={nested}>"}
            call.reply(location.encode(), 302, headers)
        else:
            call.reply()

    tool = serve(80, redirect)
    tools = make_policy(
        header={"url": "http://h.test/", "credential": {"header": "X-Key", "secret": "key"}},
        query={"url": "http://q.test/", "credential": {"query": "key", "secret": "key"}},
        bare="http://bare.test/",
    )
    guest.run(["rm", "-f", f"{SECRETS}/key"])
    assert f"put it in {SECRETS}/key" in guest.start_relgate(tools, check=False).stderr
    guest.write(f"{SECRETS}/key", f"\ufeff{SECRET}\r\n")
    assert "chmod 600" in guest.start_relgate(tools, check=False).stderr
    guest.run(["chmod", "600", f"{SECRETS}/key"])
    guest.start_relgate(tools)

    follow = "curl -sL -w '%{http_code} %{url_effective}\\n' -o /dev/null"
    result, report = guest.run_request(f"""
        {follow} -H 'X-Key: mine' http://h.test/to/bare.test/1
        {follow} http://h.test/to/unlisted.test/2
        {follow} 'http://q.test/to/bare.test/3?k%65y=mine&q=tides&key'
        {follow} -X TRACE http://h.test/
        cat {SECRETS}/key || true
    """)
    encoded = "s3cret%2F%2Bvalue"
    stars = "*" * len(encoded)
    assert [
        (call.get_header("host"), call.target, call.get_header("x-key")) for call in tool.calls
    ] == [
        ("h.test", "/to/bare.test/1", SECRET),
        ("bare.test", "/1", "mine"),
        ("h.test", "/to/unlisted.test/2", SECRET),
        ("q.test", f"/to/bare.test/3?q=tides&key={encoded}", None),
        ("bare.test", f"/3?q=tides&key={stars}", None),
    ]
    assert tool.received.count(b"mine") == 1 and "unlisted.test" not in dns.names
    assert [line[:3] for line in result.stdout.splitlines()] == ["200", "403", "200", "403"]
    assert list_urls(report["refusedCalls"]) == ["http://unlisted.test/2", "http://h.test/"]
    by_header, by_query = {"header": "x-key", "secret": "key"}, {"query": "key", "secret": "key"}
    credentials = [call.get("credential") for call in report["outboundCalls"]]
    assert credentials == [by_header, None, by_header, by_query, None]
    output = guest.run_request(["curl", "-si", "http://q.test/to/bare.test/4"])[0].stdout
    assert "key%3D***" in output and "s3cret" not in output
    assert (
        b"s3cret" not in serialize_with_entries(report) + (result.stdout + result.stderr).encode()
    )


def test_tool_invalid_certificate_receives_no_data(guest, dns, serve, authority, tmp_path):
    untrusted_authority = mocks.Authority(tmp_path)
    contexts = {
        8441: authority.make_tls_context("tool.test", days=-1),
        8442: authority.make_tls_context("other.test"),
        8443: untrusted_authority.make_tls_context("tool.test"),
        8444: authority.make_tls_context("tool.test"),
        8445: authority.make_tls_context("tool.test"),
    }
    *bad, good = [serve(port, tls=context) for port, context in contexts.items()]
    tools = {f"t{p}": {"url": f"https://tool.test:{p}/", "ca": authority.pem} for p in contexts}
    tools["t8444"]["ca"] = None
    guest.start_relgate(make_policy(**tools))

    def app():
        expected_errors = ["has expired", "hostname mismatch", "local issuer", "local issuer"]
        for port, expected_error in enumerate(expected_errors, 8441):
            Client().start_tls("tool.test", port).send_request(
                "/", "POST", body="words"
            ).assert_status(502, expected_error)
        Client().start_tls("tool.test", 8445).send_request("/", "POST", body="words").assert_status(
            200
        )
        # Certificates for an address, and for a name too long to be a common name.
        for host in ["192.0.2.1", "[2001:db8::1]", "a" * 63 + ".tool.test"]:
            Client().start_tls(host).send_request("/").assert_status(403)

    report = run_app(guest, app)
    assert [(len(tool.connections), tool.received) for tool in bad] == [(1, b"")] * 4
    assert [call.body for call in good.calls] == [b"words"]
    assert ["protocol" in call for call in report["outboundCalls"]] == [False] * 4 + [True]

    pinned = ["curl", "-sS", "--pinnedpubkey", f"sha256//{'A' * 43}=", "https://tool.test:8445/"]
    result, report = guest.run_request(pinned, check=False)
    assert result.returncode and "cannot pin" in report["refusedCalls"][0]["reason"]


def test_tool_client_certificate_is_presented_and_session_resumed(guest, dns, serve, authority):
    def record_client(call):
        clients.append((call.sock.getpeercert()["subjectAltName"][0][1], call.sock.session_reused))
        call.reply(headers={"Connection": "close"})
        call.sock.shutdown(socket.SHUT_WR)

    clients = []
    context = authority.make_tls_context("tool.test")
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(authority.path)
    serve(443, record_client, context)
    guest.write(f"{SECRETS}/node", authority.issue(["node.test"]).read_text(), 0o600)
    with_certificate = {"url": "https://tool.test/known", "certificate": {"secret": "node"}}
    ca = {"ca": guest.write("/tmp/tool-ca.pem", authority.pem)}
    guest.start_relgate(
        make_policy(known=with_certificate | ca, unknown={"url": "https://tool.test/"} | ca)
    )
    guest.run_request(["curl", "-sSf", "https://tool.test/known"])
    result, _ = guest.run_request(
        ["curl", "-sS", "https://tool.test/known", "https://tool.test/else"]
    )
    assert clients == [("node.test", False), ("node.test", True)]
    assert "relgate: tool.test: " in result.stdout


def test_tool_dataset_query_is_recorded_by_name_and_size(guest, dns, serve):
    tool = serve(80, lambda call: call.reply())
    guest.start_relgate(
        make_policy(pir={"url": "http://pir.test/", "dataset": "places"}, ok="http://ok.test/")
    )

    def app():
        send_request("http://pir.test/q", "POST", body="ciphertext" * 1000).assert_status(200)
        send_request("http://ok.test/q", "POST", body="plaintext").assert_status(200)

    report = run_app(guest, app)
    dataset_call, plain_call = report["outboundCalls"]
    assert tool.calls[0].body == b"ciphertext" * 1000
    assert (dataset_call["dataset"], dataset_call["bodySize"], "body" in dataset_call) == (
        "places",
        10000,
        False,
    )
    assert plain_call["body"] == "plaintext" and "dataset" not in plain_call
    assert b"plaintext" in serialize_with_entries(
        report
    ) and b"ciphertext" not in serialize_with_entries(report)

# SPDX-License-Identifier: Apache-2.0
"""relgate-gateway: discovery, health, load and failover, with fake nodes."""

import concurrent.futures
import contextlib
import http.client
import random
import signal
import socket
import subprocess
import urllib.request

import cbor2
import pytest

from harness import channel, commands, fake_node, host, network
from harness.dns_and_load_balancer import run_dnsmasq, run_load_balancer

URL = "http://llm/"


def list_bundles(gateway, query=""):
    with urllib.request.urlopen(f"{gateway.url}/v1/bundles{query}") as response:
        return {
            f"127.0.0.1:{endpoint[1]}": bundle
            for endpoint, bundle in cbor2.loads(response.read())[1]
        }


def post_request(gateway, body, nodes):
    with contextlib.closing(http.client.HTTPConnection(gateway.address, timeout=60)) as connection:
        connection.request("POST", "/v1/request", body, {"Relgate-Nodes": nodes})
        response = connection.getresponse()
        return response.status, response.read()


def capture_request(cluster, serve, *options):
    """Return the body and Relgate-Nodes header of a request that was sent only to a mock."""
    with urllib.request.urlopen(f"{cluster.gateway.url}/v1/bundles") as response:
        listing = response.read()
    mock_gateway = serve(0, lambda call: call.reply(listing, 200 if call.method == "GET" else 502))
    cluster.device.request("--gateway", f"http://127.0.0.1:{mock_gateway.port}", *options, URL)
    return mock_gateway.calls[1].body, mock_gateway.calls[1].get_header("relgate-nodes")


def test_gateway_list_follows_health_and_service(cluster):
    all_bundles = {node.address: node.bundle for node in cluster.nodes}
    assert (
        list_bundles(cluster.gateway)
        == list_bundles(cluster.gateway, "?service=llm")
        == all_bundles
    )
    assert list_bundles(cluster.gateway, "?service=other") == {}
    cluster.nodes[0].status_overrides["/v1/bundle"] = 503
    cluster.gateway.wait_until_advertised(*cluster.nodes[1:])
    assert set(list_bundles(cluster.gateway, "?service=llm")) == {
        node.address for node in cluster.nodes[1:]
    }
    assert cluster.gateway.get_nodes()[cluster.nodes[0].address]["error"].startswith(
        "the node answered 503"
    )


def test_gateway_broken_reused_connection_is_not_retried(cluster, serve):
    with urllib.request.urlopen(f"{cluster.gateway.url}/v1/bundles") as response:
        listing = response.read()

    def handle_call(call):
        call.reply(listing) if call.method == "GET" else call.sock.shutdown(socket.SHUT_RDWR)

    gateway = serve(0, handle_call)
    result = cluster.device.request(
        "--gateway", f"http://127.0.0.1:{gateway.port}", "-d", "tides", URL
    )
    assert result.status == 1 and "closed the connection without an answer" in result.text
    get_call, post_call = gateway.calls
    assert post_call.method == "POST" and post_call.connection is get_call.connection


def test_gateway_nodes_file_is_reloaded_and_invalid_one_is_ignored(cluster, serve, tmp_path):
    a, b, c = (node.address for node in cluster.nodes)
    path, log = tmp_path / "nodes", tmp_path / "log"

    def replace_nodes_file(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").rename(path)

    replace_nodes_file(f"\ufeff# racks\r\n{a}  # one\r\n\r\n{b}")
    with (
        log.open("w") as log_file,
        commands.run_gateway(options=["--nodes", path], stderr=log_file) as gateway,
    ):
        gateway.wait_until_advertised(a, b)
        replace_nodes_file(f"{b}\n{c}:1\n")
        host.wait_for(lambda: f"{path}:2: " in log.read_text(), "the error message")
        assert set(list_bundles(gateway)) == {a, b}
        body, nodes = capture_request(cluster, serve)
        replace_nodes_file("")
        gateway.wait_until_advertised()
        # A device that fetched the list a moment ago is still served.
        assert post_request(gateway, body, nodes)[0] == 200


def test_gateway_srv_records_are_reloaded_and_survive_dns_outage(cluster, tmp_path):
    port, log, nodes = (
        network.allocate_port(),
        tmp_path / "log",
        [node.address for node in cluster.nodes],
    )
    options = ["--srv", "_relgate._tcp.fleet.test", "--resolver", f"127.0.0.1:{port}"]
    with log.open("w") as log_file, contextlib.ExitStack() as stack:
        with run_dnsmasq(port, nodes[:2]):
            gateway = stack.enter_context(commands.run_gateway(options=options, stderr=log_file))
            gateway.wait_until_advertised(*nodes[:2])
        host.wait_for(lambda: "cannot look up" in log.read_text(), "the error message")
        assert set(list_bundles(gateway)) == set(nodes[:2])
        with run_dnsmasq(port, nodes[1:]):
            gateway.wait_until_advertised(*nodes[1:])


def test_gateway_new_stream_goes_to_least_loaded_node(cluster, pausing_app):
    with contextlib.ExitStack() as stack:
        for count in range(1, 7):
            process = stack.enter_context(cluster.device.start("request", URL))
            stack.callback(pausing_app.release.set)
            assert process.stdout.read(5) == b"first"
            loads = [len(node.sessions) for node in cluster.nodes]
            assert (sum(loads), max(loads) - min(loads) <= 1) == (count, True)
        assert [node["streams"] for node in cluster.gateway.get_nodes().values()] == [2, 2, 2]


def test_gateway_refused_request_fails_over_to_next_candidate(cluster):
    for node in cluster.nodes[:2]:
        node.status_overrides["/v1/request"] = 503
    result = cluster.device.request("--strict", "-d", "once", URL)
    assert (result.status, result.states[cluster.nodes[2].name]) == (0, "processed"), result.text

    cluster.nodes[2].status_overrides["/v1/request"] = 503
    result = cluster.device.request(URL)
    assert (result.status, len(cluster.sessions)) == (1, 1)
    assert "the gateway answered 503: no candidate took the request: node 127.0.0.1" in result.text


def test_gateway_dead_candidate_is_missing_and_fails_strict(cluster):
    with contextlib.ExitStack() as stack:
        with fake_node.FakeNode(cluster.nodes[0].attested) as stopped_node:
            rarely_probing_gateway = commands.run_gateway(
                stopped_node, cluster.nodes[1], options=["--interval", "1000"]
            )
            gateway = stack.enter_context(rarely_probing_gateway)
        for options, status in (([], 0), (["--strict"], 1)):
            result = cluster.device.request("--gateway", gateway.url, *options, URL)
            assert result.states == {
                stopped_node.name: "missing",
                cluster.nodes[1].name: "processed",
            }
            assert result.report["complete"] and not result.report["allCandidatesAccounted"]
            assert result.status == status


def test_gateway_replayed_request_runs_once(cluster, serve):
    body, nodes = capture_request(cluster, serve)
    assert post_request(cluster.gateway, body, nodes)[0] == 200
    status, response_body = post_request(cluster.gateway, body, nodes)
    assert (status, b"replay" in response_body, len(cluster.sessions)) == (409, True, 1)


def test_gateway_request_already_run_on_node_is_refused(cluster, serve):
    body, nodes = capture_request(cluster, serve)
    assert post_request(commands.Listener(None, nodes.split(", ")[-1]), body, nodes)[0] == 200
    assert (post_request(cluster.gateway, body, nodes)[0], len(cluster.sessions)) == (409, 1)


def test_gateway_unknown_node_is_not_dialled(cluster, serve):
    other = serve()
    body, _ = capture_request(cluster, serve, "--candidates", "1")
    status, response_body = post_request(cluster.gateway, body, f"127.0.0.1:{other.port}")
    assert (status, b"knows none of them" in response_body, other.connections) == (503, True, [])


def test_gateway_malformed_request_gets_400_with_cause(cluster, serve):
    valid_body, nodes = capture_request(cluster, serve)
    for body, nodes_header, cause in (
        (valid_body, "", b"relgate-nodes: the list of nodes is missing"),
        (valid_body, "node.test:1", b"not an address and port"),
        (valid_body, ",".join([nodes] * 3), b"more than 8 nodes"),
        (valid_body, nodes.split(",")[0], b"3 wraps, but relgate-nodes names 1"),
        (b"", nodes, b"ended before the hello was complete"),
        (valid_body[:100], nodes, b"ended before the hello was complete"),
        (b'{"json": 1}', nodes, b"over the limit of 16384"),
        (channel.encode_frame(b"\x01\x82\x02\x80"), nodes, b"version 2"),
    ):
        status, response_body = post_request(cluster.gateway, body, nodes_header)
        assert (status, cause in response_body) == (400, True), response_body
    with socket.create_connection(cluster.gateway.address.split(":"), 60) as sock:
        sock.sendall(b"GET /healthz HTTP/1.1\r\nhost: g\r\n\r\n" * 2 + b"nonsense\r\n\r\n")
        responses = sock.makefile("rb").read()
    assert (responses.count(b" 200 "), responses.count(b" 400 ")) == (2, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "name the nodes"),
        (["--node", "a:b"], "is not HOST[:PORT]"),
        (["--nodes", "/absent"], "/absent"),
        (["--node", "127.0.0.1", "--interval", "0"], "--interval takes"),
        (["--node", "127.0.0.1", "--resolver", "a"], "--resolver takes"),
    ],
)
def test_gateway_invalid_option_exits_2(options, cause):
    result = subprocess.run(
        ["relgate-gateway", *options], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_gateway_sigterm_drains_open_requests(cluster, pausing_app):
    with commands.run_gateway(*cluster.nodes) as gateway:
        with cluster.device.start("request", "--gateway", gateway.url, URL) as process:
            assert process.stdout.read(5) == b"first"
            gateway.process.send_signal(signal.SIGTERM)
            port = int(gateway.address.split(":")[1])
            host.wait_for(lambda: not network.is_listening(port), "the listener to close")
            pausing_app.release.set()
            assert (process.stdout.read(), process.wait()) == (b"last", 0)
        assert gateway.process.wait(60) == 0


def test_gateway_two_instances_serve_behind_nginx_with_tls(
    cluster, authority, tmp_path, pausing_app
):
    tls, body = authority.issue(["localhost"]), random.Random(2).randbytes(8_000_000)
    request = cluster.device.request
    with (
        commands.run_gateway(*cluster.nodes) as second,
        run_load_balancer(tmp_path, [cluster.gateway, second], tls) as options,
    ):
        assert "certificate" in request(*options, URL).text
        options += ["--cacert", authority.path]
        assert "status 401" in request(*options[:2], *options[4:], URL).text
        with cluster.device.start("request", *options, URL) as process:
            assert process.stdout.read(5) == b"first"
            pausing_app.release.set()
            assert process.wait(60) == 0

        cluster.set_app(fake_node.echo)
        result = request(*options, "--strict", "--data-binary", "@-", URL, stdin=body)
        assert (result.status, result.body == body) == (0, True), result.text
        second.process.kill()
        second.process.wait()
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            results = list(pool.map(lambda n: request(*options, "-d", str(n), URL), range(6)))
        assert [(each.status, each.body) for each in results] == [(0, b"%d" % n) for n in range(6)]
        assert len(cluster.sessions) == 7

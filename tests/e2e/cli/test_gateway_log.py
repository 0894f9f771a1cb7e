# SPDX-License-Identifier: Apache-2.0
"""relgate-gateway's proxy for the transparency log, as devices and monitors use it."""

import concurrent.futures
import contextlib
import http.client
import socket
import subprocess
import threading

import pytest

from harness import commands, fake_node, host, network, tlog
from harness.attested import WORKER, sha256
from harness.dns_and_load_balancer import run_load_balancer

URL = "http://llm/"
TIMEOUT_SECONDS = 60
MAX_THREADS, MAX_PENDING_FILES = 8, 256


def get_prefix(origin="log.test"):
    return f"/v1/log/{sha256(origin.encode()).hex()}/"


def fetch(gateway, target):
    connection = http.client.HTTPConnection(gateway.address, timeout=TIMEOUT_SECONDS)
    with contextlib.closing(connection):
        connection.request("GET", target)
        response = connection.getresponse()
        return response.status, response.read()


def get_url(server):
    return f"http://127.0.0.1:{server.port}/"


def serve_directory(serve, directory):
    def send_file(call):
        file = directory / call.target.lstrip("/")
        call.reply(*((file.read_bytes(),) if file.exists() else (b"", 404)))

    return serve(0, send_file)


def start_node(operator, log_url):
    policy = WORKER | {"log": log_url} if log_url else WORKER
    return operator.enter_context(fake_node.FakeNode(operator.create_node(policy)))


def start_gateway_without_nodes(log_url):
    return commands.run_gateway(options=["--nodes", "/dev/null", "--log", log_url])


def grow_log(operator, node, gateway, entry_count=1):
    """Publish entries, and wait until the gateway lists a bundle at the new size."""
    operator.log.append_releases(entry_count)
    node.bundle = node.attested.get_bundle()
    host.wait_for(lambda: node.bundle in fetch(gateway, "/v1/bundles")[1], "the new bundle")


def get_evidence(directory):
    return list(directory.glob("**/*.evidence"))


@pytest.fixture
def log_server(operator, serve):
    return serve_directory(serve, operator.log.directory)


def test_gateway_log_device_reads_tiles_with_gateway_header_and_roots(
    operator, log_server, authority
):
    """The balancer answers 401 without the header, and only the gateway knows the log's URL."""
    node = start_node(operator, f"http://127.0.0.1:{network.allocate_port()}/")
    with (
        commands.run_gateway(node, options=["--log", get_url(log_server)]) as gateway,
        run_load_balancer(operator.directory, [gateway], authority.issue(["localhost"])) as options,
    ):
        device = commands.Device(operator, gateway.url)
        for entry_count in (1, 300):
            grow_log(operator, node, gateway, entry_count)
            result = device.request(*options, "--cacert", authority.path, URL)
            assert result.status == 0, result.text
    assert log_server.calls and not any(
        call.get_header("authorization") for call in log_server.calls
    )


def test_gateway_log_direct_url_gets_no_gateway_header(operator, log_server):
    node = start_node(operator, None)
    operator.trust_file = operator.save_file(operator.make_trust(url=get_url(log_server)))
    with commands.run_gateway(node) as gateway:
        device = commands.Device(operator, gateway.url)
        for _ in range(2):
            grow_log(operator, node, gateway)
            result = device.request("--gateway-header", "Authorization: secret", URL)
            assert result.status == 0, result.text
    assert log_server.calls and b"secret" not in log_server.received


def test_gateway_log_deleted_partial_tile_falls_back_to_full_tile(operator, log_server):
    node = start_node(operator, get_url(log_server))
    with commands.run_gateway(node) as gateway:
        device = commands.Device(operator, gateway.url)
        assert device.request(URL).status == 0
        grow_log(operator, node, gateway)
        operator.log.append_releases(300)
        result = device.request(URL)
    assert result.status == 0, result.text
    assert [call.target for call in log_server.calls] == ["/tile/0/000.p/4", "/tile/0/000"]


@pytest.mark.parametrize(
    ("log_status", "cause"),
    [
        (404, "HTTP status 404: the log has no file tile/0/000.p/4"),
        (500, "HTTP status 502: the gateway cannot read tile/0/000.p/4 from the log"),
        (None, "start relgate-gateway with --log URL"),
    ],
)
def test_gateway_log_unreadable_log_error_names_cause(operator, serve, log_status, cause):
    log_server = serve(0, lambda call: call.reply(status=log_status))
    node = start_node(operator, log_status and get_url(log_server))
    with commands.run_gateway(node) as gateway:
        device = commands.Device(operator, gateway.url)
        assert device.request(URL).status == 0
        grow_log(operator, node, gateway)
        result = device.request(URL)
    assert (result.status, cause in result.text) == (1, True), result.text
    assert len(node.sessions) == 1 and not get_evidence(device.directory)


def test_gateway_log_two_logs_are_selected_by_origin(operator, log_server, serve, tmp_path):
    other_log = tlog.Log(tmp_path / "other", origin="other.test")
    first_node, first_log = start_node(operator, get_url(log_server)), operator.log
    operator.log = other_log
    second_node = start_node(operator, get_url(serve_directory(serve, other_log.directory)))
    with commands.run_gateway(first_node, second_node) as gateway:
        for log in (first_log, other_log):
            expected = (200, log.checkpoint.encode())
            assert fetch(gateway, get_prefix(log.origin) + "checkpoint") == expected
        assert fetch(gateway, get_prefix("unknown.test") + "checkpoint")[0] == 503


def test_gateway_log_failing_mirror_fails_over(operator, serve):
    mirrors = [serve_directory(serve, operator.log.directory) for _ in range(2)]
    nodes = [start_node(operator, get_url(mirror)) for mirror in mirrors]
    with commands.run_gateway(*nodes) as gateway:
        assert fetch(gateway, get_prefix() + "checkpoint")[0] == 200
        (first_mirror,) = (mirror for mirror in mirrors if mirror.calls)
        first_mirror.handler = lambda call: call.reply(status=500)
        for _ in range(3):
            assert fetch(gateway, get_prefix() + "checkpoint")[0] == 200
    assert len(first_mirror.calls) == 2


def test_gateway_log_noncanonical_path_is_not_forwarded(serve):
    log_server = serve(0, lambda call: call.reply(b"file"))
    valid_paths = ["checkpoint", "tile/0/000", "tile/7/x001/x234/067.p/255"]
    invalid_paths = """
        witnesses index/root checkpoint/ checkpoint?a ../checkpoint tile/ tile/0 tile/0/ tile/0/0
        tile/0/0000 tile/8/000 tile/-1/000 tile/00/000 tile/+0/000 tile/entries/000 tile/0/x001
        tile/0/x000/001 tile/0/001/002 tile/0/000.p/0 tile/0/000.p/256 tile/0/000.p/01
        tile/0/000.p/4294967297 tile/0/000/../../../witnesses tile/0/%30%30%30 tile//0/000
        tile/0/000?a tile/0/x018/x446/x744/x073/x709/x551/616
    """.split()
    invalid_targets = [get_prefix() + path for path in ("", *invalid_paths)]
    invalid_targets += ["/v1/log/checkpoint", f"/v1/log/{'A' * 64}/checkpoint"]
    with start_gateway_without_nodes(get_url(log_server) + "logs/a") as gateway:
        for path in valid_paths:
            assert fetch(gateway, get_prefix() + path) == (200, b"file")
        for target in invalid_targets:
            assert fetch(gateway, target)[0] in (400, 404), target
    assert [call.target for call in log_server.calls] == [f"/logs/a/{p}" for p in valid_paths]


@pytest.mark.parametrize(
    "reply_arguments", [(bytes(8193), 200), (b"", 302, {"Location": "/other"})]
)
def test_gateway_log_oversized_tile_or_redirect_answers_502(serve, reply_arguments):
    log_server = serve(0, lambda call: call.reply(*reply_arguments))
    with start_gateway_without_nodes(get_url(log_server)) as gateway:
        status, body = fetch(gateway, get_prefix() + "tile/0/000")
    assert (status, len(log_server.calls), b"127.0.0.1" in body) == (502, 1, False)


def test_gateway_log_stalled_upstream_keeps_gateway_responsive_and_bounded(serve):
    released = threading.Event()
    log_server = serve(0, lambda call: released.wait(TIMEOUT_SECONDS) and call.reply(b"tile"))
    with contextlib.ExitStack() as stack:
        gateway = stack.enter_context(start_gateway_without_nodes(get_url(log_server)))
        stack.callback(released.set)

        def request_tile(index):
            connection = http.client.HTTPConnection(gateway.address, timeout=TIMEOUT_SECONDS)
            stack.callback(connection.close)
            connection.request("GET", f"{get_prefix()}tile/0/{index:03}")
            return connection

        connections = [request_tile(index) for index in range(MAX_PENDING_FILES)]
        assert fetch(gateway, "/healthz")[0] == 200
        assert request_tile(MAX_PENDING_FILES).getresponse().status == 503
        connections.append(request_tile(0))
        request_tile(1).close()
        host.wait_for(lambda: len(log_server.calls) >= MAX_THREADS, "the first fetches")
        assert fetch(gateway, "/healthz")[0] == 200 and len(log_server.calls) == MAX_THREADS
        released.set()
        assert {connection.getresponse().read() for connection in connections} == {b"tile"}
    assert len(log_server.calls) == MAX_PENDING_FILES


def test_gateway_log_upstream_timeout_answers_504_and_stops_cleanly():
    with (
        socket.create_server(("127.0.0.1", network.allocate_port())) as silent_log,
        start_gateway_without_nodes(f"http://127.0.0.1:{silent_log.getsockname()[1]}") as gateway,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        response = pool.submit(fetch, gateway, get_prefix() + "checkpoint")
        silent_log.settimeout(TIMEOUT_SECONDS)
        with silent_log.accept()[0]:
            gateway.process.terminate()
            assert response.result()[0] == 504
            assert gateway.process.wait(TIMEOUT_SECONDS) == 0


@pytest.mark.parametrize("url", ["/var/lib/log", "ftp://log.test/", "http://log.test/?a"])
def test_gateway_log_invalid_url_exits_2(url):
    command = ["relgate-gateway", "--nodes", "/dev/null", "--log", url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert (result.returncode, "--log takes" in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(("content", "cause"), [(None, "000.p/4"), (bytes(128), "do not hash to")])
def test_log_monitor_bad_tile_stores_no_evidence(operator, log_server, content, cause):
    state = operator.directory / "state"
    command = "monitor", "--trust", operator.trust_file, "--state", state, get_url(log_server)
    operator.log.append_releases(3)
    assert tlog.run_unchecked(*command).returncode == 0
    operator.log.append_releases()
    tile = operator.log.directory / "tile/0/000.p/4"
    tile.write_bytes(content) if content else tile.unlink()
    result = tlog.run_unchecked(*command)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert not get_evidence(state)

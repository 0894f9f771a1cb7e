# SPDX-License-Identifier: Apache-2.0
"""Fixtures of the host-only tests."""

import contextlib
import http.client

import pytest

from fake_cluster import FakeCluster, PausingApp
from fake_service import run_service
from harness import attested, commands, fake_node, tlog
from harness.malicious_gateway import MaliciousGateway
from image_helpers import ImageBuilder


@pytest.fixture
def operator(tmp_path):
    with attested.Operator(tmp_path) as operator:
        yield operator


@pytest.fixture
def log(tmp_path):
    return tlog.Log(tmp_path / "log")


@pytest.fixture
def builder(tmp_path):
    return ImageBuilder(tmp_path)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with run_service(tmp_path_factory.mktemp("service")) as service:
        yield service


@pytest.fixture(scope="module")
def running_nodes(tmp_path_factory):
    """An operator and its three nodes, which are shared because attesting them is slow."""
    with attested.Operator(tmp_path_factory.mktemp("cluster")) as operator:
        booted = [operator.create_node() for _ in range(3)]
        yield operator, [operator.enter_context(fake_node.FakeNode(node)) for node in booted]


@pytest.fixture
def cluster(running_nodes):
    """The module's nodes, with a new gateway and device because both count failures."""
    operator, nodes = running_nodes
    for node in nodes:
        node.reset()
    with commands.run_gateway(*nodes) as gateway:
        yield FakeCluster(operator, nodes, gateway, commands.Device(operator, gateway.url))


@pytest.fixture
def pausing_app(cluster):
    app = PausingApp()
    cluster.set_app(app)
    yield app
    app.release.set()


@pytest.fixture
def start_serve(cluster, tmp_path):
    """start(*options, **popen) runs relgate serve, and returns it and a client connection."""
    environment = cluster.device.environment | {"XDG_STATE_HOME": str(tmp_path)}

    def starter(*options, **popen):
        command = "relgate", "serve", "--listen", "127.0.0.1:0", *options, "llm"
        server = stack.enter_context(commands.run_server(*command, env=environment, **popen))
        client = http.client.HTTPConnection(server.address, timeout=commands.TIMEOUT_SECONDS)
        stack.callback(client.close)
        return server, client

    with contextlib.ExitStack() as stack:
        yield starter


@pytest.fixture
def reports_directory(tmp_path):
    return tmp_path / "relgate/reports"


@pytest.fixture
def malicious_gateway(cluster):
    """A gateway that forwards unchanged until a test sets its .attack."""
    with MaliciousGateway([node.address for node in cluster.nodes]) as gateway:
        yield gateway

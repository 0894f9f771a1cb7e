# SPDX-License-Identifier: Apache-2.0
"""Upgrades and power loss under load, with two each of gateways, proxies and workers.

nginx balances the gateways, which find the nodes through dnsmasq. Any test can run alone; the last
one powers machines off.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import os
import subprocess
import threading
import types

import pytest

from harness import commands, host, network, node
from harness import fleet as fleets
from harness.agent_control import get_operator_key
from harness.commands import run_command
from harness.dns_and_load_balancer import run_dnsmasq, run_load_balancer
from harness.fleet import ASSISTANT

pytestmark = pytest.mark.slow

BALANCER_PORT = 8090
WEIGHTS = {"old": b"The old model has read this:\n", "new": b"The new model has read this:\n"}


class Deployment:
    def __init__(self, fleet, stack):
        self.fleet, self.key = fleet, fleet.directory / "operator.key"
        self.pairs = [(fleet.add_node(f"proxy{n}"), fleet.add_node(f"worker{n}")) for n in (1, 2)]
        self.addresses = [
            f"{fleet_node.address}:{node.PORT}" for fleet_node in fleet.nodes.values()
        ]
        self.images = {version: self._build(version) for version in WEIGHTS}

        port = network.allocate_port()
        stack.enter_context(run_dnsmasq(port, self.addresses))
        options = ["--srv", "_relgate._tcp.fleet.test", "--resolver", f"127.0.0.1:{port}"]
        options += ["--interval", "1"]
        self.gateways = [
            stack.enter_context(commands.run_gateway(options=options)) for _ in range(2)
        ]
        self.gateway_options = stack.enter_context(
            run_load_balancer(fleet.directory, self.gateways, port=BALANCER_PORT)
        )
        operator = types.SimpleNamespace(
            directory=fleet.directory, trust_file=fleet.operator_setup.trust_file
        )
        self.device = commands.Device(operator, self.gateway_options[1])
        self.numbers = itertools.count()

    def _build(self, version):
        fleet = self.fleet
        operators = {"operators": [get_operator_key(self.key)]}
        proxy = fleet.make_proxy_policy() | operators
        proxy["gateways"] = [f"http://{network.OUTSIDE}:{BALANCER_PORT}/nodes/"]
        proxy["apps"]["assistant"]["env"] = {"VERSION": version}
        worker = fleet.make_worker_policy() | operators
        images = (
            fleet.build_proxy(f"proxy-{version}", proxy),
            fleet.build_worker(f"worker-{version}", policy=worker, weights=WEIGHTS[version]),
        )
        fleet.operator_setup.publish(*(image.release for image in images))
        return images

    def boot(self, pair, version):
        for fleet_node, image in zip(pair, self.images[version], strict=True):
            fleet_node.boot(image.disk)

    def wait_until_all_advertised(self):
        for fleet_node in self.fleet.nodes.values():
            assert self.fleet.wait_for_proofs(fleet_node)["valid"]
        for gateway in self.gateways:
            gateway.wait_until_advertised(*self.addresses)

    def drain(self, fleet_node):
        trust = ("--trust", self.fleet.operator_setup.trust_file)
        run_command("relgate", "node", "drain", "--key", self.key, *trust, fleet_node.address)

    def send_request(self):
        prompt = f"question {next(self.numbers)}"
        result = self.device.request(*self.gateway_options, "-d", prompt, ASSISTANT)
        search_result = f'search.test found 3 pages for "{prompt}".\n'.encode()
        result.version = next(
            (v for v in WEIGHTS if result.body == WEIGHTS[v] + search_result), None
        )
        return result

    @contextlib.contextmanager
    def generate_load(self):
        """Send requests from two threads, then check that none reached the tool twice."""
        results, stop_event = [], threading.Event()

        def send_requests():
            for _ in range(2000):
                if stop_event.wait(0.2):
                    return
                results.append(self.send_request())

        with concurrent.futures.ThreadPoolExecutor() as pool:
            users = [pool.submit(send_requests) for _ in range(2)]
            try:
                yield results
            finally:
                stop_event.set()
            for user_future in users:
                user_future.result()
        assert max(collections.Counter(c.body for c in self.fleet.tool.calls).values()) == 1
        print(f"{len(results)} requests, {sum(not result.version for result in results)} failed")


def wait_for_results(results, count, version):
    start = len(results)
    host.wait_for(
        lambda: sum(result.version == version for result in results[start:]) >= count,
        f"{count} responses of the {version} model",
        node.TIMEOUT_SECONDS,
    )


@pytest.fixture(scope="module")
def deployment(no_guest):
    with fleets.start(host.BUILD / "e2e/rollout") as fleet, contextlib.ExitStack() as stack:
        deployment = Deployment(fleet, stack)
        for pair in deployment.pairs:
            deployment.boot(pair, "old")
        fleet.publish_firmware(deployment.pairs[0][1])
        deployment.wait_until_all_advertised()
        host.wait_for(
            lambda: all(deployment.send_request().version for _ in range(3)),
            "three consecutive responses",
            node.TIMEOUT_SECONDS,
        )
        yield deployment


@pytest.mark.needs(fetch=["peers"])
def test_rollout_openai_sdk_streams_from_booted_node(deployment):
    serve_command = (
        "relgate",
        "serve",
        "--listen",
        "127.0.0.1:0",
        *deployment.gateway_options,
        "llm",
    )
    with commands.run_server(*serve_command, env=deployment.device.environment) as server:
        settings = {"OPENAI_BASE_URL": f"{server.url}/cgi-bin/chat", "OPENAI_API_KEY": "unused"}
        command = [
            host.fetch_cached("peers") / "bin/python",
            host.ROOT / "tests/e2e/clients/chat.py",
        ]
        assert subprocess.check_output(command, env=os.environ | settings) == b"high\ntide\n"


def test_rollout_upgrade_and_rollback_fail_no_request(deployment):
    with deployment.generate_load() as results, concurrent.futures.ThreadPoolExecutor() as pool:
        for version in ("new", "old"):
            for pair in deployment.pairs:
                list(pool.map(deployment.drain, pair))
                deployment.boot(pair, version)
                deployment.wait_until_all_advertised()
            wait_for_results(results, 2, version)
    assert [result.text for result in results if result.status or not result.version] == []
    assert {result.version for result in results} == set(WEIGHTS)


def test_rollout_power_loss_requests_succeed_or_report_error(deployment):
    proxy, worker = deployment.pairs[0]
    with deployment.generate_load() as results:
        for kill in (deployment.gateways[0].process.kill, proxy.stop, worker.stop):
            wait_for_results(results, 2, "old")
            kill()
        wait_for_results(results, 4, "old")
    for result in results:
        if result.status:
            assert result.status == 1 and "relgate: " in result.text
            assert not result.report.get("complete") or not result.version
        elif not result.version:
            # The app got an error, and the report marks the worker call as failed.
            assert any(call.get("error") for call in result.report["workerCalls"]), result.text

# SPDX-License-Identifier: Apache-2.0
"""Two fake proxies and a fake worker, from which a real device saves signed reports."""

import contextlib
import dataclasses

from harness import attested, commands, fake_node
from harness.entries import (
    URL,
)


@dataclasses.dataclass
class FakeService:
    operator: attested.Operator
    proxies: list[fake_node.FakeNode]
    worker: fake_node.FakeNode
    device: commands.Device

    def send_request(self, record):
        """Send a request, for which record(session) adds the proxy's REL entries."""

        def app(session):
            session.reply(session.read_body())
            record(session)

        for proxy in self.proxies:
            proxy.reset(app)
        return self.device.request("-s", "-d", "tides", "http://assistant/")

    def verify(self, content, *options):
        """Run report verify on content. Return the exit status, and stdout and stderr together."""
        status, output, error = self.device.run(
            "report", "verify", *options, self.operator.save_file(content)
        )
        return status, output.decode() + error


@contextlib.contextmanager
def run_service(directory):
    with attested.Operator(directory) as operator:
        policy = {
            "role": "proxy",
            "apps": {"assistant": {"command": ["cat"], "tools": ["search"], "workers": ["llm"]}},
            "tools": {"search": {"url": URL, "credential": {"header": "x-key", "secret": "key"}}},
            "log": "http://192.0.2.1/log/",
            "gateways": ["http://192.0.2.1:8000/"],
            "trust": operator.make_trust("software-tpm"),
        }
        apps = {name: {"command": ["cat"]} for name in ("llm", "moderation")}
        policies = [policy, policy, {"role": "worker", "apps": apps}]
        booted = [operator.create_node(each) for each in policies]
        *proxies, worker = [operator.enter_context(fake_node.FakeNode(node)) for node in booted]
        with commands.run_gateway(*proxies) as gateway:
            yield FakeService(operator, proxies, worker, commands.Device(operator, gateway.url))

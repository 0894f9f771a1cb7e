# SPDX-License-Identifier: Apache-2.0
"""Three fake nodes behind a real gateway, and a device that trusts them."""

import dataclasses
import threading

from harness import attested, channel, commands, fake_node


@dataclasses.dataclass
class FakeCluster:
    operator: attested.Operator
    nodes: list[fake_node.FakeNode]
    gateway: commands.Listener
    device: commands.Device

    def set_app(self, app):
        for node in self.nodes:
            node.reset(app)

    @property
    def sessions(self):
        return [session for node in self.nodes for session in node.sessions]


class PausingApp:
    """An app that sends "first", and "last" only once it is released."""

    def __init__(self):
        self.release = threading.Event()

    def __call__(self, session):
        session.read_body()
        session.send_head()
        session.send(channel.BODY, b"first")
        assert self.release.wait(commands.TIMEOUT_SECONDS)
        session.send(channel.BODY, b"last")
        session.send(channel.END)

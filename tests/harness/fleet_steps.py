# SPDX-License-Identifier: Apache-2.0
"""Setup steps and checks that several fleet test files share."""

from typing import Any, Protocol

from .fleet import WEIGHTS, Fleet
from .images import Image
from .node import Node


class UnwrapCounter(Protocol):
    @property
    def unwrap_count(self) -> int: ...


def publish_and_boot(fleet: Fleet, node: Node, image: Image) -> dict[str, Any]:
    """Log image and the firmware, boot node, and inspect its bundle once that has the proofs."""
    fleet.operator_setup.publish(image.release)
    node.boot(image.disk)
    fleet.publish_firmware(node)
    return fleet.wait_for_proofs(node)


def assert_ten_worker_calls_unwrap_once(
    fleet: Fleet, proxy_tpm: UnwrapCounter, worker_tpm: UnwrapCounter
) -> None:
    """Send a request that calls the worker ten times. An earlier one must have called it too."""
    proxy_count, worker_count = proxy_tpm.unwrap_count, worker_tpm.unwrap_count
    result = fleet.request("http://assistant/cgi-bin/repeat", b"")
    assert result.body.decode() == WEIGHTS * 10 and len(result.report["workerCalls"]) == 10
    assert proxy_tpm.unwrap_count == proxy_count + 1
    # The worker may still cache the earlier request's shared secret, which can expire midway.
    assert 0 < worker_count <= worker_tpm.unwrap_count <= worker_count + 1

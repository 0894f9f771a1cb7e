# SPDX-License-Identifier: Apache-2.0
"""Helpers for tests of the device's failure history for a gateway."""

import json

# The device stops sending after this many failures in the shortest window.
FAILURE_LIMIT = 20


def send_request(device, *options):
    return device.request("-s", *options, "llm")


def get_failure_counts(device):
    """Return (missing NACK count, missing final entry count) for the longest window."""
    status, output, _ = device.run("gateway", "status", "--json")
    description = json.loads(output)
    assert status == description["stopped"]
    return tuple(description["windows"][-1][key] for key in ("missingNack", "noFinalEntry"))


def get_history_path(device):
    [path] = (device.directory / "relgate/gateways").iterdir()
    return path


def edit_history(device, **fields):
    path = get_history_path(device)
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def withhold_all_nacks(intercepted):
    return intercepted.process(0)

# SPDX-License-Identifier: Apache-2.0
"""Read a node's Prometheus metrics."""

import re

from . import network
from .network import send_http_request

METRICS_PORT = 9464


def get_metrics(address=network.GUEST):
    """Return the values by name and labels, without the prefix "relgate_"."""
    status, body = send_http_request(f"{address}:{METRICS_PORT}", "/metrics")
    assert status == 200
    pairs = re.findall(r"^relgate_(\S+) (\d+)$", body.decode(), re.M)
    return {name: int(value) for name, value in pairs}


def get_restart_counts(address=network.GUEST):
    """Return the nonzero restart counts, by process or app."""
    return {
        name.split('"')[1]: count
        for name, count in get_metrics(address).items()
        if "restarts_total" in name and count
    }

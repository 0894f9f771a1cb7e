# SPDX-License-Identifier: Apache-2.0
"""The metric that reports a backend's denials while no request is open."""

import re

from harness.agent_control import start_agent
from harness.host import wait_for

METRICS_PORT = 9100


def test_backend_denied_metric_names_only_the_offender(guest):
    """The offender exits after its attempt, which must not clear the metric."""
    attempt = "curl --silent --max-time 60 http://192.0.2.1:9000/; exit 3"
    apps = {
        "offender": {"backend": ["sh", "-c", attempt]},
        "quiet": {"backend": ["sh", "-c", "curl --silent http://127.0.0.1:9/; exit 4"]},
    }
    read_output = start_agent(guest, {"role": "worker", "apps": apps, "metrics": METRICS_PORT})
    wait_for(
        lambda: all(read_output().count(f"the backend of {name} ") >= 2 for name in apps),
        "each backend to exit twice",
        180,
    )
    metrics = guest.run(["curl", "--silent", f"http://127.0.0.1:{METRICS_PORT}/metrics"]).stdout
    assert re.findall(r'^relgate_backend_denied\{app="(\w+)"\} (\d+)$', metrics, re.M) == [
        ("offender", "1"),
        ("quiet", "0"),
    ]

# SPDX-License-Identifier: Apache-2.0
"""A proxy's cost per tool call. The client (curl) and the tool are not counted."""

import dataclasses
import functools
import json
import subprocess

from harness import host

from . import proxies
from .meter import PROGRAMS, count_instructions, run_shell
from .proxies import CALL_BYTES, DIRECTORY, PEER_ADDRESS, ROOT, TOOL_NAME

CLIENT_COUNT, SHORT_RUN_CALLS, LONG_RUN_CALLS = 16, 160, 1760
BULK_BYTES = 256 << 20
NODE, BUNDLE = "127.0.0.1:7443", DIRECTORY / "bundle"
# Each is a line of curl's configuration.
COMMON_OPTIONS = ["no-progress-meter", "http1.1", "fail", "fail-early", "output /dev/null"]
COMMON_OPTIONS += ['write-out "%{response_code} %{size_download}\\n"']
PARALLEL_OPTIONS = ["parallel", "parallel-immediate", f"parallel-max {CLIENT_COUNT}"]


@dataclasses.dataclass(frozen=True)
class Proxy:
    client: tuple  # a command that passes its stdin to curl as the configuration
    cgroup: str = "peer"
    excluded_cgroup: str | None = None

    def _measure_transfer(self, options, expected_output):
        def fetch():
            settings = "\n".join([*COMMON_OPTIONS, *options, ""])
            output = subprocess.check_output(self.client, input=settings, text=True)
            assert output == expected_output, output[-400:]

        return count_instructions(fetch, self.cgroup, self.excluded_cgroup)

    def _measure_calls(self, scheme, call_count):
        options = [
            f"data {'q' * CALL_BYTES}",
            f"url {scheme}://{TOOL_NAME}/call?n=[1-{call_count}]",
        ]
        return self._measure_transfer(
            [*PARALLEL_OPTIONS, *options], f"200 {CALL_BYTES}\n" * call_count
        )

    def measure_call(self, scheme):
        """Return the cost per call. Subtracting a short run cancels handshakes and the sandbox."""
        self._measure_calls(scheme, SHORT_RUN_CALLS)
        long_run = self._measure_calls(scheme, LONG_RUN_CALLS)
        short_run = self._measure_calls(scheme, SHORT_RUN_CALLS)
        return (long_run - short_run) / (LONG_RUN_CALLS - SHORT_RUN_CALLS)

    def measure_byte(self):
        cost = self._measure_transfer([f"url https://{TOOL_NAME}/bulk"], f"200 {BULK_BYTES}\n")
        return cost / BULK_BYTES


CURL = ("curl", "--config", "-", "--cacert", ROOT)
SQUID = Proxy((*CURL, "--proxy", f"127.0.0.1:{proxies.SQUID_PORT}"))
NGINX = Proxy(
    (
        *(*CURL, "--connect-to", f":80:127.0.0.1:{proxies.NGINX_PORT}"),
        *("--connect-to", f":443:127.0.0.1:{proxies.NGINX_TLS_PORT}"),
    )
)
RELGATE = Proxy(
    (PROGRAMS / "device", BUNDLE, NODE, "/cgi-bin/curl"), "relgate", "relgate/sandboxes"
)


def start_sealed_proxy():
    """Start and seal relgate: only a sealed node encrypts and signs its REL."""
    app = ["/bin/busybox", "httpd", "-f", "-p", "8080", "-h", str(host.ROOT / "tests/bench/app")]
    policy = {
        "role": "proxy",
        "apps": {"curl": {"command": app, "tools": ["plain", "tls"]}},
        "tools": {
            "plain": {"url": f"http://{TOOL_NAME}/", "addresses": [PEER_ADDRESS]},
            "tls": {
                "url": f"https://{TOOL_NAME}/",
                "addresses": [PEER_ADDRESS],
                "ca": ROOT.read_text(),
            },
        },
        "resolvers": [PEER_ADDRESS],
        "log": f"http://{PEER_ADDRESS}/log/",
        # The gate covers the tool's namespace too.
        "infrastructure": [
            {"cgroup": "/tool", "listen": 80},
            {"cgroup": "/tool", "listen": 443},
            {"cgroup": "/names", "listen": 53, "protocol": "udp"},
        ],
    }
    (DIRECTORY / "policy.yaml").write_text(json.dumps(policy))
    run_shell(f"relgatectl up {DIRECTORY}/policy.yaml; relgatectl seal")
    fetch = f"sleep 1; curl -sf -o {BUNDLE} http://{NODE}/v1/evidence"
    host.wait_for(lambda: not subprocess.call(fetch, shell=True), "the node's bundle", 120)


def measure(requested):
    measure_plain_call = functools.cache(lambda proxy: proxy.measure_call("http"))
    rows = {
        "call_squid": (proxies.run_squid, SQUID, measure_plain_call),
        "call_nginx": (proxies.run_nginx, NGINX, measure_plain_call),
        "call_tls": (proxies.run_squid, SQUID, lambda proxy: proxy.measure_call("https")),
        "call_bulk": (proxies.run_nginx, NGINX, Proxy.measure_byte),
    }
    peers = {}
    with proxies.run_tool(BULK_BYTES):
        for name in requested:
            start, peer, measure_cost = rows[name]
            with start(peer.cgroup):
                peers[name] = measure_cost(peer)
        start_sealed_proxy()
        for name in requested:
            yield name, rows[name][2](RELGATE), peers[name]

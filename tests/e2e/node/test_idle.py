# SPDX-License-Identifier: Apache-2.0
"""An idle sealed node: which processes wake up, and how its request key expires."""

import cbor2
import pytest

from harness import host
from harness.agent_control import start_sealed_agent
from harness.sealed import make_request, serve_log, wait_for_request_key

POLICY = """
    role: proxy
    apps: {a: {command: [busybox, httpd, -f, -p, "127.0.0.1:8080"], tools: [search], prewarm: 2}}
    tools: {search: {url: "http://search.test/"}}
    log: http://192.0.2.1:%d/
    gateways: ["http://192.0.2.1:%d"]
"""
LIST_CONTEXT_SWITCHES = """
    for pid in $(find /sys/fs/cgroup/relgate -name cgroup.procs -exec cat {} +); do
        echo $(cat /proc/$pid/comm)/$pid $(grep ^voluntary_ctxt /proc/$pid/status | cut -f2)
    done
"""


@pytest.mark.slow
@pytest.mark.machine(tpm=True)
def test_sealed_idle_node_wakes_only_scout_and_replaces_expired_key(guest, serve, tmp_path):
    def get_context_switches():
        return dict(map(str.split, guest.run(LIST_CONTEXT_SWITCHES).stdout.splitlines()))

    def list_woken_processes(poll_count):
        before, expected_count = get_context_switches(), len(gateway.calls) + poll_count
        host.wait_for(lambda: len(gateway.calls) >= expected_count, "scout to poll", 120)
        return {name.split("/")[0] for name, _ in get_context_switches().items() - before.items()}

    gateway = serve(0, lambda call: call.reply(cbor2.dumps([1, []])))
    key = start_sealed_agent(guest, POLICY % (serve_log(serve, tmp_path), gateway.port))
    make_request(key).process(0)
    list_woken_processes(2)
    names = {name.split("/")[0] for name in get_context_switches()}
    assert names >= {"relgated", "front", "callout", "dispatch", "keys", "scout", "sandbox"}
    assert list_woken_processes(3) == {"scout"}

    guest.run("date -s '+50 minutes'")
    make_request(key).process(0)
    guest.run("date -s '+10 minutes'")
    for path in ("/v1/request", "/v1/nack"):
        assert make_request(key).post(0, path)[0] == 410
    make_request(wait_for_request_key(old=key)).process(0)

# SPDX-License-Identifier: Apache-2.0
"""A sealed node accepts or declines each wrap at most once, also across agent restarts."""

import signal

import pytest

from harness import channel
from harness.agent_control import start_sealed_agent
from harness.sealed import make_request, make_signal_script, serve_log, wait_for_request_key

POLICY = """
    role: worker
    apps: {a: {command: [busybox, httpd, -f, -p, "127.0.0.1:8080", -h, /usr/share/doc]}}
    log: http://192.0.2.1:%d/
"""


@pytest.mark.machine(tpm=True)
def test_wrap_replay_after_outcome_or_restart_is_refused(guest, serve, tmp_path):
    key = start_sealed_agent(guest, POLICY % serve_log(serve, tmp_path))
    processed, declined, declined_with_forged_hello, unsent = (make_request(key) for _ in range(4))

    assert processed.process(0)[0][0] == channel.ACCEPT
    assert declined.decline(0)[0][0] == channel.NACK
    declined_with_forged_hello.decline(0, declined_with_forged_hello.make_forged_hello(0))
    paths = ("/v1/request", "/v1/nack")
    for request in (processed, declined, declined_with_forged_hello):
        assert [request.post(0, path)[0] for path in paths] == [409, 409]

    guest.run_python(make_signal_script("front", signal.SIGKILL))
    key = wait_for_request_key(key)
    for request in (processed, declined, unsent):
        assert [request.post(0, path)[0] for path in paths] == [410, 410]
    assert make_request(key).process(0)[0][0] == channel.ACCEPT

# SPDX-License-Identifier: Apache-2.0
"""Concurrent requests stay isolated from each other, and leave no data on the node."""

import base64
import json
import secrets
import threading

import pytest

from harness import mocks

REQUEST_COUNT = 200
# Reports and markers pass only through pipes, and leave the guest in base64, so that the driver
# itself stores no marker.
DRIVER = """
    import base64, json, os, subprocess
    app = (
        'read -r marker; echo "$marker" >/tmp/note; echo "$marker" >&2; for path in first second;'
        'do busybox wget -qO /tmp/answer --post-data "$marker" http://search.test/$path; done'
    )
    runs = []
    for number in range({count}):
        run = subprocess.Popen(
            ["relgatectl", "run", "--report", "/dev/stdout", "--", "busybox", "sh", "-ec", app],
            cwd="/", stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        run.stdin.write(b"{prefix}-%d\\n" % number)
        run.stdin.close()
        runs.append(run)
    for run in runs:
        print(base64.b64encode(run.stdout.read()).decode())
        assert run.wait() == 0
"""
# A guest writes only to memory: even the root's changes are in a tmpfs.
SEARCH_FOR_MARKER = """
    read -r prefix
    dmesg | grep -c "$prefix" || true
    journalctl --sync
    journalctl --no-pager -a | grep -c "$prefix" || true
    grep -rlD skip --exclude-dir=jobs "$prefix" $(findmnt -rnt tmpfs,devtmpfs -o TARGET) || true
"""


@pytest.mark.slow
@pytest.mark.needs("systemd")
@pytest.mark.machine(memory="2G")
def test_report_concurrent_requests_get_only_their_own_calls(guest, dns, serve):
    all_open = threading.Barrier(REQUEST_COUNT)

    def wait_for_all_then_echo(call):
        if call.target == "/first":
            all_open.wait(600)
        mocks.echo(call)

    tool = serve(80, wait_for_all_then_echo)
    prefix = secrets.token_hex(8)
    guest.run("rm -f /etc/machine-id; systemd-machine-id-setup")
    guest.start(["/lib/systemd/systemd-journald"])
    guest.run("until [ -S /run/systemd/journal/stdout ]; do sleep 0.2; done")
    guest.start_relgate("""
        role: proxy
        tools: {search: {url: "http://search.test/", addresses: [192.0.2.1]}}
        resolvers: [192.0.2.1]
    """)
    lines = guest.run_python(
        DRIVER.format(count=REQUEST_COUNT, prefix=prefix), timeout=900
    ).stdout.split()

    assert len(lines) == REQUEST_COUNT and len(tool.calls) == 2 * REQUEST_COUNT
    for number, line in enumerate(lines):
        text = base64.b64decode(line).decode()
        report = json.loads(text)
        assert report["complete"]
        assert [(call["url"], call["body"]) for call in report["outboundCalls"]] == [
            (f"http://search.test/{path}", f"{prefix}-{number}") for path in ("first", "second")
        ]

    assert guest.run(SEARCH_FOR_MARKER, stdin=f"{prefix}\n").stdout.split() == ["0", "0"]
    # Control: the search finds a marker in each location.
    guest.write("/usr/lib/planted", prefix)
    guest.run(f"echo {prefix} | tee /dev/kmsg | systemd-cat")
    kernel, journal, *files = guest.run(SEARCH_FOR_MARKER, stdin=f"{prefix}\n").stdout.split()
    assert int(kernel) and int(journal) and any(name.endswith("/planted") for name in files)

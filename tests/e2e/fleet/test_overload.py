# SPDX-License-Identifier: Apache-2.0
"""A 512 MB node image with default limits, under requests that abuse it."""

import concurrent.futures
import http.client
import re
import threading
import time

import cbor2
import pytest

from harness import channel, host, node
from harness import fleet as fleets
from harness.fleet_steps import publish_and_boot
from harness.metrics import METRICS_PORT, get_metrics, get_restart_counts
from harness.sealed import make_request

pytestmark = pytest.mark.slow

BURST_SIZE = 60
BYSTANDER_COUNT = 3
HEAD = "printf 'Content-Type: text/plain\\r\\n\\r\\n'"
# The tool replies only after the test releases it.
CALL_TOOL = 'busybox wget -qO- "http://search.test/$QUERY_STRING"'
SCRIPTS = {
    "hold": f"{HEAD}; {CALL_TOOL}",
    "ping": f"{HEAD}; echo pong",
    "hog": f"""{HEAD}
for i in 1 2 3 4 5 6; do busybox dd if=/dev/zero of=/dev/null bs=100M count=1000 & done; wait""",
    "fill": f"{HEAD}; busybox dd if=/dev/zero of=/tmp/file bs=1M count=600",
    "spin": f"""{HEAD}
for i in $(busybox seq 100); do
    busybox setsid sh -c 'busybox sleep 5; while :; do :; done' >/dev/null &
done
busybox sleep 5; {CALL_TOOL}""",
}


@pytest.fixture(scope="module")
def fleet(no_guest):
    with fleets.start(host.BUILD / "e2e/overload") as fleet:
        proxy = fleet.add_node("proxy")
        scripts = fleet.directory / "scripts"
        scripts.mkdir()
        for name, script in SCRIPTS.items():
            (scripts / name).write_text(f"#!/bin/sh\n{script}\n")
        app = {"command": fleets.SERVER, "tools": ["search"], "prewarm": 4}
        tool = {"url": "http://search.test/", "addresses": ["192.0.2.1"]}
        policy = fleet.make_policy("proxy", apps={"a": app}, tools={"search": tool})
        image = fleet.build_worker("proxy", policy=policy | {"metrics": METRICS_PORT}, app=scripts)
        publish_and_boot(fleet, proxy, image)
        fleet.retry_request_until(
            b"", lambda result: result.status == 0, "a response", get_url("ping")
        )
        yield fleet


def get_url(script):
    return f"http://a/cgi-bin/{script}"


def assert_complete(result, body):
    assert (result.status, result.body) == (0, body), result.text
    assert result.report["complete"] and result.report["allCandidatesAccounted"]


def test_overload_well_behaved_requests_complete(fleet, serve):
    proxy, released = fleet.nodes["proxy"], threading.Event()

    def reply_when_released(call):
        released.wait(node.TIMEOUT_SECONDS)
        call.reply(b"released")

    def ping(label):
        start = time.monotonic()
        assert_complete(fleet.request(get_url("ping"), b""), b"pong\n")
        print(f"ping {label}: {time.monotonic() - start:.1f} s")

    def send_burst_request(request):
        start = time.monotonic()
        connection = http.client.HTTPConnection(
            proxy.address, node.PORT, timeout=node.TIMEOUT_SECONDS
        )
        connection.request(
            "POST", "/v1/request", b"".join(map(channel.encode_frame, request.frames))
        )
        response = connection.getresponse()
        return response.status, response.read(), time.monotonic() - start

    def count_refusals(code):
        return get_metrics(proxy.address)[f'refusals_total{{code="{code}"}}']

    tool = serve(80, reply_when_released)
    ping("on an idle node")
    with concurrent.futures.ThreadPoolExecutor(2 * BURST_SIZE) as pool:
        try:
            scripts = [*(f"hold?{index}" for index in range(BYSTANDER_COUNT)), "spin"]
            held = [pool.submit(fleet.request, get_url(script), b"") for script in scripts]
            proxy.wait_for(lambda: len(tool.calls) == len(held), "the requests to call the tool")
            ping("beside 100 busy processes")

            hogs = [pool.submit(fleet.request, get_url(name), b"") for name in ("hog", "fill")]
            for _ in range(3):
                ping("beside those, a memory hog and a tmpfs filler")
            for hog in hogs:
                result = hog.result()
                assert result.status == 1 and result.report["complete"], result.text
                print(re.search("memory_limit: .*memory limit.*", result.text)[0])

            key = cbor2.loads(proxy.get_bundle())[1][0]
            requests = [make_request(key, "/cgi-bin/hold?burst") for _ in range(BURST_SIZE)]
            burst = [pool.submit(send_burst_request, request) for request in requests]
            proxy.wait_for(
                lambda: len(tool.calls) - len(held) + sum(f.done() for f in burst) == BURST_SIZE,
                "each request of the burst to be served or refused",
            )
            # These were answered while every admitted request was still open.
            refused = [future.result() for future in burst if future.done()]
            assert all((status, text[:6]) == (503, b"busy: ") for status, text, _ in refused)
            assert 0 < len(refused) == count_refusals("busy") < BURST_SIZE
            seconds = sorted(round(duration, 1) for _, _, duration in refused)
            print(f"refused {len(refused)} of {BURST_SIZE} after {seconds} s")
            surplus = fleet.request(get_url("ping"), b"")
            assert surplus.status == 1 and "busy: " in surplus.text
        finally:
            released.set()
        for future in held:
            assert_complete(future.result(), b"released")
        assert sum(future.result()[0] == 200 for future in burst) == BURST_SIZE - len(refused)
    ping("afterwards")
    metrics = get_metrics(proxy.address)
    print(f"capacity: {metrics['requests_max']} requests")
    assert [count_refusals(code) for code in ("memory_limit", "app_failed")] == [2, 0]
    assert get_restart_counts(proxy.address) == {}

# SPDX-License-Identifier: Apache-2.0
"""A device stops sending through a gateway that leaves candidates unaccounted for."""

import concurrent.futures
import itertools
import json
import time

import pytest

from harness import commands, network
from harness.malicious_gateway import forward_unchanged
from history_helpers import (
    FAILURE_LIMIT,
    edit_history,
    get_failure_counts,
    get_history_path,
    send_request,
    withhold_all_nacks,
)
from serve_helpers import drop_final_entry, fetch


@pytest.fixture
def device(cluster, malicious_gateway):
    return commands.Device(cluster.operator, malicious_gateway.url)


def run_twice_and_answer_nothing(intercepted):
    intercepted.process(0)
    intercepted.process(1)
    return []


def make_outage(node):
    """Return a relay that skips node, as a correct gateway does while a listed node is down."""

    def relay(intercepted):
        first, second = (
            i for i, address in enumerate(intercepted.nodes) if address != node.address
        )
        return intercepted.decline(second) + intercepted.process(first)

    return relay


@pytest.mark.parametrize(
    ("attack", "status", "counts"),
    [
        (withhold_all_nacks, 0, (FAILURE_LIMIT, 0)),
        (run_twice_and_answer_nothing, 1, (FAILURE_LIMIT, 0)),
        (drop_final_entry, 1, (0, FAILURE_LIMIT)),
    ],
    ids=["no NACKs", "no answer", "no final entry"],
)
def test_gateway_history_sustained_failures_stop_sending_until_reset(
    cluster, device, malicious_gateway, attack, status, counts
):
    malicious_gateway.attack = attack
    assert [send_request(device).status for _ in range(FAILURE_LIMIT)] == [status] * FAILURE_LIMIT
    malicious_gateway.attack, call_count = forward_unchanged, len(malicious_gateway.calls)
    result = send_request(device, "--gateway", f"{malicious_gateway.url}/")
    assert (result.status, result.report, len(malicious_gateway.calls)) == (1, {}, call_count)
    assert "nothing was sent: 20 of the last 20 requests" in result.text
    assert "a missing NACK ({}) or no final entry ({})".format(*counts) in result.text
    assert f"relgate gateway reset {malicious_gateway.url}" in result.text
    assert get_failure_counts(device) == counts
    assert send_request(device, "--gateway", cluster.gateway.url).status == 0

    logs = {path: path.read_bytes() for path in (device.directory / "relgate/logs").iterdir()}
    assert device.run("gateway", "reset", malicious_gateway.url)[0] == 0
    assert logs and logs == {path: path.read_bytes() for path in logs}
    assert (send_request(device).status, get_failure_counts(device)) == (0, (0, 0))


def test_gateway_history_nack_withheld_from_each_node_in_turn_stops_sending(
    cluster, device, malicious_gateway
):
    for node in itertools.islice(itertools.cycle(cluster.nodes), FAILURE_LIMIT):
        malicious_gateway.attack = make_outage(node)
        assert send_request(device).status == 0
    assert "nothing was sent: 20 of the last 20" in send_request(device).text


def test_gateway_history_nack_withheld_from_live_node_stops_sending(
    cluster, device, malicious_gateway
):
    for _ in range(FAILURE_LIMIT):
        for malicious_gateway.attack in (forward_unchanged, make_outage(cluster.nodes[0])):
            assert send_request(device).status == 0
    assert "nothing was sent: 20 of the last 39" in send_request(device).text


def test_gateway_history_sequential_node_outages_count_once_each(
    cluster, device, malicious_gateway
):
    for node in cluster.nodes[:2]:
        malicious_gateway.attack = make_outage(node)
        for _ in range(FAILURE_LIMIT + 2):
            result = send_request(device)
            assert (result.status, result.states[node.name]) == (0, "missing")
    assert get_failure_counts(device) == (2, 0)


def test_gateway_history_outage_past_time_limits_counts_again(cluster, device, malicious_gateway):
    malicious_gateway.attack = make_outage(cluster.nodes[0])
    send_request(device)
    edit_history(device, outageStartMs=int(time.time() - 3601) * 1000)
    for _ in range(2):
        send_request(device)
    assert get_failure_counts(device) == (2, 0)
    day, minute = divmod(int(time.time()) // 60, 1440)
    edit_history(device, excusedMinutes=60, lastExcusedMinute=day * 1440 + (minute + 720) % 1440)
    for _ in range(2):
        send_request(device)
    assert get_failure_counts(device) == (4, 0)


def test_gateway_history_low_failure_rate_stops_only_in_long_window(device, malicious_gateway):
    malicious_gateway.attack = withhold_all_nacks
    send_request(device)
    edit_history(device, outcomes=("n" + "." * 20) * 49)
    send_request(device)
    assert get_failure_counts(device) == (48, 0)
    edit_history(device, outcomes=("n" + "." * 9) * 49)
    assert send_request(device).status == 0
    assert "50 of the last 491 requests" in send_request(device).text


def test_gateway_history_request_cancelled_during_response_is_not_counted(cluster, pausing_app):
    device = commands.Device(cluster.operator, cluster.gateway.url)
    with device.start("request", "-s", "llm") as process:
        assert process.stdout.read(5) == b"first"
        process.terminate()
        assert process.wait(commands.TIMEOUT_SECONDS) == 1
    assert (get_failure_counts(device), (device.directory / "relgate/gateways").exists()) == (
        (0, 0),
        False,
    )


def test_gateway_history_concurrent_processes_lose_no_count(cluster, serve):
    listing = network.send_http_request(cluster.gateway.address, "/v1/bundles")[1]
    gateway = serve(0, lambda call: call.reply(listing if call.method == "GET" else b""))
    device = commands.Device(cluster.operator, f"http://127.0.0.1:{gateway.port}")
    with concurrent.futures.ThreadPoolExecutor(FAILURE_LIMIT - 1) as pool:
        list(pool.map(send_request, [device] * (FAILURE_LIMIT - 1)))
    assert get_failure_counts(device) == (FAILURE_LIMIT - 1, 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "end of file"), ('{"version": 2}', "has version 2"), ('{"version": 1}', "outcomes")],
)
def test_gateway_history_unreadable_file_is_refused_until_reset(
    device, malicious_gateway, content, cause
):
    malicious_gateway.attack = withhold_all_nacks
    send_request(device)
    get_history_path(device).write_text(content)
    result = send_request(device)
    assert (result.status, result.report) == (1, {})
    assert cause in result.text and "relgate gateway reset" in result.text
    assert (device.run("gateway", "reset")[0], send_request(device).status) == (0, 0)


def test_gateway_history_serve_and_request_share_counts(
    device, start_serve, malicious_gateway, tmp_path
):
    device.environment["XDG_STATE_HOME"] = str(tmp_path)
    _, client = start_serve("--gateway", malicious_gateway.url)
    malicious_gateway.attack = withhold_all_nacks
    for _ in range(FAILURE_LIMIT // 2):
        assert (fetch(client)[0].status, send_request(device).status) == (200, 0)
    response, body = fetch(client)
    assert (response.status, response.headers["x-should-retry"]) == (502, "false")
    assert "20 of the last 20 requests" in json.loads(body)["error"]["message"]
    assert device.run("gateway", "reset")[0] == 0
    client.close()
    assert fetch(client)[0].status == 200

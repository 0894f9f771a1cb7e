# SPDX-License-Identifier: Apache-2.0
"""relgate serve keeps evidence of misbehaviour, within a limit in bytes."""

import json
import shutil
import socket
import threading

import pytest

from harness import channel, commands, entries, fake_node, host
from harness.malicious_gateway import InterceptedRequest, MaliciousGateway, forward_unchanged
from serve_helpers import drop_final_entry, fetch, make_stream_app

FRAMES_TO_FIRST_TOKEN = 3  # the accept, the head and one body frame


def send_request(client):
    """Returns the report's name."""
    return fetch(client)[0].headers["relgate-report"]


def list_reports(directory):
    return {path.name for path in directory.glob("*.json")}


def get_total_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.json"))


def test_serve_evidence_survives_report_pruning(
    cluster, start_serve, malicious_gateway, reports_directory
):
    _, client = start_serve("--gateway", malicious_gateway.url, "--keep", "2")
    names = []
    for malicious_gateway.attack in (drop_final_entry, lambda intercepted: intercepted.process(0)):
        names += [send_request(client) for _ in range(3)]
    malicious_gateway.attack = forward_unchanged
    clean = [send_request(client) for _ in range(4)]
    assert (list_reports(reports_directory), list_reports(reports_directory / "evidence")) == (
        {*clean[2:]},
        {*names},
    )
    assert (reports_directory / "evidence").stat().st_mode & 0o777 == 0o700
    assert (
        cluster.device.run("report", "verify", reports_directory / "evidence" / names[-1])[0] == 0
    )

    rows = json.loads(cluster.device.run("report", "list", "--json", reports_directory)[1])[
        "reports"
    ]
    listed = {row["file"].rpartition("/")[2]: row["warnings"] for row in rows}
    assert listed == {
        p.name: json.loads(p.read_bytes())["warnings"] for p in reports_directory.rglob("2*")
    }
    table = cluster.device.run("report", "list", reports_directory)[1].decode().splitlines()
    codes = {line.rpartition("/")[2]: line.split()[-2] for line in table[1:-1]}
    assert codes[names[-1]] == "missing-candidate,unwitnessed,software-tpm"
    assert codes[clean[-1]] == "unwitnessed,software-tpm"


def test_serve_evidence_secret_mismatch_is_kept(cluster, start_serve, reports_directory):
    tools = {"search": {"url": entries.URL, "credential": {"header": "x-key", "secret": "key"}}}
    policy = {"role": "proxy", "apps": {"llm": {"command": ["cat"], "tools": ["search"]}}}
    nodes = [cluster.operator.create_node(policy | {"tools": tools}) for _ in range(2)]
    proxies = [cluster.operator.enter_context(fake_node.FakeNode(node)) for node in nodes]
    for index, proxy in enumerate(proxies):
        proxy.bundle = proxy.attested.get_bundle(secrets=[("key", bytes([index]) * 32)])
    with commands.run_gateway(*proxies) as gateway:
        _, client = start_serve("--gateway", gateway.url, "--keep", "1")
        response, _ = fetch(client)
        send_request(client)
    assert response.headers["relgate-warnings"].startswith("secret-mismatch, ")
    assert list_reports(reports_directory / "evidence") == {response.headers["relgate-report"]}


def test_serve_evidence_expired_version_1_report_is_kept(start_serve, reports_directory):
    _, client = start_serve()
    report = json.loads((host.ROOT / "tests/stored/0.1.0/attested.json").read_bytes())
    clean, incomplete = (f"20200101T000000.000000Z-0000000{digit}.json" for digit in "01")
    (reports_directory / clean).write_text(json.dumps(report))
    (reports_directory / incomplete).write_text(json.dumps(report | {"complete": False}))
    assert {send_request(client)} == list_reports(reports_directory)
    assert list_reports(reports_directory / "evidence") == {incomplete}


def test_serve_evidence_byte_limit_deletes_clean_reports_then_refuses(
    cluster, start_serve, malicious_gateway, reports_directory
):
    send_request(start_serve("--gateway", malicious_gateway.url)[1])
    size = get_total_size(reports_directory)
    limit_kib = size * 7 // 2 // 1024
    _, client = start_serve("--gateway", malicious_gateway.url, "--keep-bytes", f"{limit_kib}K")
    clean = [send_request(client) for _ in range(5)]
    assert list_reports(reports_directory) == {*clean[2:]}

    malicious_gateway.attack = drop_final_entry
    names = {send_request(client) for _ in range(4)}
    call_count = len(malicious_gateway.calls)
    response, body = fetch(client)
    assert (response.status, len(malicious_gateway.calls)) == (507, call_count)
    assert f"--keep-bytes is {limit_kib * 1024}" in json.loads(body)["error"]["message"]
    assert (list_reports(reports_directory), list_reports(reports_directory / "evidence")) == (
        set(),
        names,
    )

    shutil.move(reports_directory / "evidence", reports_directory.parent / "reviewed")
    malicious_gateway.attack = forward_unchanged
    client.close()
    assert fetch(client)[0].status == 200


def wait_for_report(directory, name):
    host.wait_for(lambda: any(directory.rglob(name)), f"the report {name}")


def cancel_request(client):
    """Disconnects after the response's head. Returns the report's name."""
    client.request("GET", "/")
    with client.getresponse() as response:
        name = response.headers["relgate-report"]
    client.close()
    return name


def test_serve_evidence_cancelled_request_is_pruned(
    cluster, start_serve, reports_directory, pausing_app
):
    _, client = start_serve("--keep-bytes", "1")
    name = cancel_request(client)
    wait_for_report(reports_directory, name)
    assert json.loads(next(reports_directory.rglob(name)).read_bytes())["complete"] is False
    pausing_app.release.set()
    # Another process prunes it, so the cancellation must have been stored.
    response, _ = fetch(start_serve("--keep-bytes", "1")[1])
    assert response.status == 200
    assert [path.name for path in reports_directory.iterdir()] == [
        response.headers["relgate-report"]
    ]


def test_serve_evidence_cancelled_upload_is_not_kept(start_serve, reports_directory):
    _, client = start_serve("--keep-bytes", "1")
    with socket.create_connection(
        (client.host, client.port), commands.TIMEOUT_SECONDS
    ) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\npart")
    wait_for_report(reports_directory, "2*.json")
    assert (fetch(client)[0].status, list_reports(reports_directory / "evidence")) == (200, set())


def test_serve_evidence_misbehaviour_in_cancelled_request_is_kept(
    cluster, start_serve, reports_directory
):
    """The requests overlap, so that the test waits only once for the 10 s timeout."""
    token = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
    cluster.set_app(make_stream_app([token, token, b"data: [DONE]\n\n"]))
    addresses = [node.address for node in cluster.nodes]
    is_cancelled, is_finished = threading.Event(), threading.Event()

    class StallingGateway(MaliciousGateway):
        def _handle(self, call):
            if call.method == "GET":
                super()._handle(call)
                return
            has_nacks, frame_count, suffix = self.fault
            intercepted = InterceptedRequest(
                call.body, call.get_header("relgate-nodes").split(", "), None
            )
            frames = (intercepted.collect_nacks() if has_nacks else []) + intercepted.process(0)[
                :frame_count
            ]
            body = b"".join(map(channel.encode_frame, frames))
            call.reply(body, headers={"Content-Length": 1 << 20})
            assert (is_finished if suffix is None else is_cancelled).wait(commands.TIMEOUT_SECONDS)
            if suffix:
                call.sock.sendall(suffix)
            else:
                call.sock.shutdown(socket.SHUT_WR)

    # name: (has_nacks, frame_count, suffix). After the cancellation the gateway sends suffix,
    # closes the connection if suffix is b"", or stalls if it is None.
    faults = {
        "missing NACK": (False, FRAMES_TO_FIRST_TOKEN, None),
        "closed connection": (True, FRAMES_TO_FIRST_TOKEN, b""),
        "forged frame": (True, FRAMES_TO_FIRST_TOKEN, channel.encode_frame(b"\x03" + bytes(40))),
        "no end after [DONE]": (True, FRAMES_TO_FIRST_TOKEN + 2, None),
        "no final entry": (True, -1, None),
        "none": (True, FRAMES_TO_FIRST_TOKEN, None),
    }
    with StallingGateway(addresses) as gateway:
        _, client = start_serve("--gateway", gateway.url)
        names = {}
        try:
            for fault_name, gateway.fault in faults.items():
                names[fault_name] = cancel_request(client)
            is_cancelled.set()
            for name in names.values():
                wait_for_report(reports_directory, name)
        finally:
            is_cancelled.set()
            is_finished.set()
    send_request(start_serve("--keep", "1")[1])
    saved_faults = {
        fault for fault, name in names.items() if (reports_directory / "evidence" / name).exists()
    }
    assert saved_faults == faults.keys() - {"none"}


@pytest.mark.parametrize("size", ["0", "", "K", "1KB", "-1", "1.5G", "9999999999T"])
def test_serve_evidence_invalid_byte_limit_is_refused(cluster, size):
    status, _, text = cluster.device.run("serve", "--keep-bytes", size, "llm")
    assert (status, "--keep-bytes takes a positive number of bytes" in text) == (2, True)

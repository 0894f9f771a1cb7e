# SPDX-License-Identifier: Apache-2.0
"""relgate serve, through a real gateway to fake nodes."""

import json
import os
import signal
import subprocess
import threading

import pytest

from harness import channel, commands, host
from harness.malicious_gateway import MaliciousGateway
from serve_helpers import drop_final_entry, fetch

STREAMING_CHAT_SCRIPT = (host.ROOT / "tests/e2e/clients/chat.py").read_text()
BLOCKING_CHAT_SCRIPT = (
    'import openai; openai.OpenAI().chat.completions.create(model="m", messages=[])'
)


def wait_for_reports(reports_directory):
    """Wait until a report exists, and return all of them, parsed, oldest first."""
    paths = host.wait_for(lambda: sorted(reports_directory.glob("2*.json")), "a report")
    return [json.loads(path.read_bytes()) for path in paths]


def start_chat_client(server, code=STREAMING_CHAT_SCRIPT):
    settings = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "sk-for-another-service"}
    command = [host.fetch_cached("peers") / "bin/python", "-c", code]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | settings, **pipes)


@pytest.mark.needs(fetch=["peers"])
def test_serve_openai_sdk_streams_chat(cluster, start_serve, reports_directory):
    printed = threading.Semaphore(0)

    def app(session):
        prompt = json.loads(session.read_body())["messages"][0]["content"]
        session.send_head(content_type="text/event-stream")
        for token in ("high", prompt, "東京"):
            chunk = {"id": "1", "choices": [{"index": 0, "delta": {"content": token}}]}
            session.send(channel.BODY, f"data: {json.dumps(chunk)}\n\n".encode())
            assert printed.acquire(timeout=commands.TIMEOUT_SECONDS)
        session.send(channel.BODY, b"data: [DONE]\n\n")
        session.send(channel.END)

    cluster.set_app(app)
    with start_chat_client(start_serve()[0]) as sdk:
        for token in ("high", "tides", "東京"):
            assert sdk.stdout.readline() == f"{token}\n"
            printed.release()
        assert sdk.wait(commands.TIMEOUT_SECONDS) == 0
    [session], [report] = cluster.sessions, wait_for_reports(reports_directory)
    assert (session.target, report["complete"]) == ("/v1/chat/completions", True)
    assert "authorization" not in session.headers


@pytest.mark.needs(fetch=["peers"])
def test_serve_openai_sdk_reports_abort_without_retry(cluster, start_serve):
    cluster.set_app(lambda session: session.send(channel.ABORT, b"no model"))
    with start_chat_client(start_serve()[0]) as sdk:
        assert "request aborted by the node: no model" in sdk.stderr.read()
    assert len(cluster.sessions) == 1


@pytest.mark.needs(fetch=["peers"])
@pytest.mark.parametrize("stream", [False, True])
def test_serve_openai_sdk_without_final_entry_fails_without_retry(cluster, start_serve, stream):
    def app(session):
        session.read_body()
        session.send_head(content_type="text/event-stream" if stream else "application/json")
        for fragment in (b"data: [DO", b"NE]\n\n") if stream else (b'{"choices": []}',):
            session.send(channel.BODY, fragment)
        session.send(channel.END)

    cluster.set_app(app)
    with MaliciousGateway([cluster.nodes[0].address]) as gateway:
        gateway.attack = drop_final_entry
        code = STREAMING_CHAT_SCRIPT if stream else BLOCKING_CHAT_SCRIPT
        with start_chat_client(start_serve("--gateway", gateway.url)[0], code) as sdk:
            assert "Error" in sdk.stderr.read() and sdk.wait(commands.TIMEOUT_SECONDS) == 1
    assert len(cluster.sessions) == 1


def test_serve_each_request_on_connection_gets_private_report(
    cluster, start_serve, reports_directory
):
    _, client = start_serve("-H", "X-Api-Key: for the service", "-H", "User-Agent:")
    large = os.urandom(3_000_000)
    for method, body in (("POST", large), ("HEAD", None), ("PUT", iter([b"a", b"b"]))):
        response, received = fetch(client, method, body, Cookie="c", User_Agent="u", X_Other="o")
        assert (response.status, received) == (
            200,
            {"POST": large, "HEAD": b"", "PUT": b"ab"}[method],
        )
        path = reports_directory / response.headers["relgate-report"]
        assert (path.stat().st_mode & 0o777, reports_directory.stat().st_mode & 0o777) == (
            0o600,
            0o700,
        )
        assert cluster.device.run("report", "verify", path)[0] == 0
    assert len(cluster.sessions) == 3
    for session in cluster.sessions:
        assert set(session.headers) == {"host", "accept-encoding", "x-other", "x-api-key"}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://page.test"},
        {"Origin": "null"},
        {"Referer": "http://page.test/"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Host": "page.test:7081"},
        {"Host": "localhost.page.test"},
    ],
    ids=str,
)
def test_serve_browser_request_is_refused(cluster, start_serve, headers):
    _, client = start_serve()
    assert (fetch(client, "POST", b"x", **headers)[0].status, cluster.sessions) == (403, [])
    client.close()
    assert fetch(client, Host="localhost:1", Sec_Fetch_Mode="cors")[0].status == 200


def test_serve_keep_limit_prunes_only_reports(start_serve, reports_directory):
    _, client = start_serve("--keep", "2")
    old, other = (
        reports_directory / "20200101T000000.000000Z-00000000.json",
        reports_directory / "2020-mine.json",
    )
    old.touch()
    other.touch()
    names = [fetch(client)[0].headers["relgate-report"]]
    assert not old.exists()
    names += [fetch(client)[0].headers["relgate-report"] for _ in range(2)]
    assert {path.name for path in reports_directory.iterdir()} == {*names[1:], other.name}


def test_serve_complete_body_without_final_entry_answers_502(
    cluster, start_serve, reports_directory
):
    with MaliciousGateway([cluster.nodes[0].address]) as gateway:
        gateway.attack = drop_final_entry
        _, client = start_serve("--gateway", gateway.url)
        response, body = fetch(client, "POST", b"tides")
        assert (response.status, b"the report is incomplete" in body) == (502, True)
    assert [report["complete"] for report in wait_for_reports(reports_directory)] == [False]


def test_serve_disconnected_client_still_saves_report(start_serve, reports_directory, pausing_app):
    _, client = start_serve()
    client.request("GET", "/")
    with client.getresponse() as response:
        assert response.read(5) == b"first"
    client.close()
    pausing_app.release.set()
    assert wait_for_reports(reports_directory)[0]["complete"]


def test_serve_sigterm_saves_open_reports(start_serve, reports_directory, pausing_app):
    server, client = start_serve()
    client.request("GET", "/")
    assert client.getresponse().read(5) == b"first"
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(commands.TIMEOUT_SECONDS) == 0
    assert wait_for_reports(reports_directory)[0]["problems"][0] == "the request was interrupted"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--listen", "192.0.2.1:0", "llm"], "only a loopback address"),
        (["--keep", "0", "llm"], "--keep takes 1 to"),
        (["--reports", "/dev/null/x", "llm"], "/dev/null"),
        (["http://llm/"], "not the name of a service"),
    ],
)
def test_serve_invalid_option_exits_2(cluster, options, cause):
    status, _, text = cluster.device.run("serve", *options)
    assert (status, cause in text) == (2, True), text

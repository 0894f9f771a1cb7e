# SPDX-License-Identifier: Apache-2.0
"""relgate request, through a real gateway to fake nodes."""

import json
import os
import pty
import random
import select
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from harness import channel, commands, host, network

URL = "http://llm/v1/q"


def test_request_one_candidate_processes_and_others_decline(cluster):
    result = cluster.device.request("--strict", "-d", "tides", URL)
    [session] = cluster.sessions
    assert (result.status, result.body) == (0, b"tides"), result.text
    assert (session.service, session.time % 60) == ("llm", 0)
    assert result.states == {n.name: "processed" if n.sessions else "nack" for n in cluster.nodes}
    assert result.report["complete"] and result.report["allCandidatesAccounted"]
    assert result.report["lookups"][0]["name"] == "search.test"
    assert "search.test" in result.text and "TPMs" in result.text
    assert result.path.stat().st_mode & 0o777 == 0o600
    assert cluster.device.run("report", "verify", result.path)[0] == 0
    silent_result = cluster.device.request("-s", "--candidates", "1", URL)
    warnings = silent_result.report["warnings"]
    assert silent_result.text == "".join(
        f"relgate: warning: {w['code']}: {w['message']}\n" for w in warnings
    )


CURL_CASES = [
    [],
    ["-d", "a=1", "--data", "b=ü &"],
    ["-d", "@lines", "--data-raw", "@lines"],
    ["--data-binary", "@lines", "-H", "Content-Type: text/plain"],
    ["--data-urlencode", "q=a b&ü", "--data-urlencode", "f@lines", "--data-urlencode", "=x=y"],
    ["--json", '{"a":', "--json", "1}"],
    ["-G", "-d", "a=1", "--data-urlencode", "b=&"],
    ["-d", "", "-X", "DELETE"],
    ["-T", "lines"],
    ["-I"],
    ["-u", "me:se:cret", "-H", "Accept:", "-H", "X-Empty;", "-H", "Host: other"],
    ["-H", "@headers"],
    ["-F", 'a"=text', "-F", "b=@lines;type=text/x;filename=ü", "-F", "c=<lines", "-F", "d=@lines"],
]


@pytest.mark.parametrize("options", CURL_CASES, ids=" ".join)
def test_request_curl_options_produce_same_request_as_curl(cluster, serve, options):
    tool, directory = serve(), cluster.device.directory
    (directory / "lines").write_bytes(b"one\r\ntwo \xff\n")
    (directory / "headers").write_bytes(b"X-One: 1\r\nX-Two: 2")
    options = ["-A", "tester", *options, "http://llm/v1/#fragment"]
    curl = ["curl", "-s", "--connect-to", f"llm:80:127.0.0.1:{tool.port}", "-H", "Expect:"]
    subprocess.run([*curl, *options], cwd=directory, check=True, stdout=subprocess.DEVNULL)
    assert cluster.device.request("--candidates", "1", *options).status == 0
    [call], [session] = tool.calls, cluster.sessions

    def normalize(request, headers):
        boundary = headers.get("content-type", "").partition("boundary=")[2] or "no boundary"
        fields = {name: value.replace(boundary, "-") for name, value in headers.items()}
        fields.pop("content-length", None)
        return request.method, request.target, fields, request.body.replace(boundary.encode(), b"-")

    headers = {name.lower(): value for name, value in call.headers}
    assert normalize(session, session.headers) == normalize(call, headers)
    assert session.length == (len(session.body) if "content-length" in headers else -1)


def test_request_large_body_streams_in_both_directions(cluster):
    body = random.Random(1).randbytes(9_000_001)
    result = cluster.device.request("-T", "-", URL, stdin=body)
    assert (result.status, result.body == body) == (0, True), result.text


def test_request_response_before_body_is_read_succeeds(cluster):
    cluster.set_app(lambda session: session.reply(b"too large", 413))
    result = cluster.device.request("--data-binary", "@-", URL, stdin=bytes(20_000_000))
    assert (result.status, result.body) == (0, b"too large"), result.text


def test_request_output_options_select_destination_and_status(cluster):
    cluster.set_app(lambda session: session.reply(b"gone", 404, x_reason="moved"))
    request, directory = cluster.device.request, cluster.device.directory
    head = b"HTTP/1.1 404 \r\nx-reason: moved\r\ncontent-length: 4\r\n\r\n"
    assert request("-i", URL).body == head + b"gone"
    assert request("-o", "out", "-D", "head", "llm").body == b""
    assert ((directory / "head").read_bytes(), (directory / "out").read_bytes()) == (head, b"gone")
    for option, body in (("-f", b""), ("--fail-with-body", b"gone")):
        result = request(option, URL)
        assert (result.status, result.body, result.report["complete"]) == (1, body, True)
        assert "llm answered with status 404" in result.text
    result = request("-o", "/dev/full", URL)
    assert (result.status, "No space left" in result.text, result.report["complete"]) == (
        1,
        True,
        True,
    )


def test_request_terminal_output_escapes_controls(cluster):
    def app(session):
        session.send_head()
        for byte in "é\x1b[2J東\r\n\tx".encode() + b"\xe6":
            session.send(channel.BODY, bytes([byte]))
        session.send(channel.END)

    cluster.set_app(app)
    master_fd, slave_fd = pty.openpty()
    with cluster.device.start("request", "-s", URL, stdout=slave_fd) as process:
        assert process.wait(commands.TIMEOUT_SECONDS) == 0
    output = os.read(master_fd, 4096).decode()
    os.close(slave_fd)
    os.close(master_fd)
    assert output == "é\\x1b[2J東\r\n\tx\\xe6\r\n"


def test_request_sigint_saves_incomplete_report(cluster, pausing_app):
    with cluster.device.start("request", "--report", "cut.json", URL) as process:
        assert process.stdout.read(5) == b"first"
        process.send_signal(signal.SIGINT)
        assert process.wait(commands.TIMEOUT_SECONDS) == 1
    report = json.loads((cluster.device.directory / "cut.json").read_bytes())
    assert (report["complete"], report["problems"][0]) == (False, "the request was interrupted")


def test_request_closed_stdout_pipe_still_saves_report(cluster, pausing_app):
    with cluster.device.start("request", "--report", "left.json", URL) as process:
        assert process.stdout.read(5) == b"first"
        process.stdout.close()
        pausing_app.release.set()
        assert process.wait(commands.TIMEOUT_SECONDS) == 1
    assert json.loads((cluster.device.directory / "left.json").read_bytes())["complete"]


def test_request_max_time_ends_idle_stream(cluster, pausing_app):
    result = cluster.device.request("-m", "1", URL)
    assert (result.status, "timed out" in result.text) == (1, True)


@pytest.mark.parametrize("stop", ["limit", "signal"])
@pytest.mark.parametrize("stalled", ["gateway", "input", "reader"])
def test_request_stalled_stops_on_timeout_or_signal(cluster, stalled, stop):
    cluster.set_app(lambda session: session.reply(session.read_body() + bytes(3_000_000)))
    report = cluster.device.directory / f"{stalled}-{stop}.json"
    with socket.create_server(("127.0.0.1", 0)) as idle_listener:
        options = {
            "gateway": ["--gateway", f"http://127.0.0.1:{idle_listener.getsockname()[1]}"],
            "input": ["-T", "-"],
            "reader": [],
        }[stalled] + (["-m", "3"] if stop == "limit" else [])
        with cluster.device.start("request", "-s", "--report", report, *options, URL) as process:
            try:
                if stop == "signal":
                    host.wait_for(lambda: is_stalled(process, stalled, idle_listener), "the stall")
                    process.terminate()
                assert process.wait(30) == 1
            finally:
                process.kill()
            stderr = process.stderr.read()
    assert (b"timed out" if stop == "limit" else b"was interrupted") in stderr
    assert report.exists() == (b"nothing was sent" not in stderr)


def is_stalled(process, stalled, idle_listener):
    if stalled == "gateway":
        return select.select([idle_listener], [], [], 0)[0]
    return "pipe_" in Path(f"/proc/{process.pid}/wchan").read_text()


def test_request_output_to_redirected_stdout_appends(cluster):
    history = cluster.device.directory / "history"
    history.write_text("earlier\n")
    output_options = ["-D", "/dev/stdout", "-o", "/dev/stdout", "--report", "/dev/stdout"]
    with history.open("a") as output_file:
        with cluster.device.start(
            "request", "-s", *output_options, "-d", "tides", URL, stdout=output_file
        ) as process:
            assert process.wait(commands.TIMEOUT_SECONDS) == 0
    start, _, report = history.read_text().partition("\n\ntides")
    assert start.startswith("earlier\nHTTP/1.1 200") and json.loads(report)["complete"]


def test_request_closed_standard_descriptors_are_not_reused(cluster, pausing_app):
    """If a socket reused descriptor 2, the gateway would receive the report unencrypted."""
    closed = {"preexec_fn": lambda: os.closerange(0, 3)}
    with cluster.device.start("request", "-o", "unseen", URL, **closed) as process:
        host.wait_for((cluster.device.directory / "unseen").exists, "the response to begin")
        streams = [os.readlink(f"/proc/{process.pid}/fd/{fd}") for fd in range(3)]
        pausing_app.release.set()
    assert (process.returncode, streams) == (0, ["/dev/null"] * 3)
    with cluster.device.start("request", URL, preexec_fn=lambda: os.close(1)) as process:
        assert process.wait(commands.TIMEOUT_SECONDS) == 1


def test_request_node_abort_fails_with_complete_report(cluster):
    cluster.set_app(lambda session: session.send(channel.ABORT, b"it ran \x1b out"))
    result = cluster.device.request(URL)
    assert (result.status, result.report["complete"]) == (1, True)
    assert "request aborted by the node: it ran \\x1b out" in result.text


def test_request_without_valid_node_sends_nothing(cluster):
    strict = cluster.operator.save_file(cluster.operator.make_trust("proxy"))
    for options, cause in (
        (["--trust", strict, URL], "root-of-trust: the TPM is software"),
        (["http://other/"], 'lists no node that runs "other"'),
        (
            ["--gateway", f"http://127.0.0.1:{network.allocate_port()}", URL],
            "cannot list the gateway",
        ),
    ):
        result = cluster.device.request(*options)
        assert (result.status, result.report, cause in result.text) == (1, {}, True), result.text
    assert {path for node in cluster.nodes for path in node.paths} <= {"/v1/bundle"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "give one URL"),
        (["https://gateway.test/v1"], "the gateway goes in --gateway"),
        (["--gateway", "", URL], "name a gateway"),
        (["--trust", "absent", URL], "absent"),
        (["--candidates", "9", URL], "1 to 8"),
        (["-m", "nan", URL], "--max-time takes"),
        (["-H", "no colon", URL], 'is not "Name: value"'),
        (["-H", "a: b\r\nc: d", URL], "control character"),
        (["-X", "A B", URL], "not a token"),
        (["-d", "@absent", URL], "absent"),
        (["-d", "a", "-F", "b=c", URL], "one body"),
        (["-o", "absent/out", URL], "absent"),
        (["--report", "absent/r.json", URL], "absent"),
        (["--report", "same", "-o", "./same", URL], "writing same would replace ./same"),
        (["-o", "same", "-D", "same", URL], "would replace"),
        ([URL, "--help"], '"relgate request --help" lists'),
    ],
)
def test_request_invalid_option_exits_2_and_sends_nothing(cluster, options, cause):
    status, _, text = cluster.device.run("request", *options)
    assert (status, cause in text, cluster.sessions) == (2, True, []), text

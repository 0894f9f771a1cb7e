# SPDX-License-Identifier: Apache-2.0
"""relgate serve and request withhold the end of a response until its report is verified.

When the gateway drops the final entry, the caller receives exactly the bytes that were released
before verification.
"""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import threading
import zlib
from pathlib import Path

import pytest

from harness import channel, commands, host
from harness.malicious_gateway import forward_unchanged
from serve_helpers import drop_final_entry, fetch, make_stream_app

SSE = "text/event-stream"
NDJSON = "application/x-ndjson"
MIB = 1 << 20


def format_event(data, name=None):
    text = data if isinstance(data, str) else json.dumps(data)
    return (f"event: {name}\n" if name else "").encode() + f"data: {text}\n\n".encode()


def format_typed(name, **fields):
    return format_event({"type": name, **fields}, name)


def format_chat(text, reason=None, index=0):
    choice = {"index": index, "delta": {"content": text}, "finish_reason": reason}
    return format_event({"id": "1", "choices": [choice]})


def format_gemini(text, **fields):
    return format_event({"candidates": [{"content": {"parts": [{"text": text}]}, **fields}]})


def format_rpc(**fields):
    return format_event({"jsonrpc": "2.0", **fields}, "message")


def format_a2a(kind, **fields):
    return format_rpc(id=1, result={"kind": kind, "taskId": "t", **fields})


def format_a2a_status(state, **fields):
    return format_a2a("status-update", status={"state": state}, **fields)


def format_a2a_v1(key, **fields):
    return format_rpc(id=1, result={key: {"taskId": "t", **fields}})


def format_line(**fields):
    return json.dumps(fields).encode() + b"\n"


DONE_EVENT = format_event("[DONE]")
TOKENS = ["high", "tide"]
OLLAMA_TOKEN = b'{"response": "a", "done": false}\n'
ARTIFACT = {"artifactId": "a", "parts": [{"text": "a"}]}
NOTIFICATION = format_rpc(method="notifications/message")
# name: (content type, events released before verification, events withheld).
STREAMS = {
    "chat": (SSE, [*map(format_chat, TOKENS)], [format_chat("", "stop"), DONE_EVENT]),
    "responses": (
        SSE,
        [format_typed("response.created", response={"status": "in_progress"})]
        + [format_typed("response.output_text.delta", delta=token) for token in TOKENS],
        [
            format_typed("response.output_text.done", text="hightide"),
            format_typed("response.completed", response={"status": "completed"}),
        ],
    ),
    "messages": (
        SSE,
        [format_typed("message_start", message={"stop_reason": None}), format_typed("ping")]
        + [
            format_typed(
                "content_block_delta", index=0, delta={"type": "text_delta", "text": token}
            )
            for token in TOKENS
        ],
        [
            format_typed("content_block_stop", index=0),
            format_typed("message_delta", delta={"stop_reason": "end_turn"}),
            format_typed("message_stop"),
        ],
    ),
    "chat, two choices": (
        "Text/Event-Stream; charset=utf-8",
        [
            format_chat('data: [DONE] "finish_reason": "stop"'),
            b": comment\n\n",
            format_chat("", "stop"),
            *[format_chat(token, index=1) for token in TOKENS],
        ],
        [format_chat("", "stop", index=1), DONE_EVENT],
    ),
    "chat, two turns": (
        SSE,
        [
            format_chat("a"),
            format_chat("", "tool_calls"),
            format_event({"tool": "search"}, "progress"),
            format_event({"choices": [{"delta": {"tool_calls": [{"index": 0}]}}]}),
            format_chat("b"),
        ],
        [format_chat("c", "stop"), DONE_EVENT],
    ),
    "chat, no content after the finish": (
        SSE,
        [format_chat("a")],
        [
            *[format_chat("", "stop")] * 2,
            format_event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}),
            *[format_event({"choices": [], "usage": {"total_tokens": 3}})] * 2,
            NOTIFICATION,
        ],
    ),
    "chat, content after [DONE]": (
        SSE,
        [format_chat("a")],
        [DONE_EVENT, *map(format_chat, TOKENS)],
    ),
    "messages, content after message_stop": (
        SSE,
        [format_typed("message_start")],
        [format_typed("message_stop"), format_typed("message_start")],
    ),
    "a2a": (
        SSE,
        [
            format_rpc(id=1, result={"kind": "task", "id": "t", "status": {"state": "submitted"}}),
            format_a2a_status("working", final=False),
            format_a2a("artifact-update", artifact=ARTIFACT, lastChunk=True),
            format_a2a("artifact-update", artifact=ARTIFACT),
        ],
        [
            format_a2a("artifact-update", artifact=ARTIFACT, lastChunk=True),
            format_a2a_status("completed"),
            format_a2a_status("working"),
        ],
    ),
    "a2a, final": (
        SSE,
        [format_a2a_status("working")],
        [format_a2a_status("working", final=True), format_a2a_status("working")],
    ),
    "a2a 1.0": (
        SSE,
        [
            format_a2a_v1("statusUpdate", status={"state": "TASK_STATE_WORKING"}),
            format_a2a_v1("artifactUpdate", artifact=ARTIFACT),
        ],
        [
            format_a2a_v1("message", parts=[{"text": "a"}]),
            format_a2a_v1("artifactUpdate", artifact=ARTIFACT),
        ],
    ),
    "mcp, task": (
        SSE,
        [b"event: message\nid: 1\ndata:\n\n", NOTIFICATION],
        [format_rpc(id=1, result={"task": {"taskId": "t", "status": "working"}}), NOTIFICATION],
    ),
    "gemini, two turns": (
        SSE,
        [format_gemini("a", finishReason="STOP")],
        [format_gemini("b", finishReason="STOP"), format_gemini("")],
    ),
    "unknown, notifications after the end": (
        SSE,
        [NOTIFICATION],
        [format_event({"outcome": "ok"}, "over"), NOTIFICATION, NOTIFICATION, format_chat("")],
    ),
    "unknown, content after a conventional end": (
        SSE,
        [NOTIFICATION],
        [format_event({}, "end"), NOTIFICATION, format_chat("a"), *map(format_event, TOKENS)],
    ),
    "chat, mislabelled": ("text/plain", [format_chat("a")], [format_chat("", "stop"), DONE_EVENT]),
    "chat, byte order mark": (
        "application/octet-stream",
        [b"\xef\xbb\xbf" + format_chat("a")],
        [format_chat("", "stop"), b"data:[DONE]"],
    ),
    "chat, data on two lines": (
        SSE,
        [format_chat("a")],
        [
            b'data: {"choices": [{"delta": {},\ndata: "finish\\u005freason": "stop"}]}\n\n',
            DONE_EVENT,
        ],
    ),
    "gemini": (SSE, [format_gemini("a")], [format_gemini("b", finishReason="STOP")]),
    "mcp": (
        SSE,
        [format_rpc(method="notifications/progress"), format_rpc(id=7, method="roots/list")],
        [format_rpc(id=1, result={}), format_rpc(method="notifications/message")],
    ),
    "ollama": (NDJSON, [OLLAMA_TOKEN], [b'{"done": true}\n']),
    "ollama, no type": ("", [OLLAMA_TOKEN], [b'{"done":true}']),
    "unknown": (
        SSE,
        [format_event({"piece": "a"}), format_event({"piece": "b"})],
        [
            format_event({"piece": "c"}),
            format_event({"outcome": "ok"}, "over"),
            *[format_event({}, "ping")] * 2,
            format_event({"cost": 3}),
            DONE_EVENT,
        ],
    ),
    "unknown, text": (SSE, [format_event("a"), format_event("b")], [format_event("THE END")]),
    "unknown, lines": (
        "application/jsonl",
        [format_line(status="running", n=1)],
        [format_line(status="running", n=2), format_line(status="ok", n=2), format_line(n=0)],
    ),
    "text": ("text/plain", [b"one\n", b"two\n"], []),
}


def receive_response(client, method="GET"):
    """Returns the response, the body that arrived, and whether it ended without an error."""
    client.close()
    client.request(method, "/")
    response, chunks = client.getresponse(), []
    try:
        while chunk := response.read1():
            chunks.append(chunk)
    except (ConnectionResetError, http.client.IncompleteRead):
        return response, b"".join(chunks), False
    return response, b"".join(chunks), True


@pytest.fixture
def check_stream(cluster, start_serve, malicious_gateway):
    _, client = start_serve("--gateway", malicious_gateway.url)

    def check(chunks, expected, **head):
        cluster.set_app(make_stream_app(chunks, **head))
        malicious_gateway.attack = forward_unchanged
        assert receive_response(client)[1:] == (b"".join(chunks), True)
        malicious_gateway.attack = drop_final_entry
        response, body, is_complete = receive_response(client)
        released, _, error = body.partition(b"event: error\n")
        assert (response.status, is_complete, len(released)) == (200, False, len(expected))
        assert released == expected
        return error

    return check


@pytest.mark.parametrize("name", STREAMS)
def test_holdback_serve_stream_without_final_entry_withholds_end(check_stream, name):
    content_type, released, withheld = STREAMS[name]
    for line_end in (b"\n", b"\r\n", b"\r"):
        events = [event.replace(b"\n", line_end) for event in released + withheld]
        body, expected = b"".join(events), b"".join(events[: len(released)])
        for chunks in (events, [body], [bytes([byte]) for byte in body]):
            error = check_stream(chunks, expected, content_type=content_type)
            assert (b"the report is incomplete" in error) == (b"data:" in body)


def compress_zlib(chunks, window_bits):
    compressor = zlib.compressobj(wbits=window_bits)
    flushed = [compressor.compress(chunk) + compressor.flush(zlib.Z_SYNC_FLUSH) for chunk in chunks]
    return [*flushed, compressor.flush()]


def compress_brotli(chunks):
    """One uncompressed meta-block per chunk (RFC 7932). The WBITS bit precedes the first."""
    headers = [(len(chunk) - 1) << 3 | 1 << 19 for chunk in chunks]
    headers[0] <<= 1
    return [*(h.to_bytes(3, "little") + p for h, p in zip(headers, chunks, strict=True)), b"\x03"]


COMPRESSORS = {
    "gzip": lambda chunks: compress_zlib(chunks, 31),
    "deflate": lambda chunks: compress_zlib(chunks, 15),
    "br": compress_brotli,
    "zstd": lambda chunks: [subprocess.check_output(["zstd", "-qc"], input=p) for p in chunks],
}


@pytest.mark.parametrize("coding", COMPRESSORS)
def test_holdback_serve_compressed_stream_withholds_only_end(check_stream, coding):
    content_type, released, withheld = STREAMS["chat"]
    chunks = COMPRESSORS[coding](released + withheld)
    expected = b"".join(chunks[: len(released)])
    assert not check_stream(chunks, expected, content_type=content_type, content_encoding=coding)


def test_holdback_serve_binary_stream_withholds_last_frame(check_stream):
    check_stream([b"\0a", b"\0b", b"\x80end", b"\r\n"], b"\0a\0b", content_type="application/grpc")


@pytest.mark.parametrize("is_stream", [False, True])
def test_holdback_serve_response_over_memory_limit_withholds_tail(
    cluster, start_serve, malicious_gateway, is_stream
):
    body = format_typed("response.completed", image="x" * 17 * MIB)
    chunks = [body[offset : offset + 65536] for offset in range(0, len(body), 65536)]
    length = channel.STREAMED if is_stream else len(body)
    cluster.set_app(make_stream_app(chunks, length=length, content_type=SSE))
    _, client = start_serve("--gateway", malicious_gateway.url)
    assert (receive_response(client)[1:] == (body, True)) is True
    malicious_gateway.attack = drop_final_entry
    _, received, is_complete = receive_response(client)
    assert (is_complete, 0 < len(received) <= len(body) - 8 * MIB) == (False, True)


@pytest.mark.parametrize(
    ("method", "chunks", "head"),
    [
        ("GET", [b"tides"], {"length": 5}),
        ("GET", [], {"length": 0}),
        ("GET", [], {}),
        ("GET", [], {"status": 204, "length": -1}),
        ("HEAD", [], {"content_type": SSE}),
        ("GET", [b"moved", b"away"], {"status": 307, "location": "/other"}),
        ("GET", [b"[{},\n", b"{},\n", b"{}]"], {"content_type": "application/json"}),
        ("GET", [format_rpc(id=1, result={})], {"content_type": SSE}),
        (
            "GET",
            [format_chat("a"), DONE_EVENT],
            {"content_type": SSE, "content_encoding": "unknown"},
        ),
        ("GET", [format_chat("a"), DONE_EVENT], {"content_type": SSE, "content_encoding": "gzip"}),
    ],
)
def test_holdback_serve_nothing_safe_to_release_answers_502(
    cluster, start_serve, malicious_gateway, method, chunks, head
):
    cluster.set_app(make_stream_app(chunks, **head))
    _, client = start_serve("--gateway", malicious_gateway.url)
    response, body = fetch(client, method)
    assert (response.status, body) == (head.get("status", 200), b"".join(chunks))
    malicious_gateway.attack = drop_final_entry
    response, _, _ = receive_response(client, method)
    assert (response.status, response.headers["x-should-retry"]) == (502, "false")


def test_holdback_serve_killed_during_http_1_0_response_resets_connection(start_serve, pausing_app):
    server, client = start_serve()
    with socket.create_connection(
        (client.host, client.port), commands.TIMEOUT_SECONDS
    ) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n")
        assert connection.recv(4096).endswith(b"first")
        pid = server.process.pid
        [child] = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        os.kill(int(child), signal.SIGKILL)
        with pytest.raises(ConnectionResetError):
            connection.recv(1)


@pytest.mark.parametrize("name", ["chat", "messages", "ollama", "unknown"])
def test_holdback_request_stream_without_final_entry_withholds_end(
    cluster, malicious_gateway, name
):
    content_type, released, withheld = STREAMS[name]
    cluster.set_app(make_stream_app(released + withheld, content_type=content_type))
    result = cluster.device.request("--gateway", malicious_gateway.url, "llm")
    assert (result.status, result.body) == (0, b"".join(released + withheld))
    malicious_gateway.attack = drop_final_entry
    result = cluster.device.request("--gateway", malicious_gateway.url, "llm")
    assert (result.status, result.body) == (1, b"".join(released))


def test_holdback_request_document_without_final_entry_is_truncated(cluster, malicious_gateway):
    malicious_gateway.attack = drop_final_entry
    options = "--gateway", malicious_gateway.url
    assert cluster.device.request(*options, "-I", "llm").body == b""
    assert cluster.device.request(*options, "-d", "tides", "-o", "unchecked", "llm").status == 1
    assert not (cluster.device.directory / "unchecked").exists()
    cluster.set_app(make_stream_app([b"[1,", b"2]", b"\n"], content_type="application/json"))
    assert cluster.device.request(*options, "llm").body == b"[1,"


@contextlib.contextmanager
def run_sdk(api, server):
    """Run clients/stream.py without inherited proxy, credential or telemetry variables."""
    script = host.ROOT / "tests/e2e/clients/stream.py"
    command = [host.fetch_cached("clients") / "bin/python", script, api, server.url]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={"DO_NOT_TRACK": "1"}, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.needs(fetch=["clients"])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_holdback_sdk_complete_report_streams_every_token(cluster, start_serve, api):
    content_type, released, withheld = STREAMS[api]
    printed = threading.Semaphore(0)

    def generate_events():
        for event in released + withheld:
            yield event
            if re.search(rb'"(high|tide)"', event):
                assert printed.acquire(timeout=commands.TIMEOUT_SECONDS)

    cluster.set_app(make_stream_app(generate_events(), content_type=content_type))
    with run_sdk(api, start_serve()[0]) as sdk:
        for token in TOKENS:
            assert sdk.stdout.readline() == f"{token}\n"
            printed.release()
        assert (sdk.stdout.read(), sdk.wait(commands.TIMEOUT_SECONDS)) == ("END\n", 0)


@pytest.mark.slow
@pytest.mark.needs(fetch=["clients"])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_holdback_sdk_without_final_entry_raises_cause(
    cluster, start_serve, malicious_gateway, api
):
    content_type, released, withheld = STREAMS[api]
    cluster.set_app(make_stream_app(released + withheld, content_type=content_type))
    malicious_gateway.attack = drop_final_entry
    with run_sdk(api, start_serve("--gateway", malicious_gateway.url)[0]) as sdk:
        output, error = sdk.communicate(timeout=commands.TIMEOUT_SECONDS)
    assert (output.split(), sdk.returncode, len(cluster.sessions)) == (TOKENS, 1, 1)
    assert "the report is incomplete" in error.splitlines()[-1]

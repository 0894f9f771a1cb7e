# SPDX-License-Identifier: Apache-2.0
"""Real clients, from their own packages and with their own defaults, under relgatectl run."""

import contextlib
import hashlib
import json
import os
import re
import socket
import subprocess
import textwrap

import pytest

from harness import host, reports
from harness.manual import handle_example_call

SOURCES = host.ROOT / "tests/e2e/clients"
EXAMPLE = host.ROOT / "Documentation/examples/agent"
PAYLOAD = "high tide"
HOST = "api.search.test"
# /etc/hosts cannot match a wildcard, so only clients that use the proxy variables reach this host.
WILDCARD_HOST = "a.wild.test"
MOCK_TOOL_KEYS = "addresses: [192.0.2.1], ca: /tmp/ca.pem"
POLICY = f"""
    role: proxy
    tools:
      search: {{url: "https://{HOST}/", {MOCK_TOOL_KEYS}}}
      plain: {{url: "http://{HOST}/v1/", addresses: [192.0.2.1]}}
      wild: {{url: "https://*.wild.test/", {MOCK_TOOL_KEYS}}}
    resolvers: [192.0.2.1]
"""


def make_slow_marks(*packages, fetch=()):
    return [pytest.mark.slow, pytest.mark.needs(*packages, fetch=fetch)]


PYPI_MARKS = make_slow_marks(fetch=["clients"])


def needs_pypi_clients(test):
    return PYPI_MARKS[0](PYPI_MARKS[1](test))


@pytest.fixture
def node(guest, dns, authority):
    guest.write("/tmp/ca.pem", authority.pem)
    guest.start_relgate(POLICY)
    return guest


@pytest.fixture
def tool(serve, authority):
    return serve(443, tls=authority.make_tls_context(HOST, WILDCARD_HOST))


def get_cached_program(guest, item, program):
    """Return the path of a cached program, after letting the sandbox's user traverse to it."""
    guest.run(["chmod", "o+x", *host.fetch_cached(item).parents])
    return host.fetch_cached(item) / "bin" / program


def run_and_render(guest, command, check=True):
    """Run command as a request. Return its result, its report, and "relgate report show" of it."""
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    run = ["relgatectl", "run", "--report", "/tmp/report.json", "--", *argv]
    result = guest.run(run, check, timeout=600)
    saved = guest.read("/tmp/report.json")
    text = subprocess.check_output(["relgate", "report", "show", "/dev/stdin"], input=saved)
    report = reports.validate(json.loads(saved))
    assert report["complete"], report["problems"]
    return result, report, text.decode()


def assert_post_recorded(guest, tool, command, name):
    url = f"https://{name}/q"
    result, report, _ = run_and_render(guest, [*command, url, PAYLOAD])
    assert json.loads(result.stdout)["body"] == PAYLOAD
    assert [call.body.decode() for call in tool.calls] == [PAYLOAD]
    assert [(call["url"], call["body"]) for call in report["outboundCalls"]] == [(url, PAYLOAD)]


def make_python_command(code, interpreter="/usr/bin/python3"):
    prelude = "import sys; url, payload = sys.argv[1:]\n"
    return [interpreter, "-c", prelude + textwrap.dedent(code)]


SYSTEM_CLIENTS = {
    "curl": ["sh", "-c", 'curl -sS -d "$1" "$0"'],
    "wget": ["sh", "-c", 'wget -nv -O- --post-data "$1" "$0"'],
    "urllib": make_python_command("""
        import urllib.request
        print(urllib.request.urlopen(url, payload.encode()).read().decode())
    """),
}
PYPI_CLIENTS = {
    "requests": (WILDCARD_HOST, "import requests; print(requests.post(url, payload).text)"),
    "httpx": (
        WILDCARD_HOST,
        "import httpx; print(httpx.post(url, content=payload, timeout=60).text)",
    ),
    "aiohttp": (
        HOST,
        """
        import aiohttp, asyncio
        async def main():
            async with aiohttp.request("POST", url, data=payload) as response:
                print(await response.text())
        asyncio.run(main())
        """,
    ),
}
FETCH = """
    const [url, body] = process.argv.slice(1);
    fetch(url, {method: "POST", body}).then(response => response.text()).then(console.log);
"""


@pytest.mark.parametrize("client", SYSTEM_CLIENTS)
def test_client_system_tool_post_is_recorded(node, tool, client):
    assert_post_recorded(node, tool, SYSTEM_CLIENTS[client], WILDCARD_HOST)


@needs_pypi_clients
@pytest.mark.parametrize("client", PYPI_CLIENTS)
def test_client_python_library_post_is_recorded(node, tool, client):
    name, code = PYPI_CLIENTS[client]
    assert_post_recorded(
        node, tool, make_python_command(code, get_cached_program(node, "clients", "python")), name
    )


@pytest.mark.slow
@pytest.mark.needs(fetch=["node"])
def test_client_node_24_fetch_is_recorded(node, tool):
    assert_post_recorded(
        node, tool, [get_cached_program(node, "node", "node"), "-e", FETCH], WILDCARD_HOST
    )


@pytest.mark.slow
@pytest.mark.needs("nodejs")
def test_client_older_node_fetch_is_recorded(node, tool):
    assert_post_recorded(node, tool, ["/usr/bin/node", "-e", FETCH], HOST)


@pytest.fixture
def build_directory():
    """A directory that the sandbox can read."""
    (directory := host.BUILD / "e2e/clients").mkdir(parents=True, exist_ok=True)
    return directory


@pytest.mark.slow
@pytest.mark.needs("golang-go")
def test_client_go_post_is_recorded(node, tool, build_directory):
    build = ["go", "build", "-o", build_directory / "fetch", SOURCES / "fetch.go"]
    subprocess.run(build, check=True, env={**os.environ, "GOCACHE": str(build_directory / "go")})
    assert_post_recorded(node, tool, [build_directory / "fetch"], WILDCARD_HOST)


@pytest.mark.slow
@pytest.mark.needs("default-jdk-headless")
def test_client_java_post_is_recorded(node, tool, build_directory):
    subprocess.run(["javac", "-d", build_directory, SOURCES / "Fetch.java"], check=True)
    assert_post_recorded(node, tool, ["java", "-cp", build_directory, "Fetch"], WILDCARD_HOST)


def test_client_git_clone_and_push_are_recorded(node, serve, authority, tmp_path):
    def serve_git(call):
        path, _, query = call.target.partition("?")
        cgi = {"GIT_PROJECT_ROOT": tmp_path, "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "app"}
        cgi |= {"REQUEST_METHOD": call.method, "PATH_INFO": path, "QUERY_STRING": query}
        cgi["CONTENT_TYPE"] = call.get_header("Content-Type") or ""
        output = subprocess.check_output(["/usr/bin/git", "http-backend"], input=call.body, env=cgi)
        head, _, body = output.partition(b"\r\n\r\n")
        call.reply(body, headers=dict(line.split(": ", 1) for line in head.decode().split("\r\n")))

    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", tmp_path / "r"], check=True)
    tool = serve(443, serve_git, authority.make_tls_context(WILDCARD_HOST))
    script = f"""
        cd && git clone -q https://{WILDCARD_HOST}/r && cd r &&
        git -c user.name=app -c user.email=app@a.test commit -q --allow-empty -m '{PAYLOAD}' &&
        git push -q origin HEAD:main
    """
    _, report, _ = run_and_render(node, script)
    assert PAYLOAD.encode() in subprocess.check_output(["git", "-C", tmp_path / "r", "log"])
    sizes = [call["bodySize"] for call in report["outboundCalls"]]
    assert sizes == [len(call.body) for call in tool.calls]


def test_client_pinned_key_fails_with_reason_in_report(node, tool):
    pin = "sha256//" + "A" * 43 + "="
    result, _, text = run_and_render(
        node, f"curl -sS --pinnedpubkey {pin} https://{HOST}/", check=False
    )
    assert result.returncode == 90 and not tool.connections
    assert re.search(r"^Refused .* cannot pin", text, re.M), text


def test_client_without_proxy_variables_is_checked_and_recorded(node, tool, serve):
    plain = serve(80)
    script = f"""
        direct() {{ env -i /usr/bin/curl -s -o /dev/null -w '%{{http_code}} ' "$@"; }}
        direct -d tides https://{HOST}/q
        direct http://{HOST}/v1/q
        direct http://{HOST}/private
        direct -H 'Host: other.test' http://{HOST}/v1/q
        direct http://other.test/v1/q
        direct http://192.0.2.1/v1/q
        true
    """
    result, report, _ = run_and_render(node, script)
    assert result.stdout.split() == ["200", "200", "403", "403", "000", "000"]
    assert [call.body for call in tool.calls] == [b"tides"]
    assert [call.target for call in plain.calls] == ["/v1/q"]
    assert [call["tool"] for call in report["outboundCalls"]] == ["search", "plain"]
    assert len(report["refusedCalls"]) == 2
    assert ("192.0.2.1", 80) in [(denial["address"], denial["port"]) for denial in report["denied"]]


def test_client_without_proxy_variables_streams_and_detects_truncation(node, serve):
    def echo_or_truncate(call):
        if call.target == "/v1/echo":
            call.reply(call.body)
        else:
            call.sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart")
            call.sock.shutdown(socket.SHUT_RDWR)

    serve(80, echo_or_truncate)
    script = f"""
        seq 300000 | env -i /usr/bin/curl -sS -T - http://{HOST}/v1/echo | sha256sum
        env -i /usr/bin/curl -s http://{HOST}/v1/cut; echo " $?"
    """
    result, report, _ = run_and_render(node, script)
    sent = "".join(f"{number}\n" for number in range(1, 300001))
    assert result.stdout.split() == [hashlib.sha256(sent.encode()).hexdigest(), "-", "part", "18"]
    assert report["outboundCalls"][0]["body"] == sent


def test_client_without_proxy_variables_exiting_early_is_recorded(node, serve):
    serve(80)
    send = f"printf 'GET /v1/bye HTTP/1.1\\r\\nHost: {HOST}\\r\\n\\r\\n' >/dev/tcp/{HOST}/80"
    _, report, _ = run_and_render(node, ["bash", "-c", send])
    assert [call["url"] for call in report["outboundCalls"]] == [f"http://{HOST}/v1/bye"]


def test_report_show_terminal_escapes_and_html_are_escaped(node, tool):
    payload = json.dumps({"q": "\x1b[2J<script>alert(1)</script>"})
    _, _, text = run_and_render(node, ["curl", "-s", "-d", payload, f"https://{HOST}/?a=%1b%5b2J"])
    page = node.run("relgate report show --html /tmp/report.json").stdout
    assert r"q = \x1b[2J<script>" in text and r"a = \x1b[2J" in text
    assert "\x1b" not in text + page and "<script" not in page and "alert(1)" in page


@contextlib.contextmanager
def run_real_server(kind, authority):
    """Yield the server's stdout, which has one line for each call that it receives."""
    command = [host.fetch_cached("clients") / "bin/python", SOURCES / "servers.py", kind]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("192.0.2.1", 443)) == 0

    with host.spawn([*command, authority.issue([WILDCARD_HOST])], stdout=subprocess.PIPE) as server:
        host.wait_for(is_listening, f"the {kind} server", 120)
        yield server.stdout


PROTOCOLS = {
    "grpc": (
        f"{WILDCARD_HOST}:443",
        """
        import grpc
        rpc = grpc.secure_channel(url, grpc.ssl_channel_credentials()).unary_unary("/Search/Ask")
        print(rpc(bytes([0x0A, len(payload)]) + payload.encode(), timeout=120).decode())
        """,
        rf"field 1 = {PAYLOAD}",
    ),
    "mcp": (
        f"https://{WILDCARD_HOST}/mcp",
        """
        import asyncio, mcp
        async def main():
            async with mcp.Client(url) as client:
                print((await client.call_tool("note", {"text": payload})).content[0].text)
        asyncio.run(main())
        """,
        rf"MCP tool note\n +words = {PAYLOAD}",
    ),
    "websocket": (
        f"wss://{WILDCARD_HOST}/",
        """
        from websockets.sync.client import connect
        with connect(url, open_timeout=120) as peer:
            peer.send(payload)
            print(peer.recv())
        """,
        rf"message 1\n +{PAYLOAD}",
    ),
}


@needs_pypi_clients
@pytest.mark.parametrize("kind", PROTOCOLS)
def test_client_protocol_with_real_server_is_decoded(node, authority, kind):
    url, code, expected_pattern = PROTOCOLS[kind]
    with run_real_server(kind, authority) as received:
        command = make_python_command(code, get_cached_program(node, "clients", "python"))
        result, _, text = run_and_render(node, [*command, url, PAYLOAD])
        assert result.stdout == f"got {PAYLOAD}\n"
        assert received.readline().decode() == f"{PAYLOAD}\n"
    assert re.search(expected_pattern, text), text


@needs_pypi_clients
def test_client_openai_sdk_chat_stream_is_recorded(node, serve, authority):
    def stream_completion(call):
        chunks = [json.dumps({"choices": [{"delta": {"content": text}}]}) for text in "ab"]
        events = "".join(f"data: {chunk}\n\n" for chunk in [*chunks, "[DONE]"])
        call.reply(events.encode(), headers={"Content-Type": "text/event-stream"})

    tool = serve(443, stream_completion, authority.make_tls_context(WILDCARD_HOST))
    code = """
        import openai
        chat = openai.OpenAI(base_url=url, api_key="unused").chat.completions
        messages = [{"role": "user", "content": payload}]
        for chunk in chat.create(model="m", messages=messages, stream=True):
            print(chunk.choices[0].delta.content)
    """
    command = make_python_command(code, get_cached_program(node, "clients", "python"))
    result, report, text = run_and_render(node, [*command, f"https://{WILDCARD_HOST}/v1", PAYLOAD])
    assert result.stdout == "a\nb\n"
    assert [call["body"].encode() for call in report["outboundCalls"]] == [tool.calls[0].body]
    assert f"messages[0] (user) = {PAYLOAD}" in text


@needs_pypi_clients
def test_client_example_agent_calls_are_recorded_without_secret(guest, dns, serve, authority):
    tools = serve(
        443, handle_example_call, authority.make_tls_context("api.model.test", HOST, "weather.test")
    )
    policy = (EXAMPLE / "policy.yaml").read_text().replace("    env:", "    prewarm: 0\n    env:")
    policy = policy.replace("    url:", "    addresses: [192.0.2.1]\n    ca: /tmp/ca.pem\n    url:")
    guest.write("/tmp/ca.pem", authority.pem)
    guest.write("/etc/relgate/secrets/model-key", "Bearer sesame-sesame\n", 0o600)
    guest.start_relgate(policy + "resolvers: [192.0.2.1]\n")
    script = f"""
        export OPENAI_BASE_URL=https://api.model.test/v1 OPENAI_API_KEY=unused PORT=8080
        {get_cached_program(guest, "clients", "python")} {EXAMPLE}/agent.py &
        curl -sf --retry 200 --retry-delay 2 --retry-connrefused -d 'When?' localhost:8080
    """
    result, report, text = run_and_render(guest, script)

    assert result.stdout == "noon and fair"
    assert [call.target for call in tools.calls[1:3]] == [
        "/v1/q?q=tides",
        "/forecast?location=Brest",
    ]
    assert tools.calls[0].get_header("Authorization") == "Bearer sesame-sesame"
    calls = report["outboundCalls"]
    assert [call["tool"] for call in calls] == ["model", "search", "weather", "model"]
    assert [call["body"].encode() for call in calls] == [call.body for call in tools.calls]
    assert re.search(r"function forecast\n +location = Brest", text)
    assert "model-key" in text and "sesame" not in text + json.dumps(report)

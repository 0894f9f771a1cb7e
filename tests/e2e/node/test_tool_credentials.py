# SPDX-License-Identifier: Apache-2.0
"""An injected credential reaches neither the app nor, in clear, a public address."""

import concurrent.futures
import gzip
import threading

import pytest

from harness import http2, network
from harness.http1 import encode_chunk
from harness.in_guest.toolapp import Client, send_request
from harness.toolpath import SECRETS, make_policy, rebuild_http1, run_app

TOKEN = b"sk-Tok/en+0123456789"
CREDENTIAL = {"header": "Authorization", "secret": "token"}
# Outside the reserved ranges, but here an address of the private namespace's own bridge.
PUBLIC_ADDRESS = "11.0.0.1"


def start_gate(guest, authority, **tools):
    guest.write(f"{SECRETS}/token", f"Bearer {TOKEN.decode()}", 0o600)
    plain = {"url": "http://tool.test/", "credential": CREDENTIAL}
    tls = {"url": "https://tool.test/", "credential": CREDENTIAL, "ca": authority.pem}
    guest.start_relgate(make_policy(plain=plain, tls=tls, **tools))


def test_tool_credential_echoed_over_http1_is_masked(guest, dns, serve, authority):
    def echo_credential(call):
        token = call.get_header("authorization").removeprefix("Bearer ").encode()
        match call.target:
            case "/plain":
                call.reply(b"bad key " + token, 401, {"X-Seen": token.decode()})
            case "/gzip":
                call.reply(gzip.compress(token * 100000), headers={"Content-Encoding": "gzip"})
            case "/opaque":
                call.reply(token[::-1], headers={"Content-Encoding": "compress"})
            case "/range":
                first, last = map(int, call.get_header("range").removeprefix("bytes=").split("-"))
                last = min(last, len(token) - 1)
                headers = {"Content-Range": f"bytes {first}-{last}/{len(token)}"}
                call.reply(token[first : last + 1], 206, headers)
            case "/stream":
                head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
                call.sock.sendall(head + encode_chunk(b"data: " + token[:9]))
                assert resumed.wait(240)
                call.sock.sendall(encode_chunk(token[9:]) + encode_chunk(b""))
            case "/resume":
                resumed.set()
                call.reply()
            case "/socket":
                head = b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
                frames = b"\x01\x09" + token[:9] + b"\x80\x0d" + token[9:] + b"sk"
                call.sock.sendall(head + b"\r\n" + frames)

    def app():
        url, masked = "http://tool.test", b"*" * 20
        reply = send_request(f"{url}/plain")
        assert (reply.body, reply.headers["x-seen"]) == (b"bad key " + masked, masked.decode())
        reply = send_request(f"{url}/gzip", headers="Accept-Encoding: br, gzip\r\n")
        assert reply.body == masked * 100000 and "content-encoding" not in reply.headers
        send_request(f"{url}/opaque").assert_status(502, "cannot be searched for the credential")
        reply = send_request(f"{url}/range", headers="Range: bytes=3-6\r\n").assert_status(206)
        assert (reply.body, reply.headers["content-range"]) == (b"****", "bytes 3-6/20")

        client = Client().start_request(f"{url}/stream")
        client.read_head().assert_status(200)
        chunks = client.read_chunks()
        assert next(chunks) == b"data: "
        send_request(f"{url}/resume").assert_status(200)
        assert b"".join(chunks) == masked

        upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n"
        upgrade += "Sec-WebSocket-Extensions: permessage-deflate\r\n"
        client = Client().start_request(f"{url}/socket", headers=upgrade)
        client.read_head().assert_status(101)
        assert client.input.read(24) == b"\x81\x16" + masked + b"sk"

    resumed = threading.Event()
    tool = serve(80, echo_credential)
    start_gate(guest, authority)
    calls = run_app(guest, app)["outboundCalls"]
    assert tool.calls[1].get_header("accept-encoding") == "gzip"
    assert b"permessage-deflate" not in tool.received
    injected = b"authorization: Bearer %s\r\n" % TOKEN
    received = tool.received.replace(injected, b"")
    assert all(rebuild_http1(call) in received for call in calls)
    assert len(received) == sum(len(rebuild_http1(call)) for call in calls)


def test_tool_credential_echoed_over_http2_is_masked(guest, dns, authority):
    def echo_credential(stream):
        token = dict(stream.headers)[b"authorization"].removeprefix(b"Bearer ")
        stream.connection.send_headers(stream.stream_id, [(":status", "200"), ("x-seen", token)])
        stream.connection.send_data(stream.stream_id, token[:9])
        stream.connection.send_data(stream.stream_id, token[9:] + b"\n")
        stream.connection.send_headers(stream.stream_id, [("x-trailer", token)], end_stream=True)

    start_gate(guest, authority)
    with http2.Tool(443, echo_credential, authority.make_tls_context("tool.test")):
        result, _ = guest.run_request("""
            curl -sS -D - --http2 https://tool.test/
            curl -sS -D - --http1.1 https://tool.test/
        """)
    assert result.stdout.count("*" * len(TOKEN)) == 6 and "0123456789" not in result.stdout


@pytest.mark.slow
@pytest.mark.needs("python3-grpcio")
def test_tool_credential_echoed_over_grpc_is_masked(guest, dns, authority):
    import grpc

    def echo_credential(requests, context):
        token = dict(context.invocation_metadata())["authorization"].removeprefix("Bearer ")
        context.set_compression(grpc.Compression.Gzip)
        for count in requests:
            yield token.encode() * int(count) + b" sk"
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"bad key {token}")

    def app():
        import queue

        import grpc

        requests = queue.Queue()
        method = grpc.insecure_channel("tool.test:80").stream_stream("/tides/Echo")
        replies = method(iter(requests.get, None), timeout=100)
        for count in 1, 1000:  # gRPC compresses only the long message
            requests.put(b"%d" % count)
            assert next(replies) == b"*" * 20 * count + b" sk"
        requests.put(None)
        assert replies.details() == "bad key " + "*" * 20

    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo_credential)}
    handlers = [grpc.method_handlers_generic_handler("tides", methods)]
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), handlers)
    server.add_insecure_port("[::]:80")
    server.start()
    try:
        start_gate(guest, authority)
        run_app(guest, app)
    finally:
        server.stop(0).wait()


@pytest.fixture
def public_address(private_network):
    network.run_ip(f"address add {PUBLIC_ADDRESS}/32 dev {network.BRIDGE}")
    yield PUBLIC_ADDRESS
    network.run_ip(f"address delete {PUBLIC_ADDRESS}/32 dev {network.BRIDGE}")


def test_tool_credential_over_http_to_public_address_is_refused(
    guest, dns, serve, authority, public_address
):
    def app():
        send_request("http://exposed.test/").assert_status(403, "give tool 'exposed' an https URL")
        send_request("http://mixed.test/").assert_status(200)
        send_request("http://open.test/").assert_status(200)
        Client().start_tls("secure.test").send_request("/").assert_status(200)

    tool, secure = serve(80), serve(443, tls=authority.make_tls_context("secure.test"))
    dns.records = {f"{name}.test": [public_address] for name in ("exposed", "open", "secure")}
    dns.records["mixed.test"] = [public_address, network.OUTSIDE]
    keys = {"addresses": [public_address, network.OUTSIDE], "credential": CREDENTIAL}
    start_gate(
        guest,
        authority,
        exposed={"url": "http://exposed.test/", **keys},
        mixed={"url": "http://mixed.test/", **keys},
        open={"url": "http://open.test/", "addresses": None},
        secure={"url": "https://secure.test/", "ca": authority.pem, **keys},
    )
    report = run_app(guest, app)
    assert [call.get_header("host") for call in tool.calls] == ["mixed.test", "open.test"]
    assert secure.calls[0].get_header("authorization") == f"Bearer {TOKEN.decode()}"
    connected_addresses = [
        connection["address"]
        for connection in report["connections"]
        if connection["class"] == "tool"
    ]
    assert connected_addresses == [network.OUTSIDE, public_address, public_address]
    assert "plain HTTP would expose" in report["refusedCalls"][0]["reason"]

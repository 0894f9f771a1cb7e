# SPDX-License-Identifier: Apache-2.0
"""HTTP/2 on either side of callout, and gRPC."""

import concurrent.futures
import hashlib

import h2.errors
import pytest

from harness import host, http2
from harness.in_guest.toolapp import Client
from harness.toolpath import get_body, make_policy, rebuild_http1, rebuild_http2, run_app

pytestmark = pytest.mark.sanitized


def test_tool_http2_client_reaches_http1_and_http2_tools(guest, dns, serve, authority):
    def handle_stream(stream):
        stream.reply(b"new\n", end=stream.path != "/cut")
        if stream.path == "/cut":
            stream.connection.reset_stream(stream.stream_id)

    large_body = bytes(range(256)) * 8192
    http1_tool = serve(
        443, lambda call: call.reply(large_body), authority.make_tls_context("tool.test")
    )
    tls = {"url": "https://tool.test/", "ca": authority.pem}
    guest.start_relgate(make_policy(old=tls, new={**tls, "url": "https://tool.test:8443/"}))
    with http2.Tool(8443, handle_stream, authority.make_tls_context("tool.test")) as http2_tool:
        result, first = guest.run_request("""
            cd /tmp
            curl -sS -o large -w '%{http_version}\n' -H 'Cookie: a=1' -H 'Cookie: b=2' \
                https://tool.test/ --next -I -o /dev/null -w '%{http_code}\n' https://tool.test/
            sha256sum <large
            curl -sS -T large -H 'Expect: 100-continue' https://tool.test:8443/put
        """)
        truncated, second = guest.run_request(
            ["curl", "-sS", "https://tool.test:8443/cut"], check=False
        )
    assert result.stdout.split() == ["2", "200", hashlib.sha256(large_body).hexdigest(), "-", "new"]
    get, head, put = first["outboundCalls"]
    assert http1_tool.received == rebuild_http1(get) + rebuild_http1(head)
    assert http1_tool.calls[0].get_header("cookie") == "a=1; b=2"
    assert get_body(put) == large_body and put["protocol"] == "h2"
    received = [(stream.headers, stream.body, stream.trailers) for stream in http2_tool.streams]
    assert received == [rebuild_http2(put), rebuild_http2(*second["outboundCalls"])]
    assert truncated.returncode and "reset" in second["outboundCalls"][0]["error"]
    # Both requests shared one connection, and its HPACK table kept no header of the first.
    (connection,) = http2_tool.connections
    assert not connection.decoder.header_table.dynamic_entries


def test_tool_http2_refused_stream_is_retried(guest, dns, authority):
    def handle_stream(stream):
        if stream.path == "/never" or len(tool.streams) == 1:
            stream.connection.reset_stream(stream.stream_id, h2.errors.ErrorCodes.REFUSED_STREAM)
        else:
            stream.reply(b"ok")

    guest.start_relgate(make_policy(tool={"url": "https://tool.test/", "ca": authority.pem}))
    with http2.Tool(443, handle_stream, authority.make_tls_context("tool.test")) as tool:
        result, report = guest.run_request(
            "curl -sd words https://tool.test/ https://tool.test/never"
        )
    reason = "the tool refused the HTTP/2 stream without processing it"
    assert result.stdout == f"okrelgate: tool.test: {reason}\n"
    assert [stream.body for stream in tool.streams] == [b"words"] * 6
    attempts = [(call["body"], call["status"]) for call in report["outboundCalls"]]
    assert attempts == [("words", 0), ("words", 200)] + [("words", 0)] * 4


def test_tool_http2_streams_are_independent_and_limited(guest, dns, serve):
    def handle_stream(stream):
        if stream.path != "/hold":
            stream.reply(b"ok")

    def app():
        import h2.connection
        import h2.events
        import h2.settings

        class AppConnection(h2.connection.H2Connection):
            def __init__(self):
                super().__init__()
                self.config.validate_outbound_headers = False
                self.config.normalize_outbound_headers = False
                self.client = Client().open_tunnel("tool.test:80")
                self.initiate_connection()

            def start(self, path, *extra_headers, host="tool.test"):
                stream_id = self.get_next_available_stream_id()
                fields = [(":method", "GET"), (":scheme", "http"), (":authority", host)]
                self.send_headers(
                    stream_id, [*fields, (":path", path), *extra_headers], end_stream=True
                )
                return stream_id

            def get_status(self, *request, **options):
                stream_id = self.start(*request, **options)
                for _ in range(1000):
                    self.client.send(self.data_to_send())
                    for event in self.receive_data(self.client.input.read1()):
                        if isinstance(event, h2.events.ResponseReceived):
                            assert event.stream_id == stream_id
                            return int(dict(event.headers)[b":status"])
                        if isinstance(event, h2.events.StreamReset):
                            return "reset"
                return None

        connection = AppConnection()
        held_stream_id = connection.start("/hold")
        assert connection.get_status("/past") == 200
        connection.reset_stream(held_stream_id)
        assert connection.get_status("/", host="other.test") == 403
        assert connection.get_status("/", ("host", "other.test")) == 400
        assert connection.get_status("/", *[("a", "b")] * 300) == 431
        assert connection.get_status("/", ("transfer-encoding", "chunked")) == "reset"
        clients = [AppConnection() for _ in range(4)]
        for client in clients:
            for _ in range(64):
                client.start("/hold")
            assert client.get_status("/count") == (429 if client is clients[-1] else 200)
        # A refusal whose body is blocked by a zero flow-control window still counts as an open
        # call.
        for connection in [AppConnection(), AppConnection(), AppConnection()]:
            connection.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 0})
            statuses = [connection.get_status("/unread") for _ in range(90)]
        assert statuses == [429] * 76 + ["reset"] * 14, statuses

    guest.start_relgate(make_policy(tool="http://tool.test/"))
    with http2.Tool(80, handle_stream) as tool:
        report = run_app(guest, app)
        host.wait_for(lambda: tool.streams[0].reset, "the tool to receive RST_STREAM")
    assert len(tool.streams) > 190 and len(tool.connections) <= 3
    assert "the app disconnected" in report["outboundCalls"][0]["error"]
    assert "256 calls open" in report["refusedCalls"][-1]["reason"]
    assert sum(refusal["count"] for refusal in report["refusedCalls"]) == 5 + 256


@pytest.mark.slow
@pytest.mark.needs("python3-grpcio")
def test_tool_grpc_bidirectional_stream_is_relayed(guest, dns, authority):
    import grpc

    def echo_uppercase(requests, context):
        for request in requests:
            yield request.upper()
        context.set_trailing_metadata([("count", "2")])

    def abort_call(request, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "no such tide")

    def app():
        import queue

        import grpc

        def get_rpc_error(call):
            try:
                call(b"", timeout=60)
            except grpc.RpcError as error:
                return error.code().name, error.details()
            return None

        for channel in (
            grpc.secure_channel("tool.test:443", grpc.ssl_channel_credentials()),
            grpc.insecure_channel("tool.test:80"),
        ):
            requests = queue.Queue()
            replies = channel.stream_stream("/tides/Shout")(iter(requests.get, None), timeout=100)
            for request in b"high", b"low" * 200000:
                requests.put(request)
                assert next(replies) == request.upper()
            requests.put(None)
            assert not list(replies) and dict(replies.trailing_metadata()) == {"count": "2"}
            assert get_rpc_error(channel.unary_unary("/tides/Refuse")) == (
                "NOT_FOUND",
                "no such tide",
            )
            code, details = get_rpc_error(channel.unary_unary("/other/Call"))
            assert code == "PERMISSION_DENIED" and "only paths under /tides/" in details

    methods = {
        "Shout": grpc.stream_stream_rpc_method_handler(echo_uppercase),
        "Refuse": grpc.unary_unary_rpc_method_handler(abort_call),
    }
    handlers = [grpc.method_handlers_generic_handler("tides", methods)]
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), handlers)
    pem = authority.issue(["tool.test"]).read_bytes()
    server.add_secure_port("[::]:443", grpc.ssl_server_credentials([(pem, pem)]))
    server.add_insecure_port("[::]:80")
    server.start()
    try:
        tls = {"url": "https://tool.test/tides/", "ca": authority.pem}
        guest.start_relgate(make_policy(tls=tls, plain="http://tool.test/tides/"))
        calls = run_app(guest, app)["outboundCalls"]
    finally:
        server.stop(0).wait()
    assert [call.get("error") for call in calls] == [None] * 4
    assert get_body(calls[0]).startswith(b"\0\0\0\0\4high")

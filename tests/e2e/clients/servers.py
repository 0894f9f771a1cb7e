# SPDX-License-Identifier: Apache-2.0
"""servers.py KIND PEM: a gRPC, MCP or WebSocket server on port 443 that prints each message."""

import concurrent.futures
import sys
from pathlib import Path

kind, pem = sys.argv[1:]


def note(text):
    print(text, flush=True)
    return f"got {text}"


if kind == "grpc":
    import grpc

    def handle_rpc(request, context):
        return note(request[2:].decode()).encode()

    methods = {"Ask": grpc.unary_unary_rpc_method_handler(handle_rpc)}
    handler = grpc.method_handlers_generic_handler("Search", methods)
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(), [handler])
    key_and_certificate = Path(pem).read_bytes()
    server.add_secure_port(
        "192.0.2.1:443", grpc.ssl_server_credentials([(key_and_certificate, key_and_certificate)])
    )
    server.start()
    server.wait_for_termination()
elif kind == "mcp":
    import uvicorn
    from mcp.server import MCPServer

    server = MCPServer("search")
    server.add_tool(note)
    app = server.streamable_http_app(host="192.0.2.1")
    uvicorn.run(app, host="192.0.2.1", port=443, ssl_certfile=pem, log_level="warning")
else:
    import ssl

    from websockets.sync.server import serve

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    serve(lambda peer: peer.send(note(peer.recv())), "192.0.2.1", 443, ssl=tls).serve_forever()

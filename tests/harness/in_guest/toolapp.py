# SPDX-License-Identifier: Apache-2.0
"""An HTTP client that sends callout exactly the given bytes. It runs in a sandbox."""

import os
import socket


class Reply:
    def __init__(self, status, headers):
        self.status, self.headers, self.body = status, headers, b""

    def assert_status(self, status, expected_text=""):
        """Assert the status, and that the body contains expected_text."""
        assert self.status == status and expected_text.encode() in self.body, (
            self.status,
            self.body,
        )
        return self


class Client:
    """One connection to callout."""

    def __init__(self):
        self.sock = socket.socket()
        self.sock.settimeout(240)
        self.sock.connect(("127.0.0.1", 3128))
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = self.sock.makefile("rb")

    def send(self, data):
        self.sock.sendall(data.encode("latin-1") if isinstance(data, str) else data)
        return self

    def read_head(self):
        status = int(self.input.readline().split()[1])
        lines = iter(lambda: self.input.readline().decode("latin-1").strip(), "")
        return Reply(status, dict(line.partition(": ")[::2] for line in lines))

    def read_chunks(self):
        """Raises ValueError if the body is truncated."""
        while size := int(self.input.readline(), 16):
            yield self.input.read(size + 2)[:size]
        while self.input.readline().strip():
            pass

    def read_reply(self):
        reply = self.read_head()
        if "transfer-encoding" in reply.headers:
            reply.body = b"".join(self.read_chunks())
        else:
            reply.body = self.input.read(int(reply.headers.get("content-length", 0)))
        return reply

    def start_request(self, target, method="GET", headers="", body=None):
        if body is not None:
            headers += f"Content-Length: {len(body)}\r\n"
        return self.send(f"{method} {target} HTTP/1.1\r\n{headers}\r\n{body or ''}")

    def send_request(self, *request, **options):
        return self.start_request(*request, **options).read_reply()

    def open_tunnel(self, authority):
        """Send a CONNECT for authority, which must succeed."""
        self.send_request(authority, "CONNECT").assert_status(200)
        return self

    def start_tls(self, host, port=443, server_name=None, alpn="http/1.1"):
        """Open a tunnel to host and start TLS in it, with server_name (default: host) as SNI."""
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(os.environ["SSL_CERT_FILE"])
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.hostname_checks_common_name = False
        context.set_alpn_protocols([alpn])
        self.open_tunnel(f"{host}:{port}").input.close()
        self.sock = context.wrap_socket(self.sock, server_hostname=server_name or host.strip("[]"))
        self.input = self.sock.makefile("rb")
        return self

    def close(self):
        self.input.close()
        self.sock.close()


def send_request(*request, **options):
    return Client().send_request(*request, **options)


def raises(error, action):
    """Return whether action() raises error."""
    try:
        action()
    except error:
        return True
    return False

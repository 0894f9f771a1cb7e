# SPDX-License-Identifier: Apache-2.0
"""scout's HTTP client, and the default TLS roots of scout and callout."""

import gzip
import os
import socket
import ssl
import struct
import subprocess
import threading

import pytest

from harness import host, mocks, network
from harness.sealed import make_log_handler

pytestmark = pytest.mark.unsanitized

SYSTEM_ROOTS_PATH = "/etc/ssl/certs/ca-certificates.crt"
MAX_BODY_SIZE = 100_000
BODY = os.urandom(MAX_BODY_SIZE)
GZIP = {"Content-Encoding": "gzip"}
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def fetch_url(url, timeout_ms=60_000, roots=None):
    """Return the body as bytes, or the error as str. roots replaces the system CA bundle."""
    command = [host.BUILD / "tests/e2e/scout_get", url, str(MAX_BODY_SIZE), str(timeout_ms)]
    if roots:
        script = f'mount --bind "$0" {SYSTEM_ROOTS_PATH} && exec "$@"'
        command = ["unshare", "--mount", "sh", "-c", script, roots, *command]
    result = subprocess.run(command, capture_output=True, timeout=120)
    return result.stderr.decode() if result.returncode else result.stdout


def get_url(server, address=network.OUTSIDE):
    return f"{'https' if server.tls else 'http'}://{address}:{server.port}/log/checkpoint"


def make_reply_handler(*arguments):
    return lambda call: call.reply(*arguments)


def make_raw_handler(raw):
    def send(call):
        call.sock.sendall(raw)
        call.sock.shutdown(1)

    return send


@pytest.mark.parametrize(
    "handler",
    [
        make_reply_handler(BODY),
        make_reply_handler(gzip.compress(BODY), 200, GZIP),
        make_raw_handler(
            CHUNKED + b"1\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (BODY[:1], MAX_BODY_SIZE - 1, BODY[1:])
        ),
        make_raw_handler(b"HTTP/1.0 200 OK\r\n\r\n" + BODY),
        make_raw_handler(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n\r\n" + BODY),
    ],
    ids=["counted", "gzip", "chunked", "until-close", "interim"],
)
def test_scout_maximum_body_arrives_in_each_framing(serve, handler):
    server = serve(0, handler)
    for address in (network.OUTSIDE, f"[{network.OUTSIDE6}]"):
        assert fetch_url(get_url(server, address)) == BODY
        call = server.calls[-1]
        assert (call.target, call.get_header("host")) == (
            "/log/checkpoint",
            f"{address}:{server.port}",
        )


@pytest.mark.parametrize(
    "handler, code, cause",
    [
        (make_reply_handler(b"", 404), "ENOENT", "HTTP status 404"),
        (make_reply_handler(b"", 302, {"Location": "/elsewhere"}), "EIO", "HTTP status 302"),
        (make_reply_handler(BODY + b"!"), "EFBIG", f"limit of {MAX_BODY_SIZE} bytes"),
        (make_reply_handler(gzip.compress(bytes(MAX_BODY_SIZE + 1)), 200, GZIP), "EFBIG", "limit"),
        (
            make_reply_handler(gzip.compress(bytes(MAX_BODY_SIZE * 100)), 200, GZIP),
            "EFBIG",
            "limit",
        ),
        (make_reply_handler(gzip.compress(BODY)[:-1], 200, GZIP), "EIO", "not valid gzip"),
        (make_reply_handler(BODY, 200, {"Content-Encoding": "br"}), "EIO", "coding is not gzip"),
        (make_raw_handler(CHUNKED + b"%x\r\n%b" % (MAX_BODY_SIZE * 9, BODY * 3)), "EFBIG", "limit"),
        (make_raw_handler(CHUNKED + b"5\r\nshort\r\n"), "ECONNRESET", "in the middle of a message"),
        (make_raw_handler(b""), "ECONNRESET", "closed before a response"),
        (make_raw_handler(b"SSH-2.0\r\n\r\n"), "EBADMSG", ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scout_invalid_response_error_names_url(serve, handler, code, cause):
    server = serve(0, handler)
    error = fetch_url(get_url(server))
    assert f": {code}" in error and cause in error and get_url(server) in error
    assert len(server.calls) == 1


def test_scout_body_without_length_needs_orderly_close(serve, authority):
    fragment = b"HTTP/1.0 200 OK\r\n\r\nthe first half"

    def reset_connection(call):
        call.sock.sendall(fragment)
        call.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        call.sock.close()

    def close_tls(call):
        call.sock.sendall(fragment)
        call.sock.unwrap()

    def fetch_over_tls(handler):
        server = serve(0, handler, authority.make_tls_context(network.OUTSIDE))
        return fetch_url(get_url(server), roots=authority.path)

    assert "Connection reset" in str(fetch_url(get_url(serve(0, reset_connection))))
    assert ": EIO" in str(fetch_over_tls(make_raw_handler(fragment)))
    assert fetch_over_tls(close_tls) == b"the first half"


def test_scout_stalled_or_absent_server_fails(serve):
    released = threading.Event()

    def stall(call):
        call.sock.sendall(CHUNKED)
        released.wait(60)

    server = serve(0, stall)
    assert "ETIMEDOUT" in fetch_url(get_url(server), timeout_ms=200)
    released.set()
    assert "Connection refused" in fetch_url(f"http://{network.OUTSIDE}:1/")


def test_scout_https_needs_system_root_and_matching_address(serve, authority, tmp_path):
    def start_server(name=network.OUTSIDE, days=30):
        return get_url(
            serve(0, make_reply_handler(BODY), authority.make_tls_context(name, days=days))
        )

    # This CA has the same subject as the authority fixture's, but another key.
    same_subject_ca, roots = mocks.Authority(tmp_path), tmp_path / "roots"
    with open(SYSTEM_ROOTS_PATH) as system:
        roots.write_text(same_subject_ca.pem + system.read() + authority.pem)
    assert fetch_url(start_server(), roots=roots) == BODY
    assert "IP address mismatch" in fetch_url(start_server(network.GUEST), roots=roots)
    assert "expired" in fetch_url(start_server(days=-1), roots=roots)
    for other_roots in (None, same_subject_ca.path):
        assert "unable to get local issuer" in fetch_url(start_server(), roots=other_roots)
    damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    for text in ("", authority.pem + damaged + same_subject_ca.pem):
        roots.write_text(text)
        assert "not a list of PEM certificates" in fetch_url(start_server(), roots=roots)


@pytest.mark.parametrize("cipher", ["AES128-GCM-SHA256", "AES256-SHA384", "CHACHA20-POLY1305"])
def test_scout_tls_1_2_is_accepted(serve, authority, cipher):
    tls = authority.make_tls_context(network.OUTSIDE)
    tls.maximum_version = ssl.TLSVersion.TLSv1_2
    tls.set_ciphers(f"ECDHE-ECDSA-{cipher}")
    assert fetch_url(get_url(serve(0, make_reply_handler(BODY), tls)), roots=authority.path) == BODY


def test_programs_dynamic_section_omits_libcurl():
    commands = [host.BUILD / "bin" / name for name in ("relgated", "relgatectl", "relgate-audit")]
    programs = [*commands, *host.BUILD.glob("libexec/relgate/*")]
    dynamic_sections = subprocess.check_output(["readelf", "--dynamic", *programs], text=True)
    assert "[libcrypto.so" in dynamic_sections and "libcurl" not in dynamic_sections


@pytest.mark.slow
@pytest.mark.machine(tpm=True)
def test_scout_sealed_node_reaches_log_and_tool_with_system_roots(
    guest, dns, serve, authority, tmp_path
):
    server = serve(0, make_log_handler(tmp_path), authority.make_tls_context(network.OUTSIDE))
    serve(443, make_reply_handler(b"found"), authority.make_tls_context("search.test"))
    guest.write(SYSTEM_ROOTS_PATH, guest.read(SYSTEM_ROOTS_PATH) + authority.pem.encode())
    guest.needs_reboot = True
    guest.start_relgate(f"""
        role: proxy
        resolvers: [{network.OUTSIDE}]
        tools: {{search: {{url: "https://search.test/", addresses: [{network.OUTSIDE}]}}}}
        apps: {{a: {{command: [busybox, httpd, -f, -p, "8080"]}}}}
        log: https://{network.OUTSIDE}:{server.port}/
    """)
    assert guest.run_request("curl -sSf https://search.test/")[0].stdout == "found"
    guest.run("relgatectl seal")
    host.wait_for(lambda: any("tile/" in call.target for call in server.calls), "a tile", 120)

# SPDX-License-Identifier: Apache-2.0
"""Each call that is sent records the address and certificates of the server that got it."""

import hashlib
import socket
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import serialization

from harness import http2, mocks, network
from harness.toolpath import make_policy


def compute_digest(pem):
    der = x509.load_pem_x509_certificate(pem.encode()).public_bytes(serialization.Encoding.DER)
    return hashlib.sha256(der).hexdigest()


def issue_certificate(authority, version=ssl.TLSVersion.TLSv1_3):
    """Returns a server context that also sends the root, and the leaf in PEM."""
    path = authority.issue(["tool.test"])
    text = path.read_text()
    path.write_text(text + authority.pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.maximum_version = version
    context.load_cert_chain(path)
    return context, text[text.index("-----BEGIN CERTIFICATE") :]


def describe_peer(port, leaf=None, root=None):
    digests = leaf and {"leafSha256": compute_digest(leaf), "rootSha256": compute_digest(root)}
    return {"address": network.OUTSIDE, "port": port, **(digests or {})}


def fetch_peers(guest, *urls):
    _, report = guest.run_request(["curl", "-sS", *urls])
    assert report["complete"], report["problems"]
    return [call.get("peer") for call in report["outboundCalls"]]


def test_tool_peer_on_new_and_pooled_connections_is_recorded(guest, dns, serve, authority):
    (http1_context, http1_leaf), (http2_context, http2_leaf), (pinned, pinned_leaf) = (
        issue_certificate(authority) for _ in range(3)
    )
    tools = [serve(80), serve(443, tls=http1_context), serve(8444, tls=pinned)]
    urls = ["http://tool.test/", *(f"https://tool.test:{port}/" for port in (443, 8443, 8444))]
    guest.start_relgate(
        make_policy(
            plain=urls[0],
            old={"url": urls[1], "ca": authority.pem},
            new={"url": urls[2], "ca": authority.pem},
            pinned={"url": urls[3], "ca": pinned_leaf},
            closed="http://tool.test:81/",
        )
    )
    expected = [
        describe_peer(80),
        describe_peer(443, http1_leaf, authority.pem),
        describe_peer(8443, http2_leaf, authority.pem),
        describe_peer(8444, pinned_leaf, pinned_leaf),
    ]
    with http2.Tool(8443, tls=http2_context) as multiplexed:
        assert fetch_peers(guest, *urls, "http://tool.test:81/") == [*expected, None]
        assert fetch_peers(guest, *urls) == expected
    assert [len(tool.connections) for tool in tools] == [1] * 3
    assert len(multiplexed.connections) == 1


def test_tool_peer_on_resumed_and_replaced_sessions_is_recorded(
    guest, dns, serve, authority, tmp_path
):
    def reply_and_close(call):
        resumed.append(call.sock.session_reused)
        call.reply(headers={"Connection": "close"})
        call.sock.shutdown(socket.SHUT_WR)

    resumed, other = [], mocks.Authority(tmp_path)
    tool = serve(443, reply_and_close)
    guest.start_relgate(
        make_policy(tool={"url": "https://tool.test/", "ca": authority.pem + other.pem})
    )
    for issuer, version in (authority, ssl.TLSVersion.TLSv1_3), (other, ssl.TLSVersion.TLSv1_2):
        tool.tls, leaf = issue_certificate(issuer, version)
        peers = fetch_peers(guest, *["https://tool.test/"] * 3)
        assert peers == [describe_peer(443, leaf, issuer.pem)] * 3
    assert resumed == [False, True, True] * 2

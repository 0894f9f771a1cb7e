# SPDX-License-Identifier: Apache-2.0
"""Requests to a sealed guest that is in no log, and signals to its agent's processes."""

import contextlib
import os
import time

import cbor2
from cryptography.hazmat.primitives.asymmetric import ec

from . import attested, channel, host, network, tlog
from .attested import sha256
from .channel import encode_frame
from .malicious_gateway import InterceptedRequest
from .network import send_http_request

NODE = f"{network.GUEST}:7443"
SIGNAL_SCRIPT = """
    import contextlib, os, pathlib
    def get_name(pid):
        with contextlib.suppress(OSError):  # an audit or a sandbox may have just ended
            return pathlib.Path(f"/proc/{pid}/comm").read_text()
    [pid] = [
        int(pid)
        for group in pathlib.Path("/sys/fs/cgroup/relgate").glob("*/cgroup.procs")
        for pid in group.read_text().split()
        if get_name(pid) == NAME + "\\n"
    ]
    os.kill(pid, NUMBER)
"""


def make_signal_script(name, number):
    """Return Python code that sends the signal number to the agent's process called name."""
    return SIGNAL_SCRIPT.replace("NAME", repr(name)).replace("NUMBER", str(int(number)))


def make_log_handler(directory):
    """Return a mocks.Tool handler that serves a log with none of the guest's entries."""
    log = tlog.Log(directory / "log")
    log.append_releases()

    def handle_call(call):
        path = log.directory / call.target.lstrip("/")
        call.reply(path.read_bytes()) if path.is_file() else call.reply(status=404)

    return handle_call


def serve_log(serve, directory):
    """Serve make_log_handler(directory) with the serve fixture, and return the port."""
    return serve(0, make_log_handler(directory)).port


def wait_for_request_key(old=None):
    """Wait until the guest's bundle has a request key other than old, and return the key."""

    def get_new_key():
        with contextlib.suppress(OSError):
            status, bundle = send_http_request(NODE, "/v1/evidence")
            return status == 200 and (key := cbor2.loads(bundle)[1][0]) != old and key

    return host.wait_for(get_new_key, "a new bundle", 60)


def make_request(key, target="/", service="a", content=b""):
    """Encrypt a request to the request key, without verifying the node: a POST if content."""
    ephemeral = ec.generate_private_key(ec.SECP256R1())
    data_key, commitment = os.urandom(32), os.urandom(32)
    enc = attested.get_public_point(ephemeral)
    recipient = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), key)
    cipher, nonce, _ = channel.derive_wrap_keys(
        ephemeral.exchange(ec.ECDH(), recipient), enc, key, commitment
    )
    contents = cbor2.dumps([data_key, int(time.time()), None, service, b""])
    wrap = cbor2.dumps(
        [1, sha256(key), enc, commitment, cipher.encrypt(nonce, contents, commitment)]
    )
    request_cipher = channel.FrameCipher(data_key, b"", b"relgate request key")
    body = encode_frame(b"\1" + cbor2.dumps([1, [wrap]]))
    head = ["POST", target, 0, [], len(content)] if content else ["GET", target, 0, [], -1]
    body += request_cipher.seal(channel.HEAD, cbor2.dumps(head))
    if content:
        body += request_cipher.seal(channel.BODY, content)
    return InterceptedRequest(body + request_cipher.seal(channel.END), [NODE], None)

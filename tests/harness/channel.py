# SPDX-License-Identifier: Apache-2.0
"""Framing and encryption of the request channel, written independently of the C code."""

import itertools

from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

# Frame types.
HELLO, ACCEPT, SEALED, NACK, BYPASS, ROUTE = range(1, 7)
# Content types inside a sealed frame.
HEAD, BODY, END, ABORT, ENTRY = 1, 2, 3, 4, 5
# REL event types; entries.py has the others.
MEMBER, BACKEND_DENIALS = 13, 14
# A head's body length, when the length is not known in advance.
STREAMED = -2


def encode_frame(content: bytes) -> bytes:
    return len(content).to_bytes(4) + content


def split_frames(data: bytes) -> list[bytes]:
    """Return the complete frames in data, without their length prefixes."""
    frames, offset = [], 0
    while (end := offset + 4 + int.from_bytes(data[offset : offset + 4])) <= len(data):
        frames.append(data[offset + 4 : end])
        offset = end
    return frames


def derive_wrap_keys(
    dh: bytes, enc: bytes, recipient: bytes, commitment: bytes
) -> tuple[AESGCM, bytes, bytes]:
    """Run the RFC 9180 key schedule on the ECDH secret dh, which a node's TPM computes.

    Returns the wrap's cipher, the wrap's nonce and the response secret.
    """

    def extract(suite: bytes, salt: bytes, label: bytes, material: bytes) -> bytes:
        mac = hmac.HMAC(salt or bytes(32), hashes.SHA256())
        mac.update(b"HPKE-v1" + suite + label + material)
        return mac.finalize()

    def expand(suite: bytes, key: bytes, label: bytes, info: bytes, size: int = 32) -> bytes:
        info = size.to_bytes(2) + b"HPKE-v1" + suite + label + info
        return HKDFExpand(hashes.SHA256(), size, info).derive(key)

    kem, suite = b"KEM\0\x10", b"HPKE\0\x10\0\1\0\2"
    key = extract(kem, b"", b"eae_prk", dh)
    secret = extract(suite, expand(kem, key, b"shared_secret", enc + recipient), b"secret", b"")
    context = b"\0" + extract(suite, b"", b"psk_id_hash", b"")
    context += extract(suite, b"", b"info_hash", b"relgate wrap 1" + commitment)
    nonce = expand(suite, secret, b"base_nonce", context, 12)
    cipher = AESGCM(expand(suite, secret, b"key", context))
    exporter = expand(suite, secret, b"exp", context)
    return cipher, nonce, expand(suite, exporter, b"sec", b"relgate response")


class FrameCipher:
    """The AEAD state of one direction of a channel. Each frame uses the next nonce."""

    def __init__(self, secret: bytes, salt: bytes, label: bytes, kind: int = SEALED) -> None:
        self._type = bytes([kind])
        keys = HKDF(hashes.SHA256(), 44, salt or None, label).derive(secret)
        self._cipher, base = AESGCM(keys[:32]), int.from_bytes(keys[32:])
        self._nonces = ((base ^ number).to_bytes(12) for number in itertools.count())

    def seal(self, kind: int, content: bytes = b"") -> bytes:
        """Return an encrypted frame, with its length prefix, of content type kind."""
        sealed = self._cipher.encrypt(next(self._nonces), content + bytes([kind]), None)
        return encode_frame(self._type + sealed)

    def open(self, sealed: bytes) -> tuple[int, bytes]:
        """Decrypt a frame without its length prefix; return its content type and content."""
        plain = self._cipher.decrypt(next(self._nonces), sealed[1:], None).rstrip(b"\0")
        return (plain[-1], plain[:-1]) if plain else (BODY, b"")

# SPDX-License-Identifier: Apache-2.0
"""swtpm on the host, driven by raw TPM 2.0 commands so that a test can make invalid objects."""

import contextlib
import dataclasses
import hashlib
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from . import host

SHA1, SHA256, NULL, ECDSA, ECC, P256 = 0x04, 0x0B, 0x10, 0x18, 0x23, 3
OWNER, NULL_HIERARCHY, ENDORSEMENT, PASSWORD = 0x40000001, 0x40000007, 0x4000000B, 0x40000009
USER_WITH_AUTH, RESTRICTED = 0x40, 0x10000
ATTESTATION_KEY, REQUEST_KEY = 0x00050472, 0x00020432
RC_RETRY = 0x922

CODES = {
    "CreatePrimary": 0x131,
    "Certify": 0x148,
    "ECDH_ZGen": 0x154,
    "Quote": 0x158,
    "Sign": 0x15D,
    "FlushContext": 0x165,
    "StartAuthSession": 0x176,
    "Hash": 0x17D,
    "PolicyPCR": 0x17F,
    "PCR_Extend": 0x182,
}


def pack_sized(data: bytes) -> bytes:
    """Encode data as a TPM2B: a 16-bit length and the bytes."""
    return struct.pack(">H", len(data)) + data


def unpack_sized(data: bytes) -> tuple[bytes, bytes]:
    """Split data into the contents of its leading TPM2B and the rest."""
    end = 2 + int.from_bytes(data[:2])
    return data[2:end], data[end:]


def encode_pcr_selection(pcrs: Iterable[int], bank: int = SHA256) -> bytes:
    return struct.pack(">IHB", 1, bank, 3) + sum(1 << pcr for pcr in pcrs).to_bytes(3, "little")


def compute_pcr_policy(values: dict[int, bytes]) -> bytes:
    """Return the digest of a policy that requires these PCR values."""
    digest = hashlib.sha256(b"".join(values[pcr] for pcr in sorted(values))).digest()
    step = struct.pack(">I", CODES["PolicyPCR"]) + encode_pcr_selection(values) + digest
    return hashlib.sha256(bytes(32) + step).digest()


def make_key_template(attributes: int, policy: bytes = b"", unique: bytes = b"") -> bytes:
    """Return the TPMT_PUBLIC of a P-256 key, with the ECDSA scheme if it is a signing key."""
    scheme = struct.pack(">HH", ECDSA, SHA256) if attributes & 0x40000 else struct.pack(">H", NULL)
    head = (
        struct.pack(">HHI", ECC, SHA256, attributes) + pack_sized(policy) + struct.pack(">H", NULL)
    )
    return head + scheme + struct.pack(">HH", P256, NULL) + pack_sized(unique) + pack_sized(b"")


@dataclasses.dataclass
class Key:
    handle: int
    public: bytes  # a TPMT_PUBLIC

    @property
    def point(self) -> bytes:
        return b"\4" + self.public[-66:-34] + self.public[-32:]


class Tpm:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def call(self, name: str, handles: list[int], sessions: list[int], parameters: bytes) -> bytes:
        """Send the command name, and return the response without its header."""
        body = b"".join(struct.pack(">I", handle) for handle in handles)
        if sessions:
            area = b"".join(struct.pack(">IHBH", session, 0, 1, 0) for session in sessions)
            body += struct.pack(">I", len(area)) + area
        body += parameters
        head = struct.pack(">HII", 0x8002 if sessions else 0x8001, 10 + len(body), CODES[name])
        for _ in range(3):
            self._connection.sendall(head + body)
            response = self._connection.recv(8192)
            if (code := int.from_bytes(response[6:10])) != RC_RETRY:
                break
        if code or len(response) != int.from_bytes(response[2:6]):
            raise host.HarnessError(f"TPM2_{name} failed with {code:#x}")
        return response[10:]

    def call_with_password(self, name: str, handles: list[int], parameters: bytes) -> bytes:
        """Send a command whose handles have empty passwords; return the response parameters."""
        response = self.call(name, handles, [PASSWORD] * len(handles), parameters)
        return response[4 : 4 + int.from_bytes(response[:4])]

    def extend(self, pcr: int, digest: bytes) -> None:
        self.call_with_password("PCR_Extend", [pcr], struct.pack(">IH", 1, SHA256) + digest)

    @contextlib.contextmanager
    def create_primary(self, hierarchy: int, public: bytes) -> Iterator[Key]:
        """Create a primary key from the template public, loaded for a with block."""
        parameters = (
            pack_sized(pack_sized(b"") * 2) + pack_sized(public) + pack_sized(b"") + bytes(4)
        )
        response = self.call("CreatePrimary", [hierarchy], [PASSWORD], parameters)
        key = Key(int.from_bytes(response[:4]), unpack_sized(response[8:])[0])
        try:
            yield key
        finally:
            self.call("FlushContext", [key.handle], [], b"")

    def quote(self, signer: Key, nonce: bytes, pcrs: bytes) -> tuple[bytes, bytes]:
        """Return the TPMS_ATTEST of a quote, and its signature."""
        parameters = pack_sized(nonce) + struct.pack(">H", NULL) + pcrs
        return unpack_sized(self.call_with_password("Quote", [signer.handle], parameters))

    def certify(self, key: Key, signer: Key, nonce: bytes) -> tuple[bytes, bytes]:
        """Return the TPMS_ATTEST that certifies key, and its signature."""
        parameters = pack_sized(nonce) + struct.pack(">H", NULL)
        return unpack_sized(
            self.call_with_password("Certify", [key.handle, signer.handle], parameters)
        )

    def sign(self, signer: Key, message: bytes) -> bytes:
        """Sign message. A restricted key signs any message that lacks TPM_GENERATED_VALUE."""
        hash_parameters = pack_sized(message) + struct.pack(">HI", SHA256, ENDORSEMENT)
        digest, ticket = unpack_sized(self.call("Hash", [], [], hash_parameters))
        parameters = pack_sized(digest) + struct.pack(">H", NULL) + ticket
        return self.call_with_password("Sign", [signer.handle], parameters)

    def compute_ecdh(self, key: Key, pcrs: bytes, peer: bytes) -> bytes:
        """Return the ECDH secret of key and the uncompressed point peer, under a PCR policy."""
        start = pack_sized(os.urandom(16)) + pack_sized(b"") + struct.pack(">BHH", 1, NULL, SHA256)
        session = int.from_bytes(self.call("StartAuthSession", [NULL_HIERARCHY] * 2, [], start)[:4])
        try:
            self.call("PolicyPCR", [session], [], pack_sized(b"") + pcrs)
            point = pack_sized(pack_sized(peer[1:33]) + pack_sized(peer[33:]))
            response = self.call("ECDH_ZGen", [key.handle], [session], point)
            return unpack_sized(response[6:])[0].rjust(32, b"\0")
        finally:
            self.call("FlushContext", [session], [], b"")


@contextlib.contextmanager
def power_on(state: Path) -> Iterator[Tpm]:
    """Start a TPM from the directory state: the same seeds as before, with reset PCRs."""
    state.mkdir(parents=True, exist_ok=True)
    host_socket, swtpm_socket = socket.socketpair()
    command = ["swtpm", "chardev", "--tpm2", "--fd", str(swtpm_socket.fileno())]
    command += ["--tpmstate", f"dir={state}", "--flags", "not-need-init,startup-clear"]
    with host_socket, swtpm_socket, host.spawn(command, pass_fds=[swtpm_socket.fileno()]):
        host_socket.settimeout(120)
        yield Tpm(host_socket)

# SPDX-License-Identifier: Apache-2.0
"""Attestation bundles from a real swtpm, with their log and trust file, without a guest.

    with Operator(tmp_path) as operator:
        worker = operator.create_node("role: worker\\napps: {llm: {command: [cat]}}")
        bundle = worker.get_bundle()  # valid under operator.trust_file

create_node() measures a boot into a new TPM, enrols the TPM and publishes the node's releases. With
Node.signing_key and Node.compute_ecdh(), a test can serve requests as that node. Only the log and
the canonical policy come from relgate's own code.
"""

import contextlib
import dataclasses
import datetime
import hashlib
import itertools
import json
import os
import struct
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import cbor2
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from . import host, tlog, tpm

FIRMWARE_PCRS, SOFTWARE_PCRS, POLICY_PCR = (0, 2, 3, 7), (4, 8, 9, 11, 12, 13), 13
QUOTED_PCRS = tuple(sorted(FIRMWARE_PCRS + SOFTWARE_PCRS))
ENROLMENT = x509.ObjectIdentifier(
    "1.2.840.113556.1.8000.2554.48423.26129.48331.16787.33902.194338.2208572"
)
EV_NO_ACTION, EV_IPL = 3, 0xD

WORKER = {"role": "worker", "apps": {"llm": {"command": ["cat"]}}}
BOOT = ((0, b"firmware"), (1, b"settings"), (7, b"secure boot"), (4, b"kernel"), (9, b"initramfs"))


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def encode_event(pcr: int, data: bytes, kind: int = EV_IPL, digest: bytes | None = None) -> bytes:
    """Encode a TCG_PCR_EVENT2 with one SHA-256 digest, by default that of data."""
    head = struct.pack("<IIIH", pcr, kind, 1, tpm.SHA256) + (digest or sha256(data))
    return head + struct.pack("<I", len(data)) + data


def encode_event_log(events: Sequence[bytes]) -> bytes:
    """Encode a TCG event log: the Spec ID header, followed by the encoded events."""
    spec = b"Spec ID Event03\0" + struct.pack("<IBBBBIHHB", 0, 0, 2, 0, 2, 1, tpm.SHA256, 32, 0)
    return struct.pack("<II20xI", 0, EV_NO_ACTION, len(spec)) + spec + b"".join(events)


def get_public_point(key: ec.EllipticCurvePrivateKey) -> bytes:
    """Return the public key as an uncompressed SEC 1 point."""
    return key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)


class Issuer:
    """A certificate authority: a TPM vendor, or an operator's identity authority."""

    def __init__(self, name: str) -> None:
        self.name, self.key = name, ec.generate_private_key(ec.SECP256R1())
        root = self.issue(name, get_public_point(self.key), x509.BasicConstraints(True, None))
        self.pem = x509.load_der_x509_certificate(root).public_bytes(Encoding.PEM).decode()

    def issue(self, subject: str, point: bytes, extension: Any, days: int = 365) -> bytes:
        """Return a DER certificate for the P-256 key point, with one extension."""
        now = datetime.datetime.utcnow()
        builder = x509.CertificateBuilder(
            *(x509.Name.from_rfc4514_string(f"CN={name}") for name in (self.name, subject)),
            ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point),
            x509.random_serial_number(),
            now - datetime.timedelta(days=1),
            now + datetime.timedelta(days=days),
        )
        certificate = builder.add_extension(extension, False).sign(self.key, hashes.SHA256())
        return certificate.public_bytes(Encoding.DER)


@dataclasses.dataclass
class Bundle:
    """The fields of a bundle in wire order: six claims, then the TPM evidence."""

    request_key: bytes
    signing_key: bytes
    expires: int
    policy: bytes
    proofs: list[bytes]
    secrets: Sequence[tuple[str, bytes]] = ()
    attestation_key: bytes = b""
    event_log: bytes = b""
    quote: bytes = b""
    quote_signature: bytes = b""
    certification: bytes = b""
    certification_signature: bytes = b""

    @property
    def nonce(self) -> bytes:
        """The digest of the claims, which the quote and the certification sign."""
        return sha256(cbor2.dumps(["relgate bundle v2", dataclasses.astuple(self)[:6]]))

    def __bytes__(self) -> bytes:
        fields = dataclasses.astuple(self)
        return cbor2.dumps([2, fields[:6], [[1, fields[6:]]]])


class Node:
    """A software TPM whose PCRs hold the measurements of a boot and a policy."""

    def __init__(
        self, tpm_device: tpm.Tpm, log: tlog.Log, policy: bytes, boot: Sequence[Any]
    ) -> None:
        self.tpm, self.log, self.policy = tpm_device, log, policy
        self.pcrs = dict.fromkeys(QUOTED_PCRS, bytes(32))
        self.events = [encode_event(pcr, data) for pcr, data in boot]
        for pcr, data in (*boot, (POLICY_PCR, policy)):
            tpm_device.extend(pcr, sha256(data))
            if pcr in self.pcrs:
                self.pcrs[pcr] = sha256(self.pcrs[pcr] + sha256(data))
        self.firmware = self._compute_release_name("firmware", FIRMWARE_PCRS)
        self.software = self._compute_release_name("software", SOFTWARE_PCRS)
        self.signing_key = ec.generate_private_key(ec.SECP256R1())
        self.use_attestation_key(tpm.ATTESTATION_KEY)
        self.rotate_request_key()

    def _compute_release_name(self, kind: str, pcrs: Sequence[int]) -> str:
        values = {pcr: self.pcrs[pcr] for pcr in pcrs}
        return f"{kind}:{sha256(cbor2.dumps([f'relgate {kind} release v1', values])).hex()}"

    def use_attestation_key(self, attributes: int) -> None:
        """Replace the attestation key, and so the node's identity, with one of these attributes."""
        self._attestation_template = tpm.make_key_template(attributes)
        with self.load_attestation_key() as key:
            self.attestation_key = key
        self.identity = f"identity:{sha256(key.public).hex()}"
        self.name = sha256(key.public).hex()[:32]

    def load_attestation_key(self) -> contextlib.AbstractContextManager[tpm.Key]:
        """Load the attestation key into the TPM for the duration of a with block."""
        return self.tpm.create_primary(tpm.ENDORSEMENT, self._attestation_template)

    def rotate_request_key(
        self,
        attributes: int = tpm.REQUEST_KEY,
        hierarchy: int = tpm.NULL_HIERARCHY,
        policy: bytes | None = None,
    ) -> None:
        """Replace the request key. The default policy binds the key to the current PCRs."""
        policy = tpm.compute_pcr_policy(self.pcrs) if policy is None else policy
        self._request_key_template = (
            hierarchy,
            tpm.make_key_template(attributes, policy, os.urandom(32)),
        )

    def compute_ecdh(self, peer: bytes) -> bytes:
        """Return the ECDH shared secret of the request key and the uncompressed point peer."""
        with self.tpm.create_primary(*self._request_key_template) as key:
            return self.tpm.compute_ecdh(key, tpm.encode_pcr_selection(QUOTED_PCRS), peer)

    def get_proofs(self, log: tlog.Log | None = None) -> list[bytes]:
        """Return the inclusion proofs that the bundle needs, at the log's current size."""
        members = json.loads(self.policy).get("releases", [])
        names = (self.identity, self.firmware, self.software, *members)
        return [(log or self.log).prove(name) for name in names]

    def attest(self, **claims: Any) -> Bundle:
        """Have the TPM sign a bundle. Keyword arguments override the Bundle's claims."""
        with (
            self.load_attestation_key() as attestation_key,
            self.tpm.create_primary(*self._request_key_template) as key,
        ):
            default_claims = (
                key.point,
                get_public_point(self.signing_key),
                int(time.time()) + 3600,
                self.policy,
            )
            bundle = Bundle(*default_claims, [] if "proofs" in claims else self.get_proofs())
            bundle = dataclasses.replace(bundle, **claims)
            bundle.attestation_key, bundle.event_log = (
                attestation_key.public,
                encode_event_log(self.events),
            )
            quote = self.tpm.quote(
                attestation_key, bundle.nonce, tpm.encode_pcr_selection(QUOTED_PCRS)
            )
            certification = self.tpm.certify(key, attestation_key, bundle.nonce)
        bundle.quote, bundle.quote_signature = quote
        bundle.certification, bundle.certification_signature = certification
        return bundle

    def get_bundle(self, **claims: Any) -> bytes:
        """Like attest(), but return the encoded bundle."""
        return bytes(self.attest(**claims))


class Operator(contextlib.ExitStack):
    """An unwitnessed log, an identity authority, a TPM vendor and a trust file for them."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        self.log = tlog.Log(directory / "log")
        self.vendor, self.authority = Issuer("vendor"), Issuer("authority")
        self._counter = itertools.count()
        self.trust_file = self.save_file(self.make_trust())

    def __enter__(self) -> Self:
        return self

    def make_trust(self, *accept: str, **log: Any) -> dict[str, Any]:
        """Return a trust document with these accept values and extra keys under "log".

        "unwitnessed" is added to accept unless witnesses are given.
        """
        accept = accept or ("proxy", "software-tpm")
        return {
            "version": 1,
            "log": {"key": self.log.vkey, **log},
            "vendors": [{"kind": "software", "root": self.vendor.pem}],
            "authorities": [self.authority.pem],
            "accept": [*accept, *([] if "witnesses" in log else ["unwitnessed"])],
        }

    def save_file(self, content: Any) -> Path:
        """Write bytes, text, a Bundle or a dict (as JSON) to a new file, and return its path."""
        if isinstance(content, dict):
            content = json.dumps(content)
        path = self.directory / f"file-{next(self._counter)}"
        path.write_bytes(content.encode() if isinstance(content, str) else bytes(content))
        return path

    def canonicalize_policy(self, policy: Any) -> bytes:
        command = [
            host.COMMANDS / "relgatectl",
            "policy",
            "check",
            "--canonical",
            self.save_file(policy),
        ]
        return subprocess.check_output(command)

    def certify(self, node: Node, **overrides: Any) -> str:
        """Issue an identity certificate for node, and return it as a relgate-log item.

        overrides may replace the name, key, days, vendor or authority.
        """
        fields = {"name": node.name, "key": node.attestation_key, "days": 365}
        fields |= {"vendor": self.vendor, "authority": self.authority} | overrides
        endorsement_point = get_public_point(ec.generate_private_key(ec.SECP256R1()))
        chain = [
            fields["vendor"].issue("tpm", endorsement_point, x509.BasicConstraints(False, None))
        ]
        enrolment = cbor2.dumps([1, sha256(node.attestation_key.public), chain])
        octets = b"\x04\x82" + tpm.pack_sized(enrolment)
        extension = x509.UnrecognizedExtension(ENROLMENT, octets)
        der = fields["authority"].issue(
            fields["name"], fields["key"].point, extension, fields["days"]
        )
        return f"identity:{self.save_file(der)}"

    def save_boot_log(self, node: Node) -> str:
        """Return the relgate-log item that publishes node's firmware release and events."""
        return f"firmware:{self.save_file(encode_event_log(node.events))}"

    def create_node(
        self, policy: Any = WORKER, boot: Sequence[Any] = BOOT, publish: bool = True
    ) -> Node:
        """Start a TPM and measure a node. policy is YAML or a dict; boot has (PCR, data) pairs."""
        tpm_device = self.enter_context(tpm.power_on(self.directory / f"tpm-{next(self._counter)}"))
        node = Node(tpm_device, self.log, self.canonicalize_policy(policy), boot)
        if publish:
            items = self.certify(node), self.save_boot_log(node), node.software
            self.log.publish_with_location(*items)
        return node

    def inspect_bundle(self, bundle: Any, *options: Any, trust: Any = None) -> dict[str, Any]:
        """Return the JSON of "relgate inspect bundle", plus "failed": the reasons by check."""
        command = [host.COMMANDS / "relgate", "inspect", "bundle", "--json", *options]
        command += [
            "--trust",
            self.save_file(trust) if trust else self.trust_file,
            self.save_file(bundle),
        ]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if not process.stdout or process.returncode not in (0, 1, 2):
            raise host.HarnessError(
                f"relgate inspect exited with {process.returncode}: {process.stderr}"
            )
        result: dict[str, Any] = json.loads(process.stdout)
        assert result["valid"] == (process.returncode == 0)
        result["failed"] = {c["check"]: c["reason"] for c in result["checks"] if "reason" in c}
        return result

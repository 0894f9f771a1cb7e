# SPDX-License-Identifier: Apache-2.0
"""A device that shares no code with relgate. It follows protocol.rst and relgate.cddl.

    independent.py CDDL TRUST GATEWAY SERVICE TARGET [REQUESTED] < BODY

It checks each message against the CDDL, and prints the results as JSON. TRUST is a trust
file in JSON with no witnesses, whose keys are P-256 and Ed25519. With REQUESTED, it sends
the nodes of SERVICE a request for that service instead.
"""

import base64
import collections
import hashlib
import io
import ipaddress
import itertools
import json
import os
import re
import struct
import sys
import time
import urllib.request
from pathlib import Path

import cbor2
import pycddl
import pyhpke
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, utils
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

FIRMWARE_PCRS, SOFTWARE_PCRS = (0, 2, 3, 7), (4, 8, 9, 11, 12, 13)
QUOTED_PCRS = sorted(FIRMWARE_PCRS + SOFTWARE_PCRS)
SELECTION = struct.pack(">IHB", 1, 0xB, 3) + sum(1 << pcr for pcr in QUOTED_PCRS).to_bytes(
    3, "little"
)
ENROLMENT_OID = "1.2.840.113556.1.8000.2554.48423.26129.48331.16787.33902.194338.2208572"
SUITE = pyhpke.CipherSuite.new(
    pyhpke.KEMId.DHKEM_P256_HKDF_SHA256, pyhpke.KDFId.HKDF_SHA256, pyhpke.AEADId.AES256_GCM
)
# pycddl misapplies ".cbor" inside an array. Each nested item is decoded by its own rule anyway.
CDDL = re.sub(r" \.cbor [\w-]+", "", Path(sys.argv[1]).read_text())
TRUST = json.loads(Path(sys.argv[2]).read_text())
validated = collections.Counter()


def require(condition, reason):
    if not condition:
        sys.exit(f"refused: {reason}")


def sha256(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def decode(rule, data):
    pycddl.Schema(f"root = {rule}\n{CDDL}").validate_cbor(data)
    validated[rule] += 1
    value = cbor2.loads(data)
    require(cbor2.dumps(value, canonical=True) == data, f"{rule} is not deterministic")
    return value


def encode(rule, value):
    data = cbor2.dumps(value, canonical=True)
    decode(rule, data)
    return data


class FieldReader(io.BytesIO):
    def unpack(self, layout):
        return struct.unpack(layout, self.read(struct.calcsize(layout)))

    def read_sized(self):
        return self.read(*self.unpack(">H"))


def load_p256_key(point):
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)


def verify_ecdsa(key, r, s, message):
    signature = utils.encode_dss_signature(int.from_bytes(r), int.from_bytes(s))
    key.verify(signature, message, ec.ECDSA(hashes.SHA256()))


def replay_boot_log(log, policy):
    """Return the PCR values after the boot log's events and the seal's extension with policy."""
    pcrs, reader = dict.fromkeys(range(24), bytes(32)), FieldReader(log)
    spec = reader.read(reader.unpack("<II20sI")[3])
    sizes = dict(struct.iter_unpack("<HH", spec[28 : 28 + 4 * spec[24]]))
    while reader.tell() < len(log):
        pcr, kind, count = reader.unpack("<III")
        digests = {}
        for _ in range(count):
            [algorithm] = reader.unpack("<H")
            digests[algorithm] = reader.read(sizes[algorithm])
        data = reader.read(*reader.unpack("<I"))
        if kind != 3:
            require(pcr != 13, "the boot used PCR 13")
            pcrs[pcr] = sha256(pcrs[pcr], digests[0xB])
        elif data.startswith(b"StartupLocality\0"):
            pcrs[0] = bytes(31) + data[16:17]
    return pcrs | {13: sha256(bytes(32), sha256(policy))}


def parse_attestation_key(public):
    reader = FieldReader(public)
    kind, _, attributes = reader.unpack(">HHI")
    require(kind == 0x23 and attributes & 0x70032 == 0x50032, "the attestation key's attributes")
    reader.read_sized()
    require(reader.unpack(">5H") == (0x10, 0x18, 0xB, 3, 0x10), "the attestation key's scheme")
    return load_p256_key(
        b"\x04" + reader.read_sized().rjust(32, b"\0") + reader.read_sized().rjust(32, b"\0")
    )


def verify_attestation(key, attest, signature, kind, nonce):
    """Verify a TPMS_ATTEST, and return a reader at its type-specific fields."""
    pair = FieldReader(signature[4:])
    verify_ecdsa(key, pair.read_sized(), pair.read_sized(), attest)
    reader = FieldReader(attest)
    require(reader.unpack(">IH") == (0xFF544347, kind), "the kind of attestation")
    reader.read_sized()
    require(reader.read_sized() == nonce, "the attestation is over other claims")
    reader.read(17 + 8)
    return reader


def check_request_key(reader, point, pcr_digest):
    policy = sha256(bytes(32), struct.pack(">I", 0x17F), SELECTION, pcr_digest)
    public = struct.pack(">HHIH", 0x23, 0xB, 0x20432, 32) + policy
    public += struct.pack(">4HH32sH32s", 0x10, 0x10, 3, 0x10, 32, point[1:33], 32, point[33:])
    name = b"\0\x0b" + sha256(public)
    require(reader.read_sized() == name, "the request key's template")
    require(reader.read_sized() == b"\0\x0b" + sha256(b"\x40\0\0\x07", name), "its hierarchy")


def compute_root(leaf, index, size, path):
    """Compute the root from an inclusion proof, by RFC 6962's recursive definition."""
    if size == 1:
        require(not path, "the proof is too long")
        return leaf
    left = 1 << (size - 1).bit_length() - 1
    if index < left:
        return sha256(b"\1", compute_root(leaf, index, left, path[:-1]), path[-1])
    return sha256(b"\1", path[-1], compute_root(leaf, index - left, size - left, path[:-1]))


def verify_inclusion(proof, kind, subject):
    """Verify that proof is for (kind, subject). Return the entry and the checkpoint's text."""
    require(proof, f"entry {kind} is not in the log")
    head, text, signatures = proof.decode().split("\n\n")
    _, extra, index, *path = (line.split()[-1] for line in head.split("\n"))
    name, key_id, key = TRUST["log"]["key"].split("+", 2)
    lines = (line.split() for line in signatures.splitlines())
    signed = next(base64.b64decode(line[2]) for line in lines if line[1] == name)
    signer = ed25519.Ed25519PublicKey.from_public_bytes(base64.b64decode(key)[1:])
    signer.verify(signed[4:], f"{text}\n".encode())
    origin, size, root = text.split("\n")[:3]
    require((origin, signed[:4].hex()) == (name, key_id), "the log's name")
    leaf, path_hashes = base64.b64decode(extra), [base64.b64decode(each) for each in path]
    require(int(index) < int(size), "the entry's index")
    computed_root = compute_root(sha256(b"\0", leaf), int(index), int(size), path_hashes)
    require(computed_root == base64.b64decode(root), "the inclusion proof")
    entry = decode("log-entry", leaf)
    require(entry[1:3] == [kind, subject], f"entry {kind} is of something else")
    require(entry[3] > time.time(), "an entry has expired")
    return entry, text


def check_issued(certificate, issuers):
    pems = (x509.load_pem_x509_certificate(pem.encode()) for pem in issuers)
    issuer = next((each for each in pems if each.subject == certificate.issuer), None)
    require(issuer, f"nobody trusted issued {certificate.subject}")
    certificate.verify_directly_issued_by(issuer)


def check_identity(der, identity, key):
    certificate = x509.load_der_x509_certificate(der)
    check_issued(certificate, TRUST["authorities"])
    require(certificate.public_key() == key, "the certificate's key")
    require(certificate.not_valid_after_utc.timestamp() > time.time(), "the certificate's expiry")
    octets = certificate.extensions.get_extension_for_oid(x509.ObjectIdentifier(ENROLMENT_OID))
    _, enrolled_identity, chain = decode("enrolment", octets.value.value[4:])
    require(enrolled_identity == identity, "the enrolment's identity")
    chain = [x509.load_der_x509_certificate(each) for each in chain]
    for child, parent in itertools.pairwise(chain):
        child.verify_directly_issued_by(parent)
    check_issued(chain[-1], [vendor["root"] for vendor in TRUST["vendors"]])


class Node:
    def __init__(self, bundle, service):
        _, claims, [[_, [public, log, *signed]]] = decode("bundle", bundle)
        self.request_key, signing_key, expires, self.policy, proofs, _ = claims
        self.bundle, self.signing_key = bundle, load_p256_key(signing_key)
        self.name, self.member_entries, self.releases = sha256(public).hex()[:32], [], {}
        nonce = sha256(encode("nonce-input", ["relgate bundle v2", claims]))
        pcrs, key = replay_boot_log(log, self.policy), parse_attestation_key(public)
        pcr_digest = sha256(*(pcrs[pcr] for pcr in QUOTED_PCRS))
        quote = verify_attestation(key, *signed[:2], 0x8018, nonce)
        require(quote.read() == SELECTION + b"\0\x20" + pcr_digest, "the quoted PCRs")
        check_request_key(
            verify_attestation(key, *signed[2:], 0x8017, nonce), self.request_key, pcr_digest
        )

        check_identity(verify_inclusion(proofs[0], 0, sha256(public))[0][5], sha256(public), key)
        checkpoints = set()
        for kind, name, selected in (
            (1, "firmware", FIRMWARE_PCRS),
            (2, "software", SOFTWARE_PCRS),
        ):
            release = [f"relgate {name} release v1", {pcr: pcrs[pcr] for pcr in selected}]
            digest = sha256(encode(f"{name}-release", release))
            checkpoints.add(verify_inclusion(proofs[kind], kind, digest)[1])
            self.releases[name] = digest
        require(len(checkpoints) == 1, "the releases' checkpoints")
        require(expires > time.time(), "the request key has expired")
        require(service in json.loads(self.policy)["apps"], "the node's service")

    def make_wrap(self, data_key, commitment, service):
        recipient = SUITE.kem.deserialize_public_key(self.request_key)
        enc, context = SUITE.create_sender_context(recipient, b"relgate wrap 1" + commitment)
        padding = bytes(126 - len(cbor2.dumps(service)))
        contents = [data_key, int(time.time()) // 60 * 60, None, service, padding]
        sealed = context.seal(encode("wrap-contents", contents), commitment)
        self.wrap = encode("wrap", [1, sha256(self.request_key), enc, commitment, sealed])
        self.response_secret = context.export(b"relgate response", 32)

    def split_entries(self, encoded_entries):
        """Restores member entries that a proxy omitted, and keeps a full set for the next call."""
        entries, start = [], 0
        while start < len(encoded_entries):
            entries.append(cbor2.dumps(cbor2.load(io.BytesIO(encoded_entries[start:]))))
            start += len(entries[-1])
        if entries and cbor2.loads(entries[0])[0]:
            entries = self.member_entries + entries
        members = [entry for entry in entries if cbor2.loads(entry)[1][0] == 13]
        if len(members) == self.count_followers():
            self.member_entries = members
        return entries

    def count_followers(self):
        return len(json.loads(self.policy).get("ensemble", {}).get("members", [])[1:])

    def check_members(self, events):
        members = [event for event in events if event[0] == 13]
        service = next(iter(json.loads(self.policy)["apps"]))
        ranks = list(range(1, self.count_followers() + 1))
        require([rank for _, rank, _ in members] == ranks, "the followers' ranks")
        nodes = [self, *(Node(bundle, service) for _, _, bundle in members)]
        require(len({node.name for node in nodes}) == len(nodes), "a member appears twice")
        require(len({node.releases["software"] for node in nodes}) == 1, "a follower's release")

    def check_rel(self, encoded_entries, declined=False, request=None):
        """Returns the events before the final one."""
        entries = self.split_entries(encoded_entries)
        numbers, events = zip(*(decode("entry", entry) for entry in entries), strict=True)
        require(numbers == tuple(range(len(entries))), "the entries' numbers")
        require(events[-1][:2] == [9, True], "there is no signed final entry")
        protected, _, payload, signature = decode("signed-summary", events[-1][2]).value
        signed = cbor2.dumps(["Signature1", protected, b"relgate rel", payload])
        verify_ecdsa(self.signing_key, signature[:32], signature[32:], signed)
        chain = sha256(*entries[:-1])
        summary, grants = decode("summary", payload), sum(event[0] == 2 for event in events)
        names = [request or summary[2], sha256(self.bundle), sha256(self.policy)]
        require(summary[1:8] == [declined, *names, chain, len(entries) - 1, grants], "the summary")
        require(not summary[10], "the record has a gap")
        if not declined:
            self.check_members(events)
        return events[:-1]


def derive_cipher(secret, salt, info):
    """Return the AEAD and the nonce sequence for one direction of the channel."""
    keys = HKDF(hashes.SHA256(), 44, salt, info).derive(secret)
    nonces = ((int.from_bytes(keys[32:]) ^ n).to_bytes(12) for n in itertools.count())
    return AESGCM(keys[:32]), nonces


def seal_request(nodes, service, target, body):
    data_key, commitment = os.urandom(32), os.urandom(32)
    for node in nodes:
        node.make_wrap(data_key, commitment, service)
    cipher, nonces = derive_cipher(data_key, None, b"relgate request key")
    head = encode("head", ["POST", target, 0, [["host", service.encode()]], len(body)])
    frames = [b"\1" + encode("hello", [1, [node.wrap for node in nodes]])]
    for plain in (head + b"\1", b"\0\0\0", body + b"\2\0\0", b"\3"):
        frames.append(b"\3" + cipher.encrypt(next(nonces), plain, None))
    return b"".join(struct.pack(">I", len(frame)) + frame for frame in frames)


def open_response(nodes, response):
    """Return each node's state, the node that responded, and the payloads by message kind."""
    pending, states = {sha256(node.wrap): node for node in nodes}, {}
    frames = (response.read(int.from_bytes(size)) for size in iter(lambda: response.read(4), b""))
    while (frame := next(frames))[0] == 4:
        _, wrap, entry = decode("nack", frame[1:])
        node = pending.pop(sha256(wrap))
        node.check_rel(entry, True, sha256(wrap))
        states[node.name] = "nack"
    _, request, nonce = decode("accept", frame[1:])
    node, contents, fragments = pending[request], collections.defaultdict(list), b""
    cipher, nonces = derive_cipher(node.response_secret, nonce, b"relgate response key")
    for frame in frames:
        if plain := cipher.decrypt(next(nonces), frame[1:], None).rstrip(b"\0"):
            fragments += plain[:-1]
            if plain[-1] != 6:
                contents[plain[-1]].append(fragments)
                fragments = b""
    return states | {node.name: "processed"}, node, contents


def check_workers(events):
    """Verify each worker call, and return the workers' names. The proxy checks revisions."""
    workers, called = {}, []
    for event in events:
        if event[0] == 0 and not event[7]:
            workers.setdefault(sha256(event[6]), Node(event[6], event[2].decode()))
        elif event[0] == 2 and event[1] == 2:
            require(event[4] in workers, "a connection to no validated worker")
        elif event[0] == 6:
            if event[3]:
                workers[event[1]].split_entries(event[2])
            else:
                workers[event[1]].check_rel(event[2])
            called.append(workers[event[1]].name)
    return called


def main(gateway, service, target, requested_service=None):
    with urllib.request.urlopen(f"{gateway}/v1/bundles?service={service}") as response:
        listings = decode("node-list", response.read())[1][:8]
    nodes = [Node(bundle, service) for _, bundle in listings]
    endpoints = (f"[{ipaddress.IPv6Address(address)}]:{port}" for (address, port), _ in listings)
    sealed = seal_request(nodes, requested_service or service, target, sys.stdin.buffer.read())
    headers = {"Relgate-Nodes": ", ".join(endpoints)}
    request = urllib.request.Request(f"{gateway}/v1/request", sealed, headers)
    with urllib.request.urlopen(request) as response:
        states, node, contents = open_response(nodes, response)
    require(contents[3], f"the response has no end: {contents[4]}")
    events = node.check_rel(b"".join(contents[5]), request=sha256(node.wrap))
    result = {
        "states": states,
        "status": decode("head", contents[1][0])[2],
        "body": b"".join(contents[2]).decode(),
        "kinds": [event[0] for event in events],
        "sent": b"".join(event[2] for event in events if event[0] == 4).decode(),
        "workers": check_workers(events),
        "validated": validated,
    }
    json.dump(result, sys.stdout)


main(*sys.argv[3:])

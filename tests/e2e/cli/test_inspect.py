# SPDX-License-Identifier: Apache-2.0
"""relgate inspect on real and malformed boot logs, quotes and proofs."""

import base64
import json
import random
import struct
import subprocess

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from harness import tlog, tpm
from harness.attested import EV_NO_ACTION, encode_event, encode_event_log, sha256
from vectors import find_vectors


@pytest.fixture
def inspect(tmp_path):
    """Runs relgate inspect. Each bytes argument is replaced by the path of a file that holds it."""

    def run(*arguments):
        argv = list(arguments)
        for index, argument in enumerate(argv):
            if isinstance(argument, bytes):
                argv[index] = tmp_path / str(index)
                argv[index].write_bytes(argument)
        command = ["relgate", "inspect", *argv]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return run


def is_refused(result, cause, status=1):
    return result.returncode == status and cause in result.stderr and not result.stdout


@pytest.mark.parametrize(
    "log", find_vectors("eventlog/*.bin") + find_vectors("tpm-quote/*/eventlog.bin")
)
def test_inspect_eventlog_real_log_replays_to_expected_pcrs(inspect, log):
    result = inspect("eventlog", log)
    assert (result.returncode, result.stdout) == (0, log.with_suffix(".pcrs").read_text())


@pytest.mark.parametrize("log", find_vectors("eventlog/ebs-event-missing.bin"))
def test_inspect_eventlog_unlogged_extension_is_not_assumed(inspect, log):
    replayed = inspect("eventlog", log).stdout
    assert "sha1 5 " in replayed and "31245808d6d35849bc394f6343f2b3ff908ed5e3" not in replayed


def test_inspect_eventlog_locality_no_action_and_padding_replay_correctly(inspect):
    locality = encode_event(0, b"StartupLocality\0\3", EV_NO_ACTION, bytes(32))
    late = encode_event(0xFFFFFFFF, b"note", EV_NO_ACTION) + encode_event(
        0, b"StartupLocality\0\4", EV_NO_ACTION
    )
    log = encode_event_log([locality, encode_event(0, b"firmware"), late, encode_event(4, b"")])
    pcr0 = sha256(bytes(31) + b"\3" + sha256(b"firmware"))
    expected = f"sha256 0 {pcr0.hex()}\nsha256 4 {sha256(bytes(32) + sha256(b'')).hex()}\n"
    for trailing_padding in (b"", b"\xff", b"\xff" * 4096, bytes(4096)):
        assert inspect("eventlog", log + trailing_padding).stdout == expected


def test_inspect_eventlog_truncated_event_is_refused(inspect):
    valid_log, last = encode_event_log([encode_event(0, b"first")]), encode_event(4, b"second")
    for length in range(1, len(last)):
        assert is_refused(inspect("eventlog", valid_log + last[:length]), "event 2, at byte", 2)


@pytest.mark.parametrize(
    "tail, cause",
    [
        (encode_event(4, b"")[:-4] + b"\xf0\xff\xff\xff", "past the end"),
        (struct.pack("<III", 4, 1, 0x7FFFFFFF), "digests for 1 banks"),
        (struct.pack("<IIIH", 4, 1, 1, tpm.SHA1) + b"x" * 24, "not in the header"),
        (encode_event(99, b"x"), "no PCR 99"),
    ],
    ids=["length", "count", "bank", "pcr"],
)
def test_inspect_eventlog_malformed_event_is_named(inspect, tail, cause):
    assert is_refused(inspect("eventlog", encode_event_log([tail])), cause, 2)


@pytest.mark.parametrize("log", find_vectors("eventlog/rhel8-uefi.bin"))
def test_inspect_eventlog_random_corruption_does_not_crash(inspect, log):
    rng = random.Random(5)
    for _ in range(60):
        damaged = bytearray(log.read_bytes())
        for _ in range(8):
            damaged[rng.randrange(600)] = rng.choice([0, 1, 0x7F, 0xFF])
        assert inspect("eventlog", bytes(damaged)).returncode in (0, 2)


def check_quote(inspect, parts, **overrides):
    options = [
        argument for name, part in (parts | overrides).items() for argument in (f"--{name}", part)
    ]
    return inspect("quote", *options)


@pytest.mark.parametrize("attest", find_vectors("tpm-quote/*/*.attest"))
def test_inspect_quote_real_quote_verifies_only_with_its_nonce_and_pcrs(inspect, attest):
    pcrs = attest.with_suffix(".pcrs").read_bytes()
    expected = json.loads((attest.parent / "expected.json").read_text())
    expected = next(entry for entry in expected if pcrs.startswith(f"{entry['bank']} ".encode()))
    parts = {"ak": attest.parent / "ak.pem", "attest": attest, "nonce": expected["nonce_hex"]}
    parts |= {"signature": attest.with_suffix(".sig"), "pcrs": pcrs}
    assert check_quote(inspect, parts).returncode == 0
    assert attest.read_bytes().hex().endswith(expected["pcr_digest"])

    lines = pcrs.splitlines()
    replayed = inspect("eventlog", attest.parent / "eventlog.bin").stdout.encode().splitlines()
    assert {line for line in replayed if line.split()[0] == lines[0].split()[0]} <= set(lines)
    saved_on_windows = b"\xef\xbb\xbf" + b"\r\n".join(reversed(lines)).upper()
    assert check_quote(inspect, parts, pcrs=saved_on_windows).returncode == 0

    assert is_refused(check_quote(inspect, parts, nonce="9010"), "another nonce")
    assert is_refused(check_quote(inspect, parts, pcrs=b"\n".join(lines[1:])), "not among")
    relabelled = pcrs.replace(b" 0 ", b" x ").replace(b" 1 ", b" 0 ").replace(b" x ", b" 1 ")
    assert is_refused(check_quote(inspect, parts, pcrs=relabelled), "expected values")
    altered = attest.read_bytes()[:-1] + bytes([attest.read_bytes()[-1] ^ 1])
    assert is_refused(check_quote(inspect, parts, attest=altered), "not the attestation key's")


def make_software_quote(scheme="ecdsa", magic=0xFF544347, kind=0x8018, tail=b""):
    """Return a quote signed with a software key, which unlike a TPM's can sign malformed data."""
    body = tpm.encode_pcr_selection([7]) + tpm.pack_sized(sha256(bytes(32)))
    attest = (
        struct.pack(">IH", magic, kind) + tpm.pack_sized(b"") + tpm.pack_sized(b"\x2a") + bytes(25)
    )
    attest += (body if kind == 0x8018 else tpm.pack_sized(b"") * 2) + tail
    if scheme == "ecdsa":
        key = ec.generate_private_key(ec.SECP384R1())
        pair = utils.decode_dss_signature(key.sign(attest, ec.ECDSA(hashes.SHA256())))
        signature = b"\0\x18\0\x0b" + b"".join(tpm.pack_sized(half.to_bytes(48)) for half in pair)
    else:
        key = rsa.generate_private_key(65537, 2048)
        pss = padding.PSS(padding.MGF1(hashes.SHA256()), scheme)
        signature = b"\0\x16\0\x0b" + tpm.pack_sized(key.sign(attest, pss, hashes.SHA256()))
    pem = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    pcrs = b"sha256 7 " + b"0" * 64
    return {"ak": pem, "attest": attest, "signature": signature, "nonce": "2a", "pcrs": pcrs}


@pytest.mark.parametrize("scheme", ["ecdsa", 32, 222], ids=["ecdsa", "pss", "pss-long-salt"])
def test_inspect_quote_other_signature_schemes_verify(inspect, scheme):
    assert check_quote(inspect, make_software_quote(scheme)).returncode == 0


def test_inspect_quote_signed_malformed_structure_is_refused(inspect):
    assert is_refused(check_quote(inspect, make_software_quote(magic=0xFF544348)), "magic")
    assert is_refused(check_quote(inspect, make_software_quote(kind=0x8017)), "type 0x8017")
    assert is_refused(check_quote(inspect, make_software_quote(tail=b"\0")), "trailing", 2)
    valid = make_software_quote()
    assert is_refused(
        check_quote(inspect, valid, signature=valid["signature"] + b"\0"), "trailing", 2
    )
    unquoted = valid["pcrs"] + b"\nsha256 8 " + b"0" * 64
    assert is_refused(check_quote(inspect, valid, pcrs=unquoted), "does not select sha256 PCR 8")


@pytest.mark.parametrize("case", find_vectors("rekor/*/"))
def test_inspect_proof_public_log_vector_has_expected_result(inspect, case):
    proof = json.loads((case / "proof.json").read_text())
    path = "".join(base64.b64encode(bytes.fromhex(h)).decode() + "\n" for h in proof["path"])
    text = f"c2sp.org/tlog-proof@v1\nindex {proof['leaf_index']}\n{path}\n".encode()
    text += (case / "checkpoint").read_bytes()
    key = (case / "keys.txt").read_text().split()[0]
    accept = json.loads((case / "expected.json").read_text())["accept"]
    assert accept != case.name.endswith("_fail")
    result = inspect("proof", "--key", key, "--leaf-hash", proof["leaf_hash"], text)
    assert result.returncode in ((0,) if accept else (1, 2)), result.stderr
    assert inspect("proof", "--key", key, "--leaf-hash", "00" * 32, text).returncode in (1, 2)


def test_inspect_proof_with_unsigned_size_or_root_is_refused(inspect, tmp_path):
    log = tlog.Log(tmp_path / "log")
    proof = log.prove(log.append_releases(3)[2])
    leaf = sha256(b"\0" + base64.b64decode(proof.split(b"\n")[1].split()[1])).hex()

    def check(text, key=log.vkey):
        return inspect("proof", "--key", key, "--leaf-hash", leaf, text)

    assert check(proof).stdout == "valid: entry 2 of 3 in log.test\n"
    assert check(b"\xef\xbb\xbf" + proof.replace(b"\n", b"\r\n").rstrip()).returncode == 0
    # Under the same root, this path would also do for entry 1 of 2.
    shifted = proof.replace(b"index 2", b"index 1")
    assert is_refused(check(shifted), "too few hashes")
    assert is_refused(check(shifted.replace(b"log.test\n3\n", b"log.test\n2\n")), "not valid")
    assert is_refused(check(proof, tlog.Log(tmp_path / "other").vkey), "did not sign")
    assert is_refused(check(proof[:100]), "proof", 2)

# SPDX-License-Identifier: Apache-2.0
"""relgate inspect bundle, on valid and forged bundles that a real swtpm signed."""

import base64
import dataclasses
import datetime
import itertools
import random
import time

import cbor2
import pytest

from harness import tlog, tpm
from harness.attested import (
    BOOT,
    QUOTED_PCRS,
    WORKER,
    Issuer,
    encode_event,
    encode_event_log,
)

DAY_SECONDS = 24 * 3600
IDENTITY, FIRMWARE, SOFTWARE = range(3)
PROOF_CHECKS = ("identity", "firmware-release", "software-release")


@pytest.fixture
def node(operator):
    return operator.create_node()


@pytest.fixture
def assert_refused(operator):
    """Asserts that the check called name is the only one that fails, with cause in its error."""

    def check(bundle, name, cause, *options, **trust):
        failed = operator.inspect_bundle(bundle, *options, **trust)["failed"]
        assert list(failed) == [name] and cause in failed[name], failed

    return check


@pytest.fixture
def log_url(operator):
    with tlog.run_nginx(operator.log.directory, operator.directory / "nginx") as url:
        yield url


def create_proxy(operator, log="http://192.0.2.1/", **keys):
    app = {"command": ["cat"], "workers": ["llm"]}
    policy = {"role": "proxy", "apps": {"llm": app}, "log": log, "gateways": [log]}
    return operator.create_node(policy | {"trust": operator.make_trust("software-tpm")} | keys)


def format_time_from_now(seconds):
    return datetime.datetime.utcfromtimestamp(time.time() + seconds).strftime("%FT%TZ")


def test_bundle_valid_passes_every_check(operator, node, tmp_path):
    result = operator.inspect_bundle(
        node.get_bundle(), "--service", "llm", "--save-boot-log", tmp_path / "b"
    )
    assert {check["result"] for check in result["checks"]} == {"passed"}
    assert (result["node"], result["rootOfTrust"]) == (node.name, "software")
    assert f"firmware:{result['firmware']}" == node.firmware
    assert f"software:{result['software']}" == node.software
    assert (tmp_path / "b").read_bytes() == encode_event_log(node.events)


def test_bundle_bad_magic_type_or_trailing_bytes_is_refused(node, assert_refused):
    valid = node.attest()
    with node.load_attestation_key() as key:
        forged = b"\0" + valid.quote[1:]
        signature = node.tpm.sign(key, forged)
    assert_refused(
        dataclasses.replace(valid, quote=forged, quote_signature=signature), "quote", "magic"
    )
    swapped = {"quote": valid.certification, "quote_signature": valid.certification_signature}
    assert_refused(dataclasses.replace(valid, **swapped), "quote", "type 0x8017")
    assert_refused(dataclasses.replace(valid, quote=valid.quote + b"\0"), "quote", "trailing")
    assert_refused(bytes(valid) + b"\0", "format", "follow the end")


@pytest.mark.parametrize(
    "pcrs, cause",
    [
        (tpm.encode_pcr_selection(QUOTED_PCRS[:-1]), "does not select sha256 PCR 13"),
        (tpm.encode_pcr_selection(set(QUOTED_PCRS) - {8} | {10}), "selects sha256 PCR 10"),
        (tpm.encode_pcr_selection((*QUOTED_PCRS, 16)), "selects sha256 PCR 16"),
        (tpm.encode_pcr_selection(QUOTED_PCRS, tpm.SHA1), "selects sha1 PCR 0"),
    ],
    ids=["fewer", "other", "more", "bank"],
)
def test_bundle_wrong_pcr_selection_is_refused(node, assert_refused, pcrs, cause):
    bundle = node.attest()
    with node.load_attestation_key() as key:
        bundle.quote, bundle.quote_signature = node.tpm.quote(key, bundle.nonce, pcrs)
    assert_refused(bundle, "quote", cause)


def test_bundle_unrestricted_attestation_key_is_refused(operator, node, assert_refused):
    node.use_attestation_key(tpm.ATTESTATION_KEY & ~tpm.RESTRICTED)
    operator.log.publish(operator.certify(node))
    assert_refused(node.get_bundle(), "attestation-key", "restricted")


@pytest.mark.parametrize(
    "overrides, cause",
    [
        ({"attributes": tpm.REQUEST_KEY | tpm.USER_WITH_AUTH}, "other attributes"),
        ({"attributes": tpm.REQUEST_KEY & ~0x12}, "other attributes"),
        ({"policy": tpm.compute_pcr_policy({16: bytes(32)})}, "another PCR policy"),
        ({"hierarchy": tpm.OWNER}, "null hierarchy"),
    ],
    ids=["password", "duplicable", "policy", "hierarchy"],
)
def test_bundle_request_key_with_wrong_template_is_refused(node, assert_refused, overrides, cause):
    node.rotate_request_key(**overrides)
    assert_refused(node.get_bundle(), "request-key", cause)


def test_bundle_release_depends_only_on_pcr_digest_sequence(operator, node, assert_refused):
    valid = operator.inspect_bundle(node.get_bundle())
    node.events = [
        encode_event(pcr, b"a lie", 0x80000003, node.events[n][14:46])
        for n, (pcr, _) in enumerate(BOOT)
    ]
    relabelled = operator.inspect_bundle(node.get_bundle())
    assert relabelled["valid"] and relabelled["software"] == valid["software"]

    longer = operator.create_node(boot=(*BOOT, (4, b"a second program")), publish=False)
    operator.log.publish(operator.certify(longer))
    assert_refused(longer.get_bundle(), "software-release", "is not in the log")
    # Relabelling the extra event as EV_NO_ACTION hides it from the replay, but not from the quote.
    longer.events[-1] = encode_event(4, b"a second program", kind=3)
    bundle = longer.get_bundle(proofs=[longer.get_proofs()[IDENTITY], *node.get_proofs()[1:]])
    assert "expected values" in operator.inspect_bundle(bundle)["failed"]["quote"]


def test_bundle_boot_event_in_seal_pcr_is_refused(operator, assert_refused):
    assert_refused(
        operator.create_node(boot=(*BOOT, (13, b"policy"))).get_bundle(),
        "event-log",
        "only the seal",
    )


def test_bundle_node_specific_pcrs_do_not_change_release(operator, node):
    other_node = operator.create_node(
        boot=(*BOOT, (1, b"serial number"), (5, b"disk")), publish=False
    )
    operator.log.publish(operator.certify(other_node))
    assert operator.inspect_bundle(other_node.get_bundle())["valid"]


@pytest.mark.parametrize("proof_index", [IDENTITY, FIRMWARE, SOFTWARE])
def test_bundle_proof_for_other_entry_is_refused(operator, node, assert_refused, proof_index):
    other = operator.log.prove(operator.log.append_releases()[0])
    proofs = node.get_proofs()
    valid_lines = proofs[proof_index].split(b"\n")
    for bad_proof, cause in [
        (b"", "is not in the log"),
        (other, "the proof is for the software release"),
        (b"\n".join(valid_lines[:2] + other.split(b"\n")[2:]), "does not lead"),
    ]:
        proofs[proof_index] = bad_proof
        assert_refused(node.get_bundle(proofs=proofs), PROOF_CHECKS[proof_index], cause)


def test_bundle_checkpoint_of_untrusted_log_is_refused(operator, node, assert_refused):
    def make_bundle_signed_by(log):
        log.publish(node.software)
        return node.get_bundle(proofs=[*node.get_proofs()[:2], log.prove(node.software)])

    assert_refused(
        make_bundle_signed_by(tlog.Log(operator.directory / "namesake")),
        "software-release",
        "did not sign",
    )
    proofs = node.get_proofs()
    head, _, checkpoint = proofs[SOFTWARE].decode().partition("\n\n")
    text = tlog.get_note_text(checkpoint).replace("log.test", "side.test")
    proofs[SOFTWARE] = f"{head}\n\n{text}\n{tlog.sign_note(operator.log.key, text)}".encode()
    assert_refused(node.get_bundle(proofs=proofs), "software-release", "origin")


def test_bundle_inconsistent_checkpoints_are_refused(operator, node, assert_refused):
    before, fork = node.get_proofs(), operator.log.fork(operator.directory / "fork")
    operator.log.append_releases()
    fork.append_releases()
    after = node.get_proofs()
    assert operator.inspect_bundle(node.get_bundle(proofs=before[:1] + after[1:]))["valid"]
    assert_refused(
        node.get_bundle(proofs=before[:2] + after[2:]), "checkpoints", "different revisions"
    )
    assert_refused(
        node.get_bundle(proofs=node.get_proofs(fork)[:1] + after[1:]), "checkpoints", "two roots"
    )


def test_bundle_missing_or_stale_cosignatures_are_refused(operator, node, assert_refused):
    a, b, c, unlisted = (tlog.Witness(operator.directory / name) for name in "abcd")
    trust = operator.make_trust(witnesses=[a.vkey, b.vkey, c.vkey], quorum=2)

    def make_cosigned_bundle(*cosigners):
        proofs = node.get_proofs()
        for witness, age in cosigners:
            proofs = [witness.cosign(proof, age) for proof in proofs]
        return node.get_bundle(proofs=proofs)

    assert operator.inspect_bundle(
        make_cosigned_bundle((a, 0), (b, 8 * DAY_SECONDS), (c, 6 * DAY_SECONDS)), trust=trust
    )["valid"]
    assert_refused(
        make_cosigned_bundle((a, 0), (b, 8 * DAY_SECONDS)),
        "expiry",
        "quorum of cosignatures",
        trust=trust,
    )
    for cosigners in ([(a, 0)], [(a, 0), (a, 1)], [(a, 0), (unlisted, 0)]):
        failed = operator.inspect_bundle(make_cosigned_bundle(*cosigners), trust=trust)["failed"]
        assert all("1 of the 2 witness" in failed[check] for check in PROOF_CHECKS)


@pytest.mark.parametrize("part", ["identity", "firmware release", "software release"])
def test_bundle_expired_entry_is_refused_until_renewed(operator, node, assert_refused, part):
    name = getattr(node, part.split()[0])
    renew = ["renew", "--key", operator.log.key, operator.log.directory, name]
    tlog.run(*renew, "--expires", format_time_from_now(600))
    assert operator.inspect_bundle(node.get_bundle())["valid"]
    assert_refused(
        node.get_bundle(), "expiry", f"the {part} expired", "--time", format_time_from_now(601)
    )
    tlog.run(*renew)
    assert operator.inspect_bundle(node.get_bundle(), "--time", format_time_from_now(601))["valid"]
    assert_refused(
        node.get_bundle(), "expiry", "request key expired", "--time", format_time_from_now(3700)
    )


def test_bundle_identity_of_other_key_or_issuer_is_refused(operator, node, assert_refused):
    impostor = operator.create_node()
    assert impostor.name != node.name
    other_proofs = node.get_proofs()
    assert_refused(
        impostor.get_bundle(proofs=other_proofs), "identity", "the proof is for the identity"
    )
    for overrides, cause in [
        ({"name": node.name}, "does not bear its key's name"),
        ({"key": node.attestation_key}, "for another key"),
        ({"authority": Issuer("authority")}, "none of the trust file's authorities"),
        ({"vendor": Issuer("vendor")}, "none of the trust file's vendors"),
    ]:
        operator.log.publish(operator.certify(impostor, **overrides))
        assert_refused(impostor.get_bundle(), "identity", cause)


def test_bundle_root_of_trust_is_vendor_kind(operator, node, assert_refused):
    trust = operator.make_trust("proxy")
    assert_refused(node.get_bundle(), "root-of-trust", "software-tpm", trust=trust)
    trust["vendors"][0]["kind"] = "hardware"
    assert operator.inspect_bundle(node.get_bundle(), trust=trust)["rootOfTrust"] == "hardware"


def test_bundle_proxy_unaccepted_or_with_weaker_trust_is_refused(operator, assert_refused):
    proxy = create_proxy(operator)
    assert operator.inspect_bundle(proxy.get_bundle())["valid"]
    assert_refused(
        proxy.get_bundle(), "role", "accept proxy", trust=operator.make_trust("software-tpm")
    )
    weaker_proxy = create_proxy(operator, trust=operator.make_trust("software-tpm", "debug"))
    assert_refused(weaker_proxy.get_bundle(), "proxy-trust", "debug")


def test_bundle_ensemble_with_weaker_trust_is_refused(operator, assert_refused):
    def make_leader_bundle(*accept):
        keys = {"log": "http://192.0.2.1/", "trust": operator.make_trust(*accept)}
        keys["apps"] = {"llm": {"backend": ["cat"]}}
        keys["ensemble"] = {"members": ["192.0.2.10", "192.0.2.11"]}
        return operator.create_node(WORKER | keys).get_bundle()

    trust = operator.make_trust("software-tpm", "shared-backend")
    assert operator.inspect_bundle(make_leader_bundle("software-tpm"), trust=trust)["valid"]
    assert_refused(make_leader_bundle("software-tpm", "debug"), "proxy-trust", "debug", trust=trust)


def test_bundle_unaccepted_dataset_is_refused(operator, assert_refused):
    proxy = create_proxy(
        operator, tools={"places": {"url": "https://pir.test/", "dataset": "places"}}
    )
    assert_refused(proxy.get_bundle(), "datasets", "accept dataset")
    trust = operator.make_trust("proxy", "software-tpm", "dataset")
    assert operator.inspect_bundle(proxy.get_bundle(), trust=trust)["valid"]


def test_bundle_proxy_debug_node_or_other_service_is_refused_as_worker(
    operator, node, assert_refused
):
    debug = operator.create_node(
        WORKER | {"infrastructure": [{"unit": "ssh.service", "listen": 22}]}
    )
    proxy = create_proxy(operator).get_bundle()
    worker_options = ["--worker-of", operator.save_file(proxy), "--service"]
    assert operator.inspect_bundle(node.get_bundle(), *worker_options, "llm")["valid"]
    assert_refused(proxy, "role", "a proxy, not a worker", *worker_options, "llm")
    assert_refused(debug.get_bundle(), "debug", "debug listener", *worker_options, "llm")
    assert_refused(node.get_bundle(), "service", 'does not run "ocr"', *worker_options, "ocr")


def test_bundle_worker_proofs_need_consistency_with_proxy_revision(
    operator, node, log_url, assert_refused
):
    proxy = create_proxy(operator, log_url)
    fork = operator.log.fork(operator.directory / "fork")
    valid_proofs, fork_proofs = [], []
    for step in range(3):
        for log, proofs in ((operator.log, valid_proofs), (fork, fork_proofs)):
            log.append_releases(300)
            proofs.append(node.get_proofs(log))
        if step == 1:
            worker_options = ["--worker-of", operator.save_file(proxy.get_bundle())]

    for identity, releases in itertools.product(range(3), repeat=2):
        bundle = node.get_bundle(proofs=valid_proofs[identity][:1] + valid_proofs[releases][1:])
        assert operator.inspect_bundle(bundle, *worker_options)["valid"]
    for step, cause in enumerate(["does not lead", "two roots"]):
        mixed = node.get_bundle(proofs=fork_proofs[step][:1] + valid_proofs[2][1:])
        assert_refused(mixed, "revision", "the identity, proved", *worker_options)
        assert_refused(
            node.get_bundle(proofs=valid_proofs[2][:1] + fork_proofs[step][1:]),
            "revision",
            cause,
            *worker_options,
        )
    assert_refused(
        operator.create_node().get_bundle(), "revision", "published later", *worker_options
    )


def test_bundle_release_set_needs_proofs_and_restricts_workers(operator, node, assert_refused):
    unlisted_node = operator.create_node(boot=(*BOOT, (9, b"another initramfs")))
    proxy = create_proxy(operator, releases=[node.software])
    stale = proxy.get_proofs()
    operator.log.append_releases()
    worker_options = ["--worker-of", operator.save_file(proxy.get_bundle())]
    assert operator.inspect_bundle(node.get_bundle(), *worker_options)["valid"]
    assert_refused(unlisted_node.get_bundle(), "trusted-release", "not among", *worker_options)

    proxy_proofs = proxy.get_proofs()[:3]
    assert_refused(proxy.get_bundle(proofs=proxy_proofs), "release-set", "lists 1 releases")
    assert_refused(
        proxy.get_bundle(proofs=proxy_proofs + stale[3:]), "release-set", "proxy's own revision"
    )
    assert_refused(
        proxy.get_bundle(proofs=proxy_proofs + unlisted_node.get_proofs()[2:]),
        "release-set",
        "the proof is for",
    )
    unlogged = create_proxy(operator, releases=[node.software, tlog.make_release_name("secret")])
    assert_refused(unlogged.get_bundle(), "release-set", "is not in the log")


def flip_bit(rng, value, offsets=None):
    if isinstance(value, str):
        return value + "x"
    if isinstance(value, int):
        return value ^ 1 << rng.randrange(8)
    offset = rng.choice(offsets or range(len(value)))
    return value[:offset] + bytes([value[offset] ^ 1 << rng.randrange(8)]) + value[offset + 1 :]


def get_first_failure(operator, bundle):
    return next(iter(operator.inspect_bundle(bundle)["failed"]), None)


def test_bundle_mutated_field_fails_expected_check(operator, node):
    rng, valid = random.Random(1), node.attest(secrets=[("key", bytes(32))])
    starts = [valid.event_log.index(node.events[n]) for n in (0, 2, 3, 4)]
    digests = [start + 14 + offset for start in starts for offset in range(32)]
    expected = {
        "request_key": {"format"},
        "signing_key": {"format"},
        "expires": {"quote"},
        "policy": {"quote"},
        "proofs": {"quote"},
        "secrets": {"quote"},
        "attestation_key": {"attestation-key", "quote", "identity"},
        "event_log": {"quote"},
        "quote": {"quote"},
        "quote_signature": {"quote"},
        "certification": {"request-key"},
        "certification_signature": {"request-key"},
    }
    for field, iteration in itertools.product(dataclasses.fields(valid), range(12)):
        value = getattr(valid, field.name)
        if field.name == "proofs":
            value = [flip_bit(rng, p) if n == iteration % 3 else p for n, p in enumerate(value)]
        elif field.name == "secrets":
            value = [(name, flip_bit(rng, commitment)) for name, commitment in value]
        else:
            value = flip_bit(rng, value, digests if field.name == "event_log" else None)
        changed = dataclasses.replace(valid, **{field.name: value})
        assert get_first_failure(operator, changed) in expected[field.name], field.name

    for key in ("request_key", "signing_key"):
        valid_point_bundle = dataclasses.replace(valid, **{key: node.attestation_key.point})
        assert get_first_failure(operator, valid_point_bundle) == "quote"
    version, claims, [[kind, parts]] = cbor2.loads(bytes(valid))
    for frame in (
        [version + 1, claims, [[kind, parts]]],
        [version, claims, []],
        [version, claims, [[kind + 1, parts]]],
        [version, claims, [[kind, parts]] * 2],
        [version, [*claims[:4], claims[4][:2], claims[5]], [[kind, parts]]],
        [version, [*claims[:5], claims[5] * 2], [[kind, parts]]],
    ):
        assert get_first_failure(operator, cbor2.dumps(frame)) == "format"
    for length in rng.sample(range(len(bytes(valid))), 12):
        assert get_first_failure(operator, bytes(valid)[:length]) == "format"


def test_bundle_mutated_claim_signed_by_tpm_fails_expected_check(operator, node):
    rng, valid = random.Random(2), node.get_proofs()
    for proof_index, proof in enumerate(valid):
        lines = proof.split(b"\n")
        changes = [(number, flip_bit(rng, line)) for number, line in enumerate(lines) if line]
        entry = cbor2.loads(base64.b64decode(lines[1].split()[1]))
        for number, value in enumerate(entry):
            other = flip_bit(rng, value) if value else {int: 1, str: "x", bytes: b"x"}[type(value)]
            encoded = cbor2.dumps([*entry[:number], other, *entry[number + 1 :]])
            changes.append((1, b"extra " + base64.b64encode(encoded)))
        for number, line in changes:
            proofs = list(valid)
            proofs[proof_index] = b"\n".join([*lines[:number], line, *lines[number + 1 :]])
            assert (
                get_first_failure(operator, node.get_bundle(proofs=proofs))
                == PROOF_CHECKS[proof_index]
            ), line

    assert (
        get_first_failure(operator, node.get_bundle(request_key=node.attestation_key.point))
        == "request-key"
    )
    assert (
        get_first_failure(
            operator, node.get_bundle(policy=flip_bit(rng, node.policy), proofs=valid)
        )
        == "quote"
    )
    assert get_first_failure(operator, node.get_bundle(expires=1)) == "expiry"

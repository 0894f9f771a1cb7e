# SPDX-License-Identifier: Apache-2.0
"""relgate report verify, on reports that a real device saved from fake nodes."""

import base64
import copy
import json
import random
import socket
import subprocess

import pytest
import yaml

from harness import entries, fake_node, operator_setup, reports
from harness.entries import (
    ATTESTATION,
    BODY,
    CALL,
    DENIED,
    ENDPOINT,
    OUTCOME,
    REFUSED,
    URL,
    call_tool,
)

TEXT = '{"q": "marée haute 🌊\\n"}'.encode()


@pytest.fixture(scope="module")
def report(service):
    """A report with every kind of entry. Tests share it, and must not modify it."""

    def record(session):
        entries.connect_to_tool(session)
        call_tool(session, 1, TEXT)
        call_tool(session, 2, b"\xff" * 3000)
        session.record(REFUSED, b"GET", b"https://ads.test/", b"no tool allows it")
        refused = b"d" * 32, b"llm", ENDPOINT, bytes(32), bytes(32), b"", b"not in the log", b""
        session.record(ATTESTATION, *refused, None)
        entries.call_worker(session, service.worker)
        session.record(DENIED, socket.IPPROTO_UDP, ENDPOINT, 3)

    result = service.send_request(record)
    assert result.status == 0, result.text
    return reports.validate(result.report)


@pytest.fixture(scope="module")
def long_report(service):
    """A report whose body is read in chunks that split each kind of escape and UTF-8 sequence."""
    text = "".join(random.Random(1).choices(['"', "\\", "é", "🌊", "\n", "a", "/"], k=600_000))
    return service.send_request(lambda session: call_tool(session, 1, text.encode())).report


def test_report_verify_valid_report_passes_and_names_software_tpms(service, report):
    assert report["outboundCalls"][0]["body"].encode() == TEXT
    assert [node["node"] for node in report["attestations"]] == [service.worker.name]
    status, text = service.verify(report, "--strict")
    assert status == 0 and "Verified" in text and "The TPMs are software" in text
    assert json.loads(service.verify(report, "--json")[1])["request"] == report["request"]


@pytest.mark.parametrize(
    "serialize",
    [
        lambda report: json.dumps(report, separators=(",", ":"), sort_keys=True),
        lambda report: json.dumps(report, indent="\t", ensure_ascii=False),
        lambda report: "\ufeff" + json.dumps(report, indent=4).replace("\n", "\r\n") + "\r\n\r\n",
        lambda report: json.dumps(report).replace("/", "\\/"),
        lambda report: json.dumps(report).replace('"entries"', '"\\u0065ntries"'),
    ],
    ids=["sorted", "tabs", "windows", "escaped slashes", "escaped key"],
)
def test_report_verify_equivalent_json_passes(service, report, long_report, serialize):
    assert [service.verify(serialize(each))[0] for each in (report, long_report)] == [0, 0]


@pytest.mark.parametrize(
    "serialize",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: "# Marée\n---\n" + text.replace("\n", "  \n").rstrip(),
        lambda text: text.replace("software", "SOFTWARE").replace("version: 1", "version: '1'"),
        lambda text: yaml.dump(yaml.safe_load(text), default_flow_style=True),
    ],
    ids=["windows", "utf-16", "comments and spaces", "capitals and quotes", "flow style"],
)
def test_report_verify_equivalent_trust_file_passes(service, report, serialize):
    trust = service.operator.save_file(
        serialize(operator_setup.to_yaml(service.operator.make_trust()))
    )
    assert service.verify(report, "--trust", trust)[0] == 0


def generate_edits(value):
    """Yield each copy of value that differs by one change, addition or removal."""
    if isinstance(value, dict):
        yield {**value, "extra": 1}
        for key, child in value.items():
            yield {name: item for name, item in value.items() if name != key}
            yield from ({**value, key: edited} for edited in generate_edits(child))
    elif isinstance(value, list):
        yield value + (value[-1:] or [""])
        for index, child in enumerate(value):
            yield value[:index] + value[index + 1 :]
            yield from (
                value[:index] + [edited] + value[index + 1 :] for edited in generate_edits(child)
            )
    elif isinstance(value, str):
        yield value[:-1] + ("B" if value.endswith("A") else "A")
    else:
        yield not value if isinstance(value, bool) else value + 1


def test_report_verify_any_edited_field_fails(service, report):
    passed = [
        edited for edited in generate_edits(report) if service.verify(edited)[0] not in (1, 2)
    ]
    assert not passed and len(list(generate_edits(report))) > 300


def replace_evidence(report, name, data):
    return {**report, "evidence": {**report["evidence"], name: base64.b64encode(data).decode()}}


@pytest.mark.parametrize("name", ["notes", "wrap", "entries"])
def test_report_verify_flipped_evidence_bit_fails(service, report, name):
    rng, data = random.Random(1), base64.b64decode(report["evidence"][name])
    for offset in [0, len(data) - 1, *rng.sample(range(len(data)), 20)]:
        flipped = data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :]
        assert service.verify(replace_evidence(report, name, flipped))[0] == 1, offset
    assert service.verify(replace_evidence(report, name, data + b"\0"))[0] == 1


def test_report_verify_high_s_signature_fails(service, report):
    data = base64.b64decode(report["evidence"]["entries"])
    high_s_entries = data[:-32] + (fake_node.P256_ORDER - int.from_bytes(data[-32:])).to_bytes(32)
    assert service.verify(replace_evidence(report, "entries", high_s_entries))[0] == 1


def test_report_verify_matching_edit_of_field_and_evidence_fails(service, report):
    data = base64.b64decode(report["evidence"]["entries"]).replace(b"haute", b"basse")
    forged = json.dumps(replace_evidence(report, "entries", data)).replace("haute", "basse")
    assert "covers other entries" in service.verify(forged)[1]
    show = "report", "show", "--trust", service.operator.trust_file
    status, stdout, _ = service.device.run(*show, service.operator.save_file(forged))
    assert status == 1 and stdout.startswith(b"Report      NOT VERIFIED")
    status, stdout, _ = service.device.run(*show, service.operator.save_file(report))
    assert status == 0 and stdout.startswith(b"Report      complete, attested, verified")


def test_report_verify_missing_nack_fails_only_when_strict(service, report):
    without_nack = json.loads(json.dumps(report).replace('"state": "nack"', '"state": "missing"'))
    without_nack["allCandidatesAccounted"], without_nack["evidence"]["nacks"] = False, []
    assert ".warnings" in service.verify(without_nack)[1]
    (name,) = (each["node"] for each in without_nack["candidates"] if each["state"] == "missing")
    message = "A candidate that gave no answer may have processed the request unseen"
    message += f" (node {name[:12]})."
    without_nack["warnings"][:0] = [{"code": "missing-candidate", "message": message}]
    assert "gave no answer" in service.verify(without_nack)[1]
    assert [service.verify(without_nack, *strict)[0] for strict in ([], ["--strict"])] == [0, 1]


def test_report_verify_stricter_trust_file_fails(service, report):
    trust = service.operator.save_file(service.operator.make_trust("proxy"))
    status, text = service.verify(report, "--trust", trust)
    assert status == 1 and "software" in text


@pytest.mark.unsanitized
def test_report_verify_ten_years_later_passes(service, report):
    def run_in_ten_years(*command):
        faked = ["faketime", "+10 years", "relgate", *command]
        return subprocess.run(faked, env=service.device.environment, capture_output=True)

    bundle = service.operator.save_file(service.worker.bundle)
    assert (
        b"expired"
        in run_in_ten_years(
            "inspect", "bundle", bundle, "--trust", service.operator.trust_file
        ).stdout
    )
    assert run_in_ten_years("report", "verify", service.operator.save_file(report)).returncode == 0


def test_report_verify_refused_worker_makes_report_incomplete(service):
    expired = service.worker.attested.get_bundle(expires=1)
    for overrides, cause in [
        ({"bundle": expired}, "which this device refuses"),
        ({"signer": service.proxies[0]}, "the record of worker"),
    ]:
        result = service.send_request(
            lambda session, overrides=overrides: entries.call_worker(
                session, service.worker, **overrides
            )
        )
        assert result.status == 1 and cause in result.report["problems"][0]
        assert service.verify({**result.report, "complete": True, "problems": []})[0] == 1


def test_report_verify_known_digest_with_other_bundle_makes_report_incomplete(service):
    worker = service.worker

    def record(session):
        entries.call_worker(session, worker)
        entries.call_worker(session, worker, service=b"moderation", recorded_bundle=b"forged")

    result = service.send_request(record)
    assert result.status == 1
    assert "bundle digest does not match its bundle" in result.report["problems"][0]
    assert [each["service"] for each in result.report["attestations"]] == ["llm"]


def test_report_show_worker_lists_each_service_and_unlisted_denials(service):
    def record(session):
        for name, denials in [(b"llm", 0), (b"moderation", 77), (b"llm", 0)]:
            entries.call_worker(session, service.worker, service=name, unlisted_denials=denials)

    result = service.send_request(record)
    assert result.status == 0, result.text
    assert [each["service"] for each in result.report["attestations"]] == ["llm", "moderation"]
    for view in ([], ["--html"]):
        output = service.device.run("report", "show", *view, result.path)[1]
        assert b"moderation" in output and b"77 more attempts, on worker" in output


@pytest.mark.parametrize(
    ("protocol", "status", "complete"), [(b"h2", 0, False), (b"", 200, False), (b"", 0, True)]
)
def test_report_verify_sent_call_without_peer_is_incomplete(service, protocol, status, complete):
    def record(session):
        session.record(CALL, 1, b"search", ["GET", URL, 0, [], -1], protocol)
        session.record(OUTCOME, 1, status, False, b"the connection was cut")

    report = service.send_request(record).report
    assert report["complete"] == complete
    assert ("its peer is not recorded" in str(report["problems"])) != complete


def test_report_verify_long_body_is_compared_to_last_byte(service):
    bodies = [TEXT * 150_000, random.Random(1).randbytes(2_000_000)]
    result = service.send_request(
        lambda session: [call_tool(session, *each) for each in enumerate(bodies)]
    )
    assert service.verify(result.path.read_bytes())[0] == 0
    edited = copy.deepcopy(result.report)
    edited["outboundCalls"][0]["body"] += " "
    assert ".outboundCalls[0].body is not what" in service.verify(edited)[1]


@pytest.mark.slow
@pytest.mark.needs("time")
def test_report_verify_gibibyte_body_uses_bounded_memory(service):
    chunk, count = random.Random(1).randbytes(1 << 15), 1 << 15

    def app(session):
        session.reply(session.read_body())
        session.record(CALL, 1, b"search", ["PUT", URL, 0, [], len(chunk) * count], b"h2")
        entries.record_peer(session, 1)
        for _ in range(count):
            session.record(BODY, 1, chunk)
        session.record(OUTCOME, 1, 200, True, b"")

    for proxy in service.proxies:
        proxy.reset(app)
    path, peak = service.device.directory / "large.json", service.device.directory / "peak"
    try:
        for command in [
            ["request", "--report", path, "http://assistant/"],
            ["report", "verify", path],
            ["report", "show", "--html", path],
        ]:
            timed = ["/usr/bin/time", "-o", peak, "-f", "%M %e", "relgate", *command]
            subprocess.run(timed, env=service.device.environment, capture_output=True, check=True)
            print(*command[:2], peak.read_text())
            assert int(peak.read_text().split()[0]) < 48 * 1024
    finally:
        path.unlink(missing_ok=True)

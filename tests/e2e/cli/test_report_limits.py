# SPDX-License-Identifier: Apache-2.0
"""Large and malicious reports: any valid REL verifies, and memory and output are bounded."""

import base64
import gzip
import json
import re
import socket
import subprocess
import zlib

import cbor2
import pytest

from harness import entries
from harness.channel import ENTRY
from harness.entries import BODY, CALL, DENIED, ENDPOINT, LOOKUP, OUTCOME, REFUSED, URL
from report_helpers import (
    MCP_REQUEST,
    compress_zstd,
    encode_websocket_frame,
    make_call,
    make_report,
    run_report,
    show_call_details,
    show_report,
)

MIB = 1 << 20
ENTRY_PIECE = 6
GZIP = [["content-encoding", "gzip"]]
NOT_DECODED = "Not fully decoded"
VIEWS = [["show"], ["show", "--html"], ["show", "--json"], ["list"]]


def run_measured(directory, *arguments, **options):
    """Run "relgate report"; return the result and its peak memory in MiB."""
    command = ["/usr/bin/time", "-o", directory / "peak", "-f", "%M", "relgate", "report"]
    result = subprocess.run([*command, *arguments], capture_output=True, timeout=600, **options)
    return result, int((directory / "peak").read_text().split()[-1]) // 1024


def write_report(directory, template, item, size=10 * MIB):
    """Write a report whose fields are the template, with about size bytes of items for its %s."""
    items = ",".join([item] * (size // (len(item) + 1)))
    (path := directory / "report.json").write_text(
        '{"version": 2, "complete": true, ' + template % items + "}"
    )
    return path


def record_call(session, number, url=URL, headers=(), chunk_count=0):
    head = ["POST", url, 0, list(headers), -2 if chunk_count else -1]
    session.record(CALL, number, b"search", head, b"http/1.1")
    entries.record_peer(session, number)
    for index in range(chunk_count):
        session.record(BODY, number, b"ab"[: index % 2 + 1])
    session.record(OUTCOME, number, 200, True, b"")


def request_report(service, record):
    def app(session):
        session.reply(session.read_body())
        record(session)

    for proxy in service.proxies:
        proxy.reset(app)
    path = service.device.directory / "large.json"
    status, _, error = service.device.run("request", "-s", "--report", path, "http://assistant/")
    assert status == 0, error
    return path


@pytest.fixture(scope="module")
def large_report(service):
    """Most of each list is beyond what the loader keeps in memory."""

    def record(session):
        for number in range(400):
            record_call(session, number, headers=[["a", b""]] * 128)
        for number in range(400, 420):
            record_call(session, number, f"{URL}?n={number}&q={'a' * 60_000}")
        record_call(session, 420, chunk_count=20_000)
        for number in range(1500):
            session.record(LOOKUP, b"%d.test" % number)
            session.record(REFUSED, b"GET", b"https://ads.test/%d" % number, b"no tool")
            session.record(DENIED, socket.IPPROTO_UDP, [ENDPOINT[0], number], 1)
        for _ in range(600):
            entries.call_worker(session, service.worker)
        # The only call without TLS, inside a segment.
        head = ["GET", "http://api.search.test/", 0, [], -1]
        session.record(CALL, 421, b"search", head, b"http/1.1")
        entries.record_peer(session, 421, root=b"")
        session.record(OUTCOME, 421, 200, True, b"")
        for number in range(422, 430):
            record_call(session, number, f"{URL}?n={number}&q={'a' * 60_000}")

    return request_report(service, record).rename(service.device.directory / "mixed.json")


def test_report_verify_large_report_checks_every_item(service, large_report):
    text = large_report.read_text()
    assert service.device.run("report", "verify", large_report)[0] == 0
    compact = json.dumps(json.loads(text), separators=(",", ":"), sort_keys=True)
    assert service.verify(compact)[0] == 0
    for old, new, expected_path in [
        ("?n=419&", "?n=914&", ".outboundCalls[419].url"),
        ('"700.test"', '"007.test"', ".lookups[700].name"),
        ('"chunks": [1, 2, 1', '"chunks": [1, 1, 2', ".outboundCalls[420].chunks[1]"),
    ]:
        status, output = service.verify(text.replace(old, new))
        assert status == 1 and f"{expected_path} is not what" in output


def test_report_show_large_report_has_every_item_in_every_view(large_report):
    assert run_report("show", "--json", large_report) == large_report.read_text()
    assert json.loads(run_report("list", "--json", large_report))["reports"][0]["toolCalls"] == 430
    for options in ([], ["--html"]):
        output = run_report("show", *options, large_report)
        numbers = [*range(400, 420), *range(422, 430)]
        assert list(map(int, re.findall(r"\?n=(\d+)", output))) == numbers
        assert len(set(re.findall(r"\b\d+\.test", output))) == 1500
        assert "called without TLS" in output
    assert output.index("?n=419") < output.index(">1499.test") < output.index("?n=422")


def test_report_load_syntax_error_in_segment_is_refused(large_report, tmp_path):
    text = large_report.read_text()
    for old, new in ('"700.test"', '"700.test" 1'), ('"700.test"', '"a", "name": "b"'):
        (tmp_path / "bad.json").write_text(text.replace(old, new))
        assert "not JSON" in run_report("list", tmp_path / "bad.json", status=2)


@pytest.mark.slow
@pytest.mark.unsanitized
def test_report_verify_report_with_276_mb_of_urls_succeeds(service, tmp_path):
    def record(session):
        for number in range(4600):
            record_call(session, number, f"{URL}?{'a' * 60_000}")

    path = request_report(service, record)
    try:
        assert service.device.run("report", "verify", path)[0] == 0
        for command in ("show", "list"):
            result, peak_mib = run_measured(tmp_path, command, path)
            assert result.returncode == 0 and peak_mib < 80
    finally:
        path.unlink()


@pytest.mark.slow
def test_report_verify_largest_entry_with_most_escapes_succeeds(service):
    def record(session):
        for number in range(2):
            entry = cbor2.dumps([number, [REFUSED, b"%d" % number, b"\1" * (8 * MIB - 32), b""]])
            session.chain.update(entry)
            session.entry_count += 1
            for start in range(0, len(entry), 1 << 16):
                is_last = start + (1 << 16) >= len(entry)
                session.send(ENTRY if is_last else ENTRY_PIECE, entry[start : start + (1 << 16)])

    path = request_report(service, record)
    status, _, error = service.device.run("report", "verify", path)
    path.unlink()
    assert status == 0, error


@pytest.mark.unsanitized
def test_report_verify_unsigned_entries_use_bounded_memory(service, tmp_path):
    report = service.send_request(lambda session: None).report
    head = ["GET", URL, 0, [["a", b""]] * 256, -1]
    forged = b"".join(cbor2.dumps([n, [CALL, n, b"search", head, b""]]) for n in range(4000))
    report["evidence"]["entries"] = base64.b64encode(forged).decode()
    path = service.operator.save_file(report)
    result, peak_mib = run_measured(tmp_path, "verify", path, env=service.device.environment)
    assert result.returncode == 1 and b"no final entry" in result.stderr and peak_mib < 64


@pytest.mark.unsanitized
@pytest.mark.parametrize("item", ["{}", "[]", "0", '""', '{"a":0}'])
@pytest.mark.parametrize(
    "template",
    ['"outboundCalls": [%s]', '"outboundCalls": [{"headers": [%s]}]', '"other": [%s]'],
    ids=["list", "item", "other"],
)
def test_report_load_millions_of_tiny_values_are_refused_in_bounded_memory(
    tmp_path, template, item
):
    result, peak_mib = run_measured(tmp_path, "show", write_report(tmp_path, template, item))
    assert result.returncode == 2 and b"before byte" in result.stderr and peak_mib < 48


@pytest.mark.unsanitized
@pytest.mark.parametrize("view", VIEWS, ids=" ".join)
def test_report_load_many_dense_items_use_bounded_memory(tmp_path, view):
    item = '{"headers":[' + ",".join(['["a",""]'] * 100) + "]}"
    path = write_report(tmp_path, '"outboundCalls": [%s]', item, 4 * MIB)
    result, peak_mib = run_measured(tmp_path, *view, path)
    assert result.returncode == 0 and peak_mib < 64


def test_report_load_endless_input_that_is_not_json_is_refused():
    assert "line 1: not JSON" in run_report("show", "/dev/zero", status=2)


def create_bomb(coding):
    plain = b"a" * (4 * MIB - 1)
    compressor = zlib.compressobj(wbits=-15)
    if coding == "websocket":
        compressed = (compressor.compress(plain[:100_000]) + compressor.flush(zlib.Z_SYNC_FLUSH))[
            :-4
        ]
        return make_call(encode_websocket_frame(0xC1, compressed) * 40, framing="websocket")
    body = {
        "gzip": lambda: gzip.compress(plain),
        "zstd": lambda: compress_zstd(plain),
        "gzip, gzip": lambda: gzip.compress(gzip.compress(plain)),
        # 16 MiB of "a" in a 16 MiB window.
        "br": lambda: bytes.fromhex("9fffffff0024c2e2b14072efff01"),
    }[coding]()
    return make_call(body, [["content-encoding", coding]])


@pytest.mark.parametrize("coding", ["gzip", "zstd", "gzip, gzip", "br", "websocket"])
def test_report_show_many_bombs_share_budget_and_hide_no_later_call(coding):
    later = make_call(gzip.compress(json.dumps(MCP_REQUEST).encode()), GZIP)
    output = show_report(make_report(*[create_bomb(coding)] * 40, later), "--full")
    assert len(output) < 48 * MIB and output.count(NOT_DECODED) == 40
    assert "port = Brest" in output.rpartition("Tool call")[2]


def test_report_show_many_calls_leave_uncompressed_body_decoded():
    fields = {f"k{index}": index for index in range(20_000)}
    report = make_report(make_call(fields))
    report["outboundCalls"][:0] = [make_call()] * 5000
    output = show_report(report, "--full")
    assert "k19999 = 19999" in output and NOT_DECODED not in output


PART = b"--B\r\n\r\n\r\nv\r\n"


@pytest.mark.parametrize(
    "tool_call",
    [
        make_call(url=f"{URL}?{'a&' * 150_000}"),
        make_call(PART * 150_000 + b"--B--", [["content-type", "multipart/form-data; boundary=B"]]),
        make_call(
            encode_websocket_frame(0x81, b"[" + b"0," * 60 + b"0]") * 2000, framing="websocket"
        ),
        make_call([[]] * 200_000),
    ],
    ids=["query", "multipart", "websocket", "json"],
)
def test_report_show_too_many_parts_are_marked_not_decoded(tool_call):
    assert NOT_DECODED in show_call_details(tool_call)[-1] and NOT_DECODED in show_report(
        make_report(tool_call), "--html"
    )


@pytest.mark.parametrize(
    "byte, options, displayed_size",
    [
        (b"a", [], 600),
        (b"a", ["--full"], 4 * MIB),
        (b"a", ["--html"], 65536),
        (b"\xff", [], 40),
        (b"\xff", ["--html"], 2048),
    ],
)
def test_report_show_body_over_4_mib_counts_remaining_bytes(byte, options, displayed_size):
    output = show_report(make_report(make_call(byte * (10 * MIB))), *options)
    assert set(re.findall(r"\((.{,30}) more bytes\)", output)) == {str(10 * MIB - displayed_size)}


def test_report_show_truncated_decompression_prints_lower_bound():
    output = show_report(make_report(make_call(gzip.compress(b"a" * (10 * MIB)), GZIP)))
    assert f"(at least {4 * MIB + 1 - 600} more bytes)" in output

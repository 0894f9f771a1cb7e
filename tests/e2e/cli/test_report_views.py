# SPDX-License-Identifier: Apache-2.0
"""relgate report show and list. Both accept unsigned files, so the tests build their reports."""

import gzip
import html.parser
import json
import os
import random
import re
import resource
import signal
import subprocess
import zlib

import pytest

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

JSON = [["content-type", "application/json"]]
FORM = [["content-type", "application/x-www-form-urlencoded"]]
FUNCTION = {"name": "search", "arguments": '{"q": "high tide"}'}
CHAT = {
    "model": "small",
    "temperature": 0.7,
    "messages": [
        {"role": "user", "content": "When is high tide?"},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]},
    ],
}
INJECTION_TEXT = (
    "\x1b]0;t\x07\x1b[2J\r\nWarning\x9b\u202e\U000e0041\x00"
    "\"'></style></title></pre><script>document.title='ran'</script><img src=x onerror=a()>&lt;"
)


def test_report_show_text_lists_calls_workers_refusals_and_software_tpms():
    text = show_report(make_report(make_call({"q": "tides"}, JSON)))
    for line in [
        "Proxy       aaaaaaaaaaaa processed the request",
        "Tool call   search: POST https://api.search.test/v1/q -> 200",
        "q = tides",
        "Worker      cccccccccccc validated for llm at 192.0.2.1:443",
        "Refused     worker dddddddddddd at 192.0.2.1:443: its release is not in the log",
        "Denied      udp to 192.0.2.1:9, 3 times",
        "The TPMs are software",
        "only what the file says",
    ]:
        assert line in text
    assert len(text.splitlines()) < 20
    assert "software" not in show_report(
        json.loads(json.dumps(make_report()).replace("software", "cloud"))
    )


@pytest.mark.parametrize("view_options", [[], ["--html"]])
def test_report_show_bypass_names_direction(view_options):
    text = show_report(
        {**make_report(), "bypass": {"node": "c", "request": False, "response": True}},
        *view_options,
    )
    assert "response came straight" in text and "body went straight" not in text


def test_report_show_mcp_call_prints_name_and_arguments():
    expected = ["  MCP tool forecast", "    port = Brest", "    days = 2", "  id = 3"]
    assert show_call_details(make_call(MCP_REQUEST, JSON))[1:] == expected


def test_report_show_chat_prints_messages_and_function_calls():
    assert show_call_details(make_call(CHAT, JSON))[1:] == [
        "  model = small",
        "  temperature = 0.7",
        "  messages[0] (user) = When is high tide?",
        "  messages[1].role = assistant",
        "  messages[1].tool_calls[0].type = function",
        "  function search",
        "    q = high tide",
    ]


def test_report_show_query_and_form_are_unquoted():
    tool_call = make_call(
        b"a=caf%C3%A9+noir&b=100%", FORM, "https://api.search.test/?q=high%20tide&safe"
    )
    query = ["query", "  q = high tide", "  safe"]
    assert show_call_details(tool_call) == [
        *query,
        "body (23 bytes, form)",
        "  a = café noir",
        "  b = 100%",
    ]
    assert show_call_details(make_call(b"is 1+1 = 2?", FORM)) == [
        "body (11 bytes, text)",
        "  is 1+1 = 2?",
    ]


def test_report_show_unrecorded_data_is_named():
    tool_call = make_call(credential={"header": "authorization", "secret": "key"}, dataset="maps")
    assert show_call_details({**tool_call, "bodySize": 2048, "trailers": [["x-sum", "7"]]}) == [
        "credential key, added by the node as header authorization",
        "encrypted query to data set maps (2.0 KiB, not recorded)",
        "trailer x-sum: 7",
    ]


MULTIPART = [["content-type", 'multipart/form-data; boundary="B"']]
PART = (
    b'--B\r\nContent-Disposition: form-data; name="f"; filename="a.txt"\r\n\r\ntides\r\n--B--\r\n'
)


def test_report_show_multipart_form_prints_parts():
    assert show_call_details(make_call(PART, MULTIPART))[2:] == ['  f; filename="a.txt" = tides']


def compress_brotli(data):
    """One stored block of at most 64 KiB, and the empty last one (RFC 7932)."""
    return ((len(data) - 1) << 4 | 1 << 20).to_bytes(3, "little") + data + b"\x03"


CODINGS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "zstd": compress_zstd,
    "br": compress_brotli,
    "zstd, GZIP": lambda data: gzip.compress(compress_zstd(data)),
}


@pytest.mark.parametrize("coding", CODINGS)
def test_report_show_compressed_body_is_decoded_unless_data_trails(coding):
    body, headers = (
        CODINGS[coding](json.dumps(MCP_REQUEST).encode()),
        [["content-encoding", coding]],
    )
    assert show_call_details(make_call(body, headers))[1:3] == [
        "  MCP tool forecast",
        "    port = Brest",
    ]
    assert show_call_details(make_call(body + b"secret", headers), "--full")[-1].endswith("secret")


def test_report_show_full_includes_raw_body():
    body = b'{"n": 0.123456789012345678904111}'
    assert show_call_details(make_call(body), "--full")[-1] == f"as sent: {body.decode()}"


@pytest.mark.parametrize("coding", ["gzip", "zstd"])
def test_report_show_compression_bomb_prints_prefix(coding):
    bomb = make_call(CODINGS[coding](b"a" * (1 << 20)) * 4096, [["content-encoding", coding]])
    assert show_call_details(bomb)[0].endswith("text), which starts")


def test_report_show_body_with_too_many_parts_stays_text():
    assert show_call_details(make_call(b"a=&" * 200_000, FORM))[0].endswith("text)")
    assert show_call_details(make_call([[]] * 200_000, JSON))[0].endswith("text)")


def test_report_show_compressed_websocket_messages_share_window():
    compressor = zlib.compressobj(wbits=-15)
    first, second = [
        (compressor.compress(b"high tide") + compressor.flush(zlib.Z_SYNC_FLUSH))[:-4] for _ in "12"
    ]
    body = (
        encode_websocket_frame(0xC1, first)
        + encode_websocket_frame(0x81, b"plain")
        + encode_websocket_frame(0x41, second[:2])
        + encode_websocket_frame(0x80, second[2:])
    )
    assert show_call_details(make_call(body, framing="websocket"))[2::2] == [
        "    high tide",
        "    plain",
        "    high tide",
    ]


def test_report_show_websocket_messages_are_unmasked():
    body = (
        encode_websocket_frame(0x01, b'{"q":')
        + encode_websocket_frame(0x89, b"ping")
        + encode_websocket_frame(0x80, b'"tides"}')
    )
    expected = ["  control frame 1", "    ping", "  message 2", "    q = tides"]
    assert show_call_details(make_call(body, framing="websocket"))[1:] == expected


def test_report_show_grpc_message_prints_numbered_fields():
    message = b"\x0a\x05tides\x10\xac\x02\x1a\x07\x0a\x05Brest"
    body = b"\0" + len(message).to_bytes(4) + message
    expected = ["  message 1", "    field 1 = tides", "    field 2 = 300", "    field 3.1 = Brest"]
    assert (
        show_call_details(make_call(body, [["content-type", "application/grpc"]]))[1:] == expected
    )


def show_grpc_message(message, compressed_flag=0):
    body = bytes([compressed_flag]) + len(message).to_bytes(4) + message
    headers = [["content-type", "application/grpc"], ["grpc-encoding", "gzip"]]
    return "\n".join(show_call_details(make_call(body, headers)))


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(b"\x08" + b"\xff" * 9 + b"\x7f", id="value above 64 bits"),
        pytest.param(b"\x88" + b"\x80" * 8 + b"\x02\x01", id="tag above 64 bits"),
        pytest.param(b"\x08\x81\x00", id="padded value"),
        pytest.param(b"\x88\x00\x01", id="padded tag"),
        pytest.param(b"\x0a\x81\x00a", id="padded length"),
    ],
)
def test_report_show_grpc_noncanonical_varint_is_not_decoded(message):
    assert "field 1" not in show_grpc_message(message)


def test_report_show_grpc_smallest_and_largest_varints_are_decoded():
    text = show_grpc_message(b"\x08\x00\x10" + b"\xff" * 9 + b"\x01")
    assert "field 1 = 0" in text and f"field 2 = {2**64 - 1}" in text


@pytest.mark.parametrize(("compressed_flag", "is_decoded"), [(1, True), (3, False)])
def test_report_show_grpc_undefined_compressed_flag_is_not_decoded(compressed_flag, is_decoded):
    text = show_grpc_message(gzip.compress(b"\x08\x01"), compressed_flag)
    assert ("field 1 = 1" in text) == is_decoded


@pytest.mark.parametrize(
    "tool_call",
    [
        make_call(b'{"q": "secret", "q": "tides"}', JSON),
        make_call(b'{"q": "tides"} secret', JSON),
        make_call({**MCP_REQUEST, "note": "secret"}, JSON),
        make_call({**MCP_REQUEST, "jsonrpc": "secret"}, JSON),
        make_call(
            {**MCP_REQUEST, "params": {**MCP_REQUEST["params"], "_meta": {"a": "secret"}}}, JSON
        ),
        make_call({"name": "search", "arguments": "secret"}, JSON),
        make_call({"name": "search", "arguments": ["secret"]}, JSON),
        make_call([{"role": "user", "content": "Hi", "extra": "secret"}], JSON),
        make_call(b"secret\r\n" + PART, MULTIPART),
        make_call(PART + b"secret", MULTIPART),
        make_call(b"\0\0\0\0\0secret", [["content-type", "application/grpc"]]),
        make_call(b"", [["x-user", "secret"]]),
    ],
)
def test_report_show_decoded_body_omits_no_data(tool_call):
    assert "secret" in "".join(show_call_details(tool_call))


def test_report_show_variation_selector_is_escaped():
    assert r"a\U000e0163" in show_report(make_report(make_call("a\U000e0163".encode())))


def test_report_show_short_view_marks_omissions():
    report = make_report(make_call({"q": "a" * 5000 + "end"}, [["accept-encoding", "gzip, br"]]))
    assert "--full" in show_report(report) and "gzip, br" not in show_report(report)
    assert "a" * 5000 + "end" in show_report(report, "--full") and "gzip, br" in show_report(
        report, "--full"
    )


def replace_leaves(value, transform):
    if isinstance(value, dict):
        return {key: replace_leaves(child, transform) for key, child in value.items()}
    if isinstance(value, list):
        return [replace_leaves(child, transform) for child in value]
    return transform(value)


def make_report_filled_with(text):
    """Return a report with text in every string field and in every kind of decoded argument."""
    report = replace_leaves(
        make_report(make_call(error="e")), lambda v: text if isinstance(v, str) else v
    )
    quoted = "".join(f"%{byte:02x}" for byte in text.encode())
    invocation = {"method": "tools/call", "params": {"name": text, "arguments": {"a": text}}}
    report["problems"] = [text]
    report["outboundCalls"] += [
        make_call(invocation, [[text, text]]),
        make_call({text.replace("\0", ""): [text]}),
        make_call(f"{quoted}={quoted}".encode(), FORM, f"https://a.test/?{quoted}={quoted}"),
        make_call(gzip.compress(text.encode()), [["content-encoding", "gzip"]]),
        make_call(b"\xff" + text.encode()),
    ]
    return report


@pytest.mark.parametrize("view_options", [[], ["--full"], ["--json"], ["--html"]])
def test_report_show_control_characters_are_escaped(view_options):
    text = show_report(make_report_filled_with(INJECTION_TEXT), *view_options)
    assert all(character.isprintable() or character in "\n\t" for character in text)
    if view_options != ["--html"]:
        assert text.count("\n") == show_report(
            make_report_filled_with("plain"), *view_options
        ).count("\n")


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.markup, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.markup.append((tag, attributes))

    def handle_data(self, data):
        self.text += data


def test_report_show_html_markup_in_report_is_escaped():
    page = Page(show_report(make_report_filled_with(INJECTION_TEXT), "--html"))
    assert page.markup == Page(show_report(make_report_filled_with("plain"), "--html")).markup
    assert "<img src=x onerror=a()>&lt;" in page.text


def test_report_show_html_is_ordered_and_self_contained():
    source = show_report(
        make_report(make_call(CHAT, JSON, entry=25), make_call(MCP_REQUEST, JSON)), "--html"
    )
    timeline = Page(source[source.index('<ol id="timeline">') :]).text
    events = ["Looked up", "Connected", "forecast", "Refused a call", "Refused worker"]
    events += ["Validated", "Called worker", "high tide", "Denied udp", "closed the request"]
    assert sorted(events, key=timeline.index) == events
    assert not re.search(r"<script|<link|\b(src|href)=|url\(|@import", source)


def test_report_show_html_diagram_names_every_service_of_worker():
    report = make_report()
    worker = report["attestations"][0]
    report["attestations"] += [
        {**worker, "service": "embed"},
        {**worker, "service": "llm"},
        {**worker, "service": "rank", "node": "f" * 32},
    ]
    report["workerCalls"] *= 3
    source = show_report(report, "--html")
    assert re.findall(r"Validated worker</small><b>(.*?)</b><span>(\d+) call", source) == [
        ("llm, embed", "3"),
        ("rank", "0"),
    ]


MEASURE_SCRIPT = """<script>
const box = query => [...document.querySelectorAll(query)].map(e => e.getBoundingClientRect());
const middle = rectangle => Math.round(rectangle.top + rectangle.height / 2);
document.body.textContent = JSON.stringify({
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  items: box("#picture li").map(middle),
  bars: box("#picture .bar").map(middle),
});
</script>"""


@pytest.mark.slow
@pytest.mark.needs("chromium", "fonts-dejavu-core")
@pytest.mark.parametrize("width", [1200, 500])
def test_report_show_html_in_chromium_runs_no_script_and_fits(tmp_path, width):
    def render(source):
        (page := tmp_path / "page.html").write_text(source)
        command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile"]
        command += [f"--window-size={width},900", "--dump-dom", page.as_uri()]
        return Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)

    hostile = render(show_report(make_report_filled_with(INJECTION_TEXT), "--html"))
    assert "<script>document.title" in hostile.text
    assert not {"script", "img"} & {tag for tag, _ in hostile.markup}

    source = show_report(
        make_report(
            make_call(MCP_REQUEST, JSON), make_call({"k" * 300: "v" * 3000}, tool="t" * 60)
        ),
        "--html",
    )
    assert "Timeline" in render(source + MEASURE_SCRIPT).text, "the page's CSP let a script run"
    without_csp = re.sub(r"<meta http-equiv[^>]*>", "", source)
    layout = json.loads(re.search(r'{"overflow.*}', render(without_csp + MEASURE_SCRIPT).text)[0])
    assert layout["overflow"] == 0 and len(layout["items"]) == 7
    if width > 1000:
        assert layout["bars"] == pytest.approx(layout["items"][-3:], abs=2)


def test_report_show_wrong_field_types_do_not_crash():
    rng = random.Random(1)
    invalid_values = [None, -1, 2**63 - 1, 1.5, "", "=", [], [[]], {}, {"rows": [1]}, True]

    def corrupt(value):
        if rng.random() < 0.08:
            return rng.choice(invalid_values)
        if isinstance(value, dict):
            return {key: corrupt(child) for key, child in value.items()}
        return list(map(corrupt, value)) if isinstance(value, list) else value

    valid_report = make_report(make_call(CHAT, JSON), make_call(b"\xff"))
    for _ in range(30):
        report = {key: corrupt(value) for key, value in valid_report.items()}
        calls = list(map(corrupt, valid_report["outboundCalls"]))
        report |= {"version": 1, "complete": True, "outboundCalls": calls}
        assert "Report" in show_report(report) and "</html>" in show_report(report, "--html")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "line 1: not JSON"),
        (b"[]", "not a relgate report"),
        (b'{"version": 3}', "the report has version 3"),
        (b'{"version": 1,\n"version": 1}', "line 2: not JSON in UTF-8: duplicate"),
        (b'{"body": "' + b"a" * 200_000, "premature end"),
        (b'{"body": "' + b"a" * 200_000 + b'\\x"}', "invalid escape"),
        (b"[" * 100_000, "depth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_report_show_invalid_file_is_refused_with_cause(content, cause):
    for command in ("show", "verify"):
        assert cause in run_report(command, "/dev/stdin", input=content, status=2)


@pytest.mark.parametrize(
    "body", [b"tide\n" * (1 << 21), b"\xff" * (10 << 20)], ids=["text", "bytes"]
)
def test_report_show_long_body_spools_only_displayed_prefix(tmp_path, body):
    def limit_file_size(mebibytes):
        def set_limit():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (mebibytes << 20,) * 2)

        return {"preexec_fn": set_limit}

    (path := tmp_path / "r.json").write_text(json.dumps(make_report(make_call(body))))
    assert "1 report;" in run_report("list", path, **limit_file_size(0))
    assert re.search(
        r"10\.0 MiB, \w+\), which starts", run_report("show", path, **limit_file_size(3))
    )
    assert "File too large" in run_report("show", "--json", path, status=2, **limit_file_size(3))


def test_report_show_html_output_is_private_and_never_replaces_input(tmp_path):
    (path := tmp_path / "r.json").write_text("\ufeff" + json.dumps(make_report()))
    run_report("show", "--html", "-o", tmp_path / "r.html", path)
    assert (tmp_path / "r.html").stat().st_mode & 0o777 == 0o600
    assert "which this command also uses" in run_report(
        "show", "--html", "-o", path, path, status=2
    )


def test_report_list_directory_prints_missing_nack_rate(tmp_path):
    environment = {**os.environ, "XDG_STATE_HOME": str(tmp_path)}
    assert run_report("list", env=environment) == "0 reports; no NACK was due\n"
    (directory := tmp_path / "relgate/reports").mkdir(parents=True)
    for day, (name, state) in enumerate(zip("dc\x1ba", ["nack"] * 3 + ["missing"], strict=True)):
        report = {**make_report(make_call()), "time": f"2027-01-0{day + 1}T00:00:00Z"}
        report["candidates"][1]["state"] = state
        (directory / f"{name}.json").write_text(json.dumps(report))

    *lines, total = run_report("list", env=environment).splitlines()[1:]
    assert [line.rpartition("/")[2] for line in lines] == [
        "d.json",
        "c.json",
        r"\x1b.json",
        "a.json",
    ]
    assert total == "4 reports; 1 of 4 NACKs missing (25.0%)"
    assert json.loads(run_report("list", "--json", directory))["missingNackRate"] == 0.25

    (directory / "cut.json").write_text("{")
    text = run_report("list", directory, status=2)
    assert "cut.json: line 1" in text and total in text

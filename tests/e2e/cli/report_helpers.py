# SPDX-License-Identifier: Apache-2.0
"""Builds unsigned sample reports, and runs relgate report on them."""

import base64
import copy
import json
import re
import subprocess

from harness import reports

ENDPOINT = {"address": "192.0.2.1", "port": 443}
RULE = {"cgroup": "/relgate/front", "protocol": "tcp", "direction": "listen", "port": 7443}
RULES = [{**RULE, "peer": "any"}]
MCP_REQUEST = {
    "jsonrpc": "2.0",
    "id": 3,
    "method": "tools/call",
    "params": {"name": "forecast", "arguments": {"port": "Brest", "days": 2}},
}


def make_node(letter, role, **overrides):
    fields = {"node": letter * 32, "role": role, "rootOfTrust": "software", "debug": False}
    fields |= {"release": "5e" * 32, "firmware": "f1" * 32, "bundle": ""}
    return {**fields, "revision": {"size": 9, "root": "07" * 32}, **overrides}


def make_call(body=b"", headers=(), url="https://api.search.test/v1/q", **overrides):
    """Return an outboundCalls item. A body that is not bytes is encoded as JSON."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        text = {"body": data.decode()}
    except UnicodeDecodeError:
        text = {"bodyBase64": base64.b64encode(data).decode()}
    head = {"tool": "search", "method": "POST", "url": url, "headers": list(headers)}
    outcome = {"status": 200, "sentWhole": True, "framing": "length", "entry": 2}
    return {**head, **outcome, "bodySize": len(data), **text, **overrides}


def make_report(*calls):
    """Return a schema-valid report with these calls and one item in every other list."""
    tools = [{"name": "search", "url": "https://api.search.test/v1/"}]
    policy = {"role": "proxy", "digest": "d1" * 32, "debug": False, "apps": [], "tools": tools}
    worker = make_node("c", "worker", service="llm", policy=policy, infrastructure=RULES, entry=21)
    refused = {"node": "d" * 32, "service": "llm", "reason": "its release is not in the log"}
    refused_call = {"method": "GET", "url": "https://ads.test/p?u=1", "reason": "no tool allows it"}
    report = {
        "version": 2,
        "warnings": [],
        "complete": True,
        "attested": True,
        "allCandidatesAccounted": True,
        "problems": [],
        "request": "9a" * 32,
        "time": "2027-01-04T10:00:00Z",
        "service": "assistant",
        "candidates": [
            make_node("a", "proxy", state="processed"),
            make_node("b", "proxy", state="nack"),
        ],
        "refusedCandidates": [{"node": "e" * 32, **ENDPOINT, "reason": "it is a debug node"}],
        "outboundCalls": list(calls),
        "refusedCalls": [{**refused_call, "count": 1, "entry": 12}],
        "lookups": [{"name": "api.search.test", "entry": 0}],
        "connections": [{"class": "tool", **ENDPOINT, "protocol": "tcp", "entry": 1}],
        "denied": [{**ENDPOINT, "port": 9, "protocol": "udp", "count": 3, "entry": 30}],
        "unlistedDenials": 0,
        "attestations": [{**worker, **ENDPOINT}],
        "refusedWorkers": [{**refused, **ENDPOINT, "count": 1, "entry": 20}],
        "workerCalls": [{"node": "c" * 32, "complete": True, "entry": 23}],
        "policy": policy,
        "infrastructure": RULES,
        "evidence": {"entries": ""},
    }
    return copy.deepcopy(reports.validate(report))


def run_report(*arguments, status=0, **options):
    """Run relgate report, assert its exit status, and return stdout and stderr together."""
    command = ["relgate", "report", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, timeout=120, **options)
    assert result.returncode == status, result.stderr
    return (result.stdout + result.stderr).decode()


def show_report(report, *options):
    return run_report("show", *options, "/dev/stdin", input=json.dumps(report).encode())


def show_call_details(tool_call, *options):
    """Return the detail lines that report show prints under the "Tool call" line."""
    lines = re.search(
        r"^Tool call.*\n((?: .*\n)*)", show_report(make_report(tool_call), *options), re.M
    )[1]
    return [line[14:] for line in lines.splitlines()]


def compress_zstd(data):
    return subprocess.check_output(["zstd", "-qc"], input=data)


def encode_websocket_frame(first_byte, payload):
    """Return a masked WebSocket frame. first_byte holds the flags and the opcode."""
    masked = bytes(byte ^ b"mask"[i % 4] for i, byte in enumerate(payload))
    return bytes([first_byte, 0x80 | len(payload)]) + b"mask" + masked

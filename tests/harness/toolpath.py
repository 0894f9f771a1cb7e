# SPDX-License-Identifier: Apache-2.0
"""Helpers for tests of tool calls: policies, apps, and a report's calls rebuilt as bytes."""

import base64
import inspect
import json
import textwrap
from collections.abc import Callable
from typing import Any

from . import network
from .in_guest import toolapp

SECRETS = "/etc/relgate/secrets"


def make_policy(**tools: str | dict) -> str:
    """Return a proxy policy. Each tool is a URL or a dict of policy keys.

    A tool's addresses default to that of the mocks; a key whose value is None is omitted.
    """
    policy_tools = {}
    for name, tool in tools.items():
        keys = {
            "addresses": [network.OUTSIDE],
            **({"url": tool} if isinstance(tool, str) else tool),
        }
        policy_tools[name] = {key: value for key, value in keys.items() if value is not None}
    return json.dumps({"role": "proxy", "tools": policy_tools, "resolvers": [network.OUTSIDE]})


def make_app_command(app: Callable, *arguments: Any) -> list[str]:
    """Return a command that calls app(*arguments), with in_guest/toolapp.py's names in scope.

    Only app's source is sent, so app must import anything else itself.
    """
    parts = [inspect.getsource(toolapp), textwrap.dedent(inspect.getsource(app))]
    code = "\n".join([*parts, f"{app.__name__}(*{arguments!r})"])
    return ["/usr/bin/python3", "-Iuc", code]


def run_app(guest: Any, app: Callable, *arguments: Any) -> dict[str, Any]:
    """Run app as one request, assert that it succeeds, and return the complete report."""
    result, report = guest.run_request(make_app_command(app, *arguments), check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert report["complete"], report["problems"]
    return report


def get_body(call: dict) -> bytes:
    return base64.b64decode(call["bodyBase64"]) if "bodyBase64" in call else call["body"].encode()


def decode_fields(pairs: list) -> list[tuple[bytes, bytes]]:
    return [(p[0].encode(), base64.b64decode(p[2]) if p[2:] else p[1].encode()) for p in pairs]


def get_target(call: dict) -> bytes:
    return b"/" + call["url"].split("/", 3)[3].encode()


def rebuild_http1(call: dict) -> bytes:
    """Return the bytes that the tool received over HTTP/1.1, by the manual's rules."""

    def encode_fields(fields: list[tuple[bytes, bytes]]) -> bytes:
        return b"".join(b"%s: %s\r\n" % field for field in fields) + b"\r\n"

    framing = {
        "none": [],
        "length": [(b"content-length", b"%d" % call.get("contentLength", 0))],
        "chunked": [(b"transfer-encoding", b"chunked")],
        "websocket": [(b"connection", b"upgrade"), (b"upgrade", b"websocket")],
    }
    sent = b"%s %s HTTP/1.1\r\n" % (call["method"].encode(), get_target(call))
    sent += encode_fields(decode_fields(call["headers"]) + framing[call["framing"]])
    body = get_body(call)
    if call["framing"] != "chunked":
        return sent + body
    for size in call["chunks"]:
        sent, body = sent + b"%x\r\n%s\r\n" % (size, body[:size]), body[size:]
    return sent + b"0\r\n" + encode_fields(decode_fields(call.get("trailers", [])))


def rebuild_http2(call: dict) -> tuple[list, bytes, list]:
    """Return the fields, body and trailers that the tool received over HTTP/2."""
    (_, host), *headers = decode_fields(call["headers"])
    fields = [(b":method", call["method"].encode())]
    fields += [(b":scheme", call["url"].partition(":")[0].encode())]
    fields += [(b":authority", host), (b":path", get_target(call)), *headers]
    if call["framing"] == "length":
        fields.append((b"content-length", b"%d" % call["contentLength"]))
    return [*fields, (b"te", b"trailers")], get_body(call), decode_fields(call.get("trailers", []))

# SPDX-License-Identifier: Apache-2.0
"""The /v1/log/ endpoint of a gateway, for mocks that replace relgate-gateway."""

import json
import re
import urllib.error
import urllib.request

import cbor2

from . import mocks

TIMEOUT_SECONDS = 60


def get_log_path(call: mocks.Call) -> str | None:
    """Return the requested path below the log's prefix, or None for any other request."""
    match = re.fullmatch(r"/v1/log/[0-9a-f]{64}/(.+)", call.target)
    return match[1] if match else None


def relay_log_file(call: mocks.Call, bundle: bytes) -> None:
    """Reply to call with a file from the log that the policy in bundle names."""
    log_url = json.loads(cbor2.loads(bundle)[1][3])["log"]
    try:
        with urllib.request.urlopen(log_url + get_log_path(call), None, TIMEOUT_SECONDS) as file:
            call.reply(file.read())
    except urllib.error.HTTPError as error:
        call.reply(status=error.code)

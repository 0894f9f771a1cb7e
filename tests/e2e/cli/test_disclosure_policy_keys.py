# SPDX-License-Identifier: Apache-2.0
"""Every policy key is in the report, or is listed here with the reason why it need not be.

The keys come from the parser's own error messages, so a new one fails until it has an example
in make_policies() or a reason in CANNOT_REDIRECT_DATA.
"""

import copy
import json
import re
import ssl
import subprocess

from harness import attested, commands, fake_node

CANNOT_REDIRECT_DATA = {
    "version": "It selects the syntax.",
    "trust": "A device refuses a node whose trust file is weaker than its own, and validates "
    "each worker and member again.",
    "apps.*.command": "The program runs in a sandbox whose every egress path is recorded, and the "
    "release covers it.",
    "apps.*.env": "As for the command. A proxy variable can name only the sandbox's loopback.",
    "apps.*.prewarm": "A waiting sandbox has seen no request, and then serves one.",
    "apps.*.limits": "A limit only ends a request.",
}
# Maps whose keys the policy's author chooses.
NAMED_MAPS = {"apps", "tools"}
PRIVATE_ROOT = attested.Issuer("private").pem
# The expected report text for each key whose value is not reported verbatim.
REPORTED_AS = {
    "tools.*.ca": attested.sha256(ssl.PEM_cert_to_DER_cert(PRIVATE_ROOT)).hex(),
    "apps.*.backend": '"isolation": "shared"',
    "infrastructure.service": '"port": 22,',
}


def make_policies(operator):
    """Each value is distinctive, so that finding it in a report means that its key is reported."""
    key = operator.directory / "operator.key"
    operator_key = subprocess.check_output(["relgate", "node", "key", "admin", key], text=True)
    tool = {
        "url": "https://api.search.test/v7/",
        "methods": ["PATCH"],
        "addresses": ["198.51.100.0/24"],
        "ca": PRIVATE_ROOT,
        "credential": {"header": "x-api-token", "secret": "token-secret"},
        "certificate": {"secret": "certificate-secret"},
        "dataset": "places-dataset",
    }
    other_tool = {"url": "https://b.test/", "credential": {"query": "apikey", "secret": "second"}}
    proxy = {
        "role": "proxy",
        "apps": {"llm": {"command": ["cat"], "tools": ["search"], "workers": ["embedder"]}},
        "tools": {"search": tool, "other": other_tool},
        "resolvers": ["192.0.2.53"],
        "infrastructure": [
            {"unit": "backup.service", "to": "192.0.2.73", "tcp": 18730},
            {"cgroup": "/syslog", "to": "192.0.2.74", "udp": 15140},
            {"cgroup": "/probe", "to": "192.0.2.75", "protocol": "icmp"},
            {"unit": "snmpd.service", "listen": 16100, "from": "192.0.2.76", "protocol": "udp"},
            {"service": "ssh", "from": "192.0.2.77"},
        ],
        "listen": 17443,
        "log": "http://192.0.2.80/log/",
        "gateways": ["http://192.0.2.81:8000/"],
        "releases": [operator.create_node().software],
        "operators": [operator_key.strip()],
        "metrics": 19464,
    }
    model = {"path": "/models/chat.gguf", "sha256": "ab" * 32}
    worker = {
        "role": "worker",
        "apps": {"llm": {"backend": ["cat"], "devices": ["/dev/nvidia7"], "model": model}},
        "ensemble": {"members": ["192.0.2.91", "192.0.2.92"], "port": 19000},
        "log": "http://192.0.2.80/log/",
        "trust": operator.make_trust("software-tpm"),
    }
    return proxy, worker


def walk_policy(value, path=""):
    """Yield each (path, value). Paths omit list indices; keys of NAMED_MAPS become "*"."""
    if path in CANNOT_REDIRECT_DATA:
        return
    yield path, value
    if isinstance(value, dict):
        for key, child in value.items():
            yield from walk_policy(child, join_path(path, "*" if path in NAMED_MAPS else key))
    elif isinstance(value, list):
        for child in value:
            yield from walk_policy(child, path)


def join_path(path, key):
    return f"{path}.{key}" if path else key


def list_parser_keys(operator, policy):
    """Yield the key paths that the parser lists when each map in policy gets an unknown key."""
    policy = copy.deepcopy(policy)
    for path, value in list(walk_policy(policy)):
        if isinstance(value, dict) and path not in NAMED_MAPS:
            value["x"] = 1
            check = ["relgatectl", "policy", "check", operator.save_file(policy)]
            error = subprocess.run(check, capture_output=True, text=True).stderr
            del value["x"]
            keys = re.split(", | or ", error.split("unknown key 'x': expected ")[1].strip())
            yield from (join_path(path, key) for key in keys)


def get_report_text(operator, policy):
    """Return a report as JSON, without the evidence and bundle, which hold the whole policy."""
    accepted = "proxy", "software-tpm", "debug", "dataset", "shared-backend"
    operator.trust_file = operator.save_file(operator.make_trust(*accepted))
    with (
        fake_node.FakeNode(operator.create_node(policy)) as node,
        commands.run_gateway(node) as gateway,
    ):
        report = commands.Device(operator, gateway.url).request("http://llm/").report
    del report["evidence"], report["candidates"][0]["bundle"]
    return json.dumps(report)


def test_disclosure_policy_keys_are_reported_or_exempt(operator):
    known_keys, reported_keys = set(), set()
    for policy in make_policies(operator):
        known_keys.update(list_parser_keys(operator, policy))
        text = get_report_text(operator, policy)
        for path, value in walk_policy(policy):
            if not isinstance(value, dict | list):
                assert str(REPORTED_AS.get(path, value)) in text, f"the report omits {path}"
            reported_keys.add(path)
    assert known_keys - reported_keys == set(CANNOT_REDIRECT_DATA)

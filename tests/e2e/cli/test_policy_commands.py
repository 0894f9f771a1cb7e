# SPDX-License-Identifier: Apache-2.0
"""relgatectl's offline commands, and the manual's example policies."""

import base64
import hashlib
import json
import re
import subprocess

import pytest
import yaml

from harness import host, tlog

POLICY = """\
role: proxy
tools:
  search:
    url: https://api.search.test/v1/
    methods: [GET, POST]
  docs:
    url: http://*.docs.test:8080/
    addresses: [192.0.2.0/24]
  literal:
    url: http://192.0.2.9/
infrastructure:
  - service: dhcp
apps:
  assistant:
    tools: [search]
    command:
      - python3
      - -c
      - |
        print("marée")
"""
PARSED = yaml.safe_load(POLICY)
EQUIVALENT_TEXTS = {
    "crlf": POLICY.replace("\n", "\r\n").encode(),
    "byte-order mark": POLICY.encode("utf-8-sig"),
    "utf-16": POLICY.encode("utf-16"),
    "no final newline": POLICY.rstrip().encode(),
    "no final newline in utf-16": POLICY.rstrip().encode("utf-16"),
    "no final newline in big-endian utf-16": ("\ufeff" + POLICY.rstrip()).encode("utf-16-be"),
    "cr": POLICY.replace("\n", "\r").encode(),
    "mixed line ends": POLICY.replace("\n", "\r\n", 5).encode(),
    "trailing spaces and blank lines": (POLICY.replace("\n", "  \n", 9) + "\n\n").encode(),
    "comments": ("# é\n---\n" + POLICY.replace("\n", "  # note\n", 18)).encode(),
    "block style, sorted": yaml.dump(PARSED, default_flow_style=False).encode(),
    "flow style, quoted": json.dumps(PARSED).encode(),
    "capitals": re.sub("proxy|dhcp|https://api", lambda m: m[0].upper(), POLICY).encode(),
}


@pytest.fixture
def run_policy(tmp_path):
    def run(command, *arguments, text=POLICY):
        path = tmp_path / "policy.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        argv = ["relgatectl", "policy", command, path, *arguments]
        return subprocess.run(argv, capture_output=True, text=True)

    return run


def test_policy_check_digest_is_hash_of_canonical_form(run_policy):
    digest = hashlib.sha256(run_policy("check", "--canonical").stdout.encode()).hexdigest()
    assert run_policy("check").stdout == f"{digest}\n"
    assert json.loads(run_policy("check", "--json").stdout)["digest"] == digest
    assert digest not in run_policy("check", text=POLICY.replace("/v1/", "/v2/")).stdout


@pytest.mark.parametrize("variant", EQUIVALENT_TEXTS)
def test_policy_check_equivalent_text_keeps_digest(run_policy, variant):
    result = run_policy("check", text=EQUIVALENT_TEXTS[variant])
    assert (result.returncode, result.stdout) == (0, run_policy("check").stdout)


def test_policy_check_error_has_line_number_and_escapes_controls(run_policy):
    result = run_policy("check", text='role: proxy\n"\\e[2Jtools": {}\n')
    assert (result.returncode, result.stdout) == (2, "")
    assert "policy.yaml: line 2: unknown key '\\x1b[2Jtools'" in result.stderr


def test_policy_check_swapped_log_and_witness_keys_are_refused(run_policy, tmp_path):
    log, witness = tlog.Log(tmp_path / "log").vkey, tlog.Witness(tmp_path / "witness").vkey

    def check(key, witness_key):
        trust = f"trust:\n  version: 1\n  log:\n    key: {key}\n    witnesses: [{witness_key}]\n"
        return run_policy("check", text="role: proxy\n" + trust)

    assert check(log, witness).returncode == 0
    for result, cause in (
        (check(witness, log), "line 5: trust.log.key: .* is a witness's key, not a log's"),
        (check(log, log), "line 6: trust.log.witnesses.*: .* is a log's key, not a witness's"),
    ):
        assert result.returncode == 2 and re.search(cause, result.stderr)


def test_policy_check_listening_rule_warns_of_debug_node(run_policy):
    assert not run_policy("check").stderr
    assert "debug node" in run_policy("check", text=POLICY.replace("dhcp", "ssh")).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "expected_message"),
    [
        ("https://API.search.test./v1/q?x=1", 0, "tool 'search'"),
        ("http://a.docs.test:8080/", 0, "192.0.2.0/24"),
        ("http://docs.test:8080/", 1, "url: http://docs.test:8080/"),
        ("https://api.search.test/v12", 1, "only paths under /v1/"),
        ("https://api.search.test/v1/../admin", 1, "'..'"),
        ("http://192.0.2.9/", 1, "'addresses'"),
        ("--method DELETE https://api.search.test/v1/", 1, "'methods'"),
        ("--app assistant https://api.search.test/v1/", 0, "tool 'search'"),
        ("--app assistant http://a.docs.test:8080/", 1, "the app's 'tools'"),
        ("--app nobody https://api.search.test/v1/", 2, "no app"),
        ("api.search.test", 2, "must start with"),
    ],
)
def test_policy_explain_url_prints_verdict_and_reason(
    run_policy, arguments, status, expected_message
):
    result = run_policy("explain", *arguments.split())
    assert result.returncode == status
    assert expected_message in (result.stderr if status == 2 else result.stdout)
    if status != 2:
        explanation = json.loads(run_policy("explain", "--json", *arguments.split()).stdout)
        assert explanation["allowed"] == (status == 0)


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("policy.rst", "x: 1"),
        ("policy.rst", "apps: {a: {x: 1}}"),
        ("policy.rst", "apps: {a: {command: [a], limits: {x: 1}}}"),
        ("policy.rst", "tools: {t: {x: 1}}"),
        ("policy.rst", "infrastructure: [{x: 1}]"),
        ("policy.rst", "infrastructure: [{service: x}]"),
        ("trust.rst", "trust: {x: 1}"),
        ("trust.rst", "trust: {version: 1, log: {x: 1}}"),
    ],
)
def test_policy_parser_keys_are_all_in_manual(run_policy, page, text):
    manual = (host.ROOT / "Documentation" / page).read_text()
    known_keys = run_policy("check", text=f"role: proxy\n{text}").stderr.split("'x': expected ")[1]
    for key in re.split(", | or ", known_keys.strip()):
        assert re.search(rf"\b{key}(``|: )", manual), key


def make_verifier_key(name, kind, fill):
    typed = bytes([kind]) + bytes([fill]) * 32
    key_id = hashlib.sha256(f"{name}\n".encode() + typed).hexdigest()[:8]
    return f"{name}+{key_id}+{base64.b64encode(typed).decode()}"


@pytest.fixture
def trust_checker(run_policy, authority):
    """Returns (check, witness keys). check() runs policy check with overridden trust keys."""
    witnesses = [make_verifier_key("one.test", 4, 1), make_verifier_key("two.test", 4, 2)]
    log = {"key": make_verifier_key("log.test", 1, 3), "witnesses": witnesses}
    defaults = {"version": 1, "authorities": [authority.pem], "accept": ["debug", "proxy"]}

    def check(log_keys=(), **keys):
        trust = {**defaults, "log": {**log, **dict(log_keys)}, **keys}
        return run_policy("check", text=yaml.dump({"role": "proxy", "trust": trust}))

    return check, witnesses


def test_policy_check_equivalent_trust_keeps_digest(trust_checker, authority):
    check, witnesses = trust_checker
    digest = check().stdout
    assert digest and check({"quorum": 1}).stdout not in ("", digest)
    assert check({"witnesses": witnesses[::-1], "quorum": 2}).stdout == digest
    assert check(accept=["Proxy", "DEBUG"]).stdout == digest
    assert (
        check(authorities=["Our root\r\n" + authority.pem.replace("\n", "\r\n")]).stdout == digest
    )


def test_policy_check_invalid_trust_names_key(trust_checker, authority):
    check, witnesses = trust_checker
    for result, expected_message in [
        (check({"quorum": 3}), "log.quorum: expected a whole number from 0 to 2"),
        (
            check({"key": "x" + make_verifier_key("log.test", 1, 3)}),
            "log.key: the key's ID does not match",
        ),
        (check({"witnesses": [witnesses[0], make_verifier_key("b.test", 4, 1)]}), "the same key"),
        (check(authorities=[authority.pem[:-40]]), "authorities: not a whole PEM"),
        (check(accept=["anything"]), "accept: unknown value"),
    ]:
        assert result.returncode == 2 and re.search(
            rf"line \d+: trust\..*{expected_message}", result.stderr
        )


def test_policy_digest_ignores_openssl_configuration(run_policy, tmp_path, monkeypatch):
    expected_output = run_policy("check").stdout
    assert expected_output
    # No loaded provider has this property, so loading the file would make every digest fail.
    config_path = tmp_path / "openssl.cnf"
    config_path.write_text(
        "openssl_conf = init\n[init]\nalg_section = algorithms\n"
        "[algorithms]\ndefault_properties = provider=missing\n"
    )
    monkeypatch.setenv("OPENSSL_CONF", str(config_path))
    assert run_policy("check").stdout == expected_output

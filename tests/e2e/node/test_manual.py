# SPDX-License-Identifier: Apache-2.0
"""The manual's examples are valid, and its single-machine commands work as written."""

import ast
import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from harness import host, manual, network
from harness.commands import run_command
from harness.manual import find_block, handle_example_call, run_commands
from harness.operator_setup import make_signer

NOT_RUN = {
    ("README", "tools/demo"): "test_fleet.py runs the demo, and the other command runs this test",
    ("testing", "tests/run --all"): "these commands run this test",
    ("models", "tools/demo"): "it downloads a model, and takes many minutes under emulation",
    ("models", "sha256sum"): "test_image.py finds it in the page, and runs it",
    ("installing", "mokutil"): "it needs firmware with Secure Boot, and someone at its console",
}
POLICIES = {str(block): block.text for block in manual.list_blocks("yaml")} | {
    str(path.relative_to(manual.MANUAL)): path.read_text() for path in manual.MANUAL.rglob("*.yaml")
}


def list_tested_blocks():
    for path in Path(__file__).parents[1].rglob("test_*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(
                    ast.Name("find_block"), [ast.Constant(page), ast.Constant(substring)]
                ):
                    yield find_block(page, substring)


def test_manual_shell_blocks_are_all_run_or_exempt():
    tested, exempt = set(list_tested_blocks()), {find_block(*key) for key in NOT_RUN}
    assert not tested & exempt
    assert not [str(block) for block in manual.list_blocks("sh") if block not in tested | exempt]
    assert not [
        str(block) for block in manual.list_blocks() if block.language in ("bash", "console")
    ]


@pytest.fixture(scope="module")
def complete_example(tmp_path_factory):
    """Return a function that expands an example's "..." and adds the keys that it omits."""
    directory = tmp_path_factory.mktemp("keys")
    certificate = make_signer(directory / "root")[0].read_text()

    def make_key(match):
        name, file = match["name"], directory / match["name"]
        if match["witness"]:
            return run_command("relgate-log", "witness", "--key", file, "--name", name).strip()
        return run_command("relgate", "node", "key", name, file).strip()

    def expand_ellipses(text):
        text = re.sub(r"(?P<name>[\w.-]+)\+\w{8}\+(?:A|(?P<witness>B))\w+\.\.\.", make_key, text)
        text = re.sub(r"software:(\w+)\.\.\.", lambda m: f"software:{m[1]:0<64}", text)
        shortened = r"( +)-+BEGIN CERTIFICATE-+\n +\.\.\.\n.*\n"
        return re.sub(shortened, lambda m: textwrap.indent(certificate, m[1]), text)

    trust = "trust:\n" + textwrap.indent(
        expand_ellipses(find_block("trust", "vendors:").text), "  "
    )
    defaults = {
        "role": "role: proxy\n",
        "tools": "tools: {search: {url: 'http://s.test/'}, weather: {url: 'http://w.test/'}}\n",
        "apps": "apps: {app: {command: [cat]}}\n",
        "log": "log: http://192.0.2.1/\n",
        "gateways": "gateways: [http://192.0.2.1/]\n",
        "trust": trust,
    }

    def add_missing_keys(text):
        text = re.sub(r"^trust: \.\.\..*\n", lambda _: trust, expand_ellipses(text), flags=re.M)
        keys = re.findall(r"^(\w+):", text, re.M)
        if "vendors" in keys:
            text, keys = "trust:\n" + textwrap.indent(text, "  "), ["trust"]
        missing = [] if "role" in keys else [name for name in defaults if name not in keys]
        return text + "".join(defaults[name] for name in missing)

    return add_missing_keys


@pytest.mark.parametrize("name", POLICIES)
def test_manual_policy_and_trust_examples_are_valid(name, complete_example, tmp_path):
    (tmp_path / "policy.yaml").write_text(complete_example(POLICIES[name]))
    digest = run_command("relgatectl", "policy", "check", tmp_path / "policy.yaml")
    assert re.fullmatch(r"[0-9a-f]{64}\n", digest)


def test_manual_cited_tests_exist():
    text = "".join(page.read_text() for page in manual.MANUAL.rglob("*.rst"))
    files = {path.name: path for path in (host.ROOT / "tests").rglob("*test*.[cp]*")}
    cited = set(re.findall(r"\b(test_\w+\.py|\w+_test\.c)\b", text))
    assert cited and not cited - set(files)
    tests = " ".join(
        f"{path.name} {path.read_text()}" for path in Path(__file__).parents[1].rglob("*.py")
    )
    for substring in re.findall(r"tests/run[^`\n]* -k (\w+)", text):
        assert re.search(rf"test_\w*{substring.removeprefix('test_')}", tests), substring


@pytest.fixture
def server(guest, dns, authority):
    """A guest whose system trust store has the mock CA. It is discarded after the test."""
    guest.needs_reboot = True
    guest.write("/etc/ssl/certs/ca-certificates.crt", authority.pem)
    guest.write("/srv/work/agent.py", manual.AGENT)
    return guest


def test_manual_quick_start_records_call(server, serve, authority):
    tool = serve(443, tls=authority.make_tls_context("api.search.test"))
    server.write("/srv/work/policy.yaml", find_block("README", "role: proxy").text)
    output = run_commands(server, find_block("README", "relgatectl up").text)
    assert [call.body for call in tool.calls] == [b"high tide"]
    assert "search: POST https://api.search.test/v1/q -> 200" in output


@pytest.mark.slow
def test_manual_observe_learn_enforce_steps_succeed(server, serve, authority):
    tool = serve(443, tls=authority.make_tls_context("api.search.test"))
    server.write("/srv/work/policy.yaml", "role: proxy\n")
    interrupted = {"relgatectl monitor": "timeout 3 relgatectl monitor || [ $? = 124 ]"}
    run_commands(server, find_block("operating", "up --observe").substitute(interrupted))
    run_commands(server, find_block("operating", "policy learn").text)
    audit = run_commands(server, find_block("operating", "relgate-audit").text)
    assert "State enforce" in audit and "FAILED" not in audit
    run_commands(server, "relgatectl run -- python3 agent.py")
    assert len(tool.calls) == 2


@pytest.mark.slow
@pytest.mark.needs(fetch=["clients"])
def test_manual_example_agent_steps_succeed(server, serve, authority):
    hosts = authority.make_tls_context("api.model.test", "api.search.test", "weather.test")
    tools = serve(443, handle_example_call, hosts)
    # The guest cannot reach PyPI, so a .pth file points pip at the cached packages.
    [packages] = host.fetch_cached("clients").glob("lib/*/site-packages")
    server.run(["chmod", "o+x", *packages.parents])
    site_packages = packages.relative_to(host.fetch_cached("clients"))
    link = f"echo {packages} >/opt/agent/{site_packages}/cache.pth"
    offline = {"/opt/agent/bin/pip install": f"{link}; /opt/agent/bin/pip install --no-index"}
    run_commands(server, f"cd {host.ROOT}\n" + find_block("agents", "-m venv").substitute(offline))
    policy = server.read("/opt/agent/policy.yaml").decode()
    with_addresses = f"    addresses: [{network.OUTSIDE}]\n    url:"
    server.write("/opt/agent/policy.yaml", policy.replace("    url:", with_addresses))

    run_commands(server, find_block("agents", "umask 077").text, stdin="Bearer sesame-sesame\n")
    output = run_commands(server, find_block("agents", "relgatectl run").text)
    assert output.startswith("noon and fair\n") and "function forecast" in output
    assert tools.calls[0].get_header("Authorization") == "Bearer sesame-sesame"


@pytest.mark.slow
def test_manual_vm_script_example_succeeds(no_guest, tmp_path):
    commands = find_block("testing", "tests/vm").substitute({"/tmp/try.sh": tmp_path / "try.sh"})
    output = subprocess.check_output(["bash", "-ec", commands], cwd=host.ROOT, text=True)
    assert output.split() == ["state", "off"]

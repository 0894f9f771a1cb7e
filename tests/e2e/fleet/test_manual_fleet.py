# SPDX-License-Identifier: Apache-2.0
"""The manual's fleet guides for operators, users and researchers, run as written.

Each step that a later one builds on is a module-scoped fixture, so a test that is selected alone
runs the steps that it needs.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess

import pytest

from harness import debian, fleet, host, machine, network
from harness.fleet import ASSISTANT, GATEWAY, PING
from harness.manual import find_block
from harness.node import Node
from harness.operator_setup import open_tcti

ROOT_DIRECTORY = debian.DISKS / "manual"
WEB_URL = f"http://{network.OUTSIDE}:8001"
EXAMPLE_RELEASE = "software:5d41c0..."
MODEL = """\
import http.server, os, sys
class Model(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + open(sys.argv[1] + "/words", "rb").read())
http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Model).serve_forever()
"""


def make_root():
    """Run mmdebstrap, the only command in the guides that needs the network."""
    ROOT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    line = find_block("fleet", "mmdebstrap").substitute(
        {"mmdebstrap": shlex.join(debian.get_mmdebstrap_command())}
    )
    subprocess.run(line.splitlines()[0], shell=True, cwd=ROOT_DIRECTORY, check=True)


pytestmark = [pytest.mark.slow, pytest.mark.needs(*debian.TOOLS, prepare=make_root)]


class ManualShell(contextlib.ExitStack):
    """A shell in the fleet's directory that maps the guides' hosts and paths to the test's."""

    def __init__(self, nodes):
        super().__init__()
        self.nodes, self.directory = nodes, nodes.directory
        self.variables = {"RELGATE_TRUST": str(nodes.operator_setup.trust_file)}
        self.variables["XDG_STATE_HOME"] = str(self.directory / "state")
        self.substitutions = {
            "/srv/log": str(nodes.operator_setup.log),
            "/var/lib/witness": str(self.directory / "witness-state"),
            "https://log.example.com/": f"{WEB_URL}/",
            "https://example.com/": f"{WEB_URL}/files/",
            "witness.example.org:": f"{network.OUTSIDE}:",
            "https://gateway.example": GATEWAY,
        }

    def substitute_examples(self, text):
        for example, actual in self.substitutions.items():
            text = text.replace(example, actual)
        return text

    def _spawn(self, commands, **options):
        # relgate-image looks itself up in /proc, which must be that of spawn()'s namespace.
        command = [
            "unshare",
            "--mount-proc",
            "bash",
            "-eo",
            "pipefail",
            "-c",
            self.substitute_examples(commands),
        ]
        return host.spawn(command, cwd=self.directory, env=os.environ | self.variables, **options)

    def run(self, commands):
        with self._spawn(commands, stdout=subprocess.PIPE, text=True) as process:
            output = process.communicate(timeout=900)[0]
        assert process.returncode == 0, commands + output
        return output

    def start_server(self, commands, port):
        self.enter_context(self._spawn(commands, stdout=subprocess.DEVNULL))
        listening = ["ss", "-Htln", f"sport = {port}"]
        host.wait_for(lambda: subprocess.check_output(listening), f"port {port}")

    def write(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(text)


@pytest.fixture(scope="module")
def shell(no_guest):
    with fleet.start(host.BUILD / "e2e/manual") as nodes, ManualShell(nodes) as shell:
        # Delete the harness's log, witness key and authority. Its web server keeps running.
        shell.run("find /srv/log -mindepth 1 -delete; rm log.key witness.key authority.*")
        yield shell


@pytest.fixture(scope="module")
def enrolled_nodes(shell):
    """Create the log, witness and authority, and enrol the proxy's and the worker's TPMs."""
    operator_setup = shell.nodes.operator_setup
    operator_setup.vkey = shell.run(find_block("fleet", "openssl req").text).strip()
    shell.variables["LOG_VKEY"] = operator_setup.vkey
    shell.start_server(find_block("fleet", "relgate-log witness").text, 7380)
    witness = shell.run("relgate-log witness --key witness.key --name witness.example.org").strip()
    shell.variables["WITNESS_VKEY"], operator_setup.witnesses = witness, [witness]
    shell.run(find_block("fleet", "--witness").text)
    assert "witness.example.org" in (operator_setup.log / "checkpoint").read_text()

    shell.nodes.add_node("proxy")
    tpm = operator_setup.vendor.manufacture(shell.directory / "tpm-worker")
    shutil.copy(operator_setup.vendor.intermediate, shell.directory / "intermediates.pem")
    with open_tcti(tpm) as name:
        without_ssh = {"ssh root@192.0.2.11 tpm2_send": f"tpm2_send --tcti {name}"}
        shell.run(find_block("fleet", "relgate-image enrol").substitute(without_ssh))
    worker = shell.nodes.nodes["worker"] = Node("worker", 1, "", tpm, shell.nodes.logs)
    shell.callback(worker.stop)


def test_manual_log_witness_and_enrolment_steps_log_identities(shell, enrolled_nodes):
    assert shell.run("relgate-log list /srv/log").count("identity:") == 2


@pytest.fixture(scope="module")
def booted_worker(shell, enrolled_nodes):
    """Build, publish and boot the worker's image. Return the inspection of its bundle."""
    kernel, worker = host.fetch_cached("6.12"), shell.nodes.nodes["worker"]
    shell.write("worker.yaml", find_block("fleet", "role: worker").text)
    shell.write("app/opt/llm/serve.py", MODEL)
    shell.write("weights/words", "At noon.\n")
    (shell.directory / "root.tar").symlink_to(ROOT_DIRECTORY / "root.tar")
    shutil.copy(machine.Machine().relgate_ko, shell.directory)
    cached = {
        "/boot/vmlinuz-$RELEASE": kernel / "vmlinuz",
        "/lib/modules/$RELEASE": kernel / "modules",
    }
    shell.run(find_block("fleet", "mmdebstrap").substitute(cached).partition("\n")[2])

    worker.boot(shell.directory / "worker.img")
    worker.wait_for_bundle()
    shell.run(find_block("fleet", "firmware:node.bundle").text)
    inspection = shell.nodes.wait_for_proofs(worker)
    shell.run(f"echo {worker.address} >>nodes")
    return inspection


def test_manual_image_steps_boot_valid_worker(booted_worker):
    assert booted_worker["valid"]


@pytest.fixture(scope="module")
def booted_proxy(shell, booted_worker):
    """Boot a proxy, push its secret, and wait until it has validated the worker."""
    nodes, proxy = shell.nodes, shell.nodes.nodes["proxy"]
    policy = nodes.make_proxy_policy()
    policy["operators"] = [shell.run(find_block("sealed-nodes", "node key").text).strip()]
    policy["tools"]["search"]["credential"] = {"header": "X-Key", "secret": "search-key"}
    image = nodes.build_proxy(policy=policy)
    nodes.operator_setup.publish(image.release)
    proxy.boot(image.disk)
    proxy.wait_for_bundle()
    nodes.wait_for_proofs(proxy)

    shell.write("key.txt", "sesame-sesame\n")
    shell.run(find_block("sealed-nodes", "node secret").text)
    nodes.retry_request_until(
        b"", lambda result: result.report.get("attestations"), "the worker", PING
    )


def test_manual_pushed_secret_reaches_tool(shell, booted_proxy):
    nodes = shell.nodes
    assert nodes.query_assistant(b"High tide?").body == b"At noon.\n"
    assert nodes.tool.calls[-1].get_header("X-Key") == "sesame-sesame"


@pytest.fixture(scope="module")
def request_output(shell, booted_proxy):
    """Send the user's request, which writes report.json. Return the commands' output."""
    request_commands = find_block("relgate-request.1", "relgate request").substitute(
        {"http://assistant/ask": ASSISTANT}
    )
    return shell.run(request_commands)


def test_manual_user_steps_return_response_and_report(shell, request_output):
    assert request_output.startswith("At noon.\n")
    assert "validated for llm" in shell.run(find_block("report", "report show").text)
    assert "https://search.test/v1/query" in (shell.directory / "report.html").read_text()
    assert shell.run(find_block("report", "jq -r").text) == "POST https://search.test/v1/query\n"
    assert json.loads((shell.directory / "body").read_text()) == {"q": "tides"}

    retry_options = "--retry 30 --retry-delay 1 --retry-connrefused"
    client = f"curl -sf {retry_options} -d tides ${{OPENAI_BASE_URL%/v1}}/cgi-bin/query"
    chat = {"python3 chat.py": f"sh -c {shlex.quote(client)}"}
    served = shell.run(find_block("relgate-serve.1", "relgate serve").substitute(chat) + "kill $!")
    assert "At noon.\n" in served and "complete" in served


@pytest.fixture(scope="module")
def renewal_output(shell, booted_worker):
    """Serve the log and the image, and renew the release. Return the last commands' output."""
    locations = shell.substitute_examples(find_block("transparency", "location /tile/").text)
    server = f"listen 8001; {locations} location /files/ {{ alias {shell.directory}/; }}"
    settings = "user root; daemon off; pid nginx.pid; error_log stderr; events {}"
    shell.write("nginx.conf", f"{settings} http {{ access_log off; server {{ {server} }} }}")
    shell.start_server("nginx -p . -c nginx.conf", 8001)

    shell.run("chmod 644 worker.img")
    shell.run(find_block("transparency", "relgate-image measure").text)
    release = shell.run("relgate-image measure worker.img").strip()
    shell.substitutions[EXAMPLE_RELEASE] = release
    return shell.run(find_block("transparency", "--expiring").text)


def test_manual_log_steps_serve_and_renew_release(shell, renewal_output):
    assert shell.substitutions[EXAMPLE_RELEASE] in renewal_output


def test_manual_researcher_steps_link_report_to_image(shell, request_output, renewal_output):
    checks = shell.run(find_block("researcher", "--worker-of").text)
    assert shell.substitutions[EXAMPLE_RELEASE].removeprefix("software:") in checks
    assert "the artifact gives this release" in shell.run(
        find_block("researcher", "log verify").text
    )

    interrupted = {"relgate-log monitor": "timeout 5 relgate-log monitor"}
    monitor_commands = (
        find_block("researcher", "log monitor").substitute(interrupted).strip() + " || [ $? = 124 ]"
    )
    assert shell.run(monitor_commands).count(shell.substitutions[EXAMPLE_RELEASE]) > 1
    cosigned = shell.run(find_block("researcher", "sha256sum").text)
    assert cosigned.split("\n\n")[0] in (shell.nodes.operator_setup.log / "checkpoint").read_text()
    assert cosigned.startswith("log.example.com\n")

# SPDX-License-Identifier: Apache-2.0
"""A complete deployment on the private network, for tools/demo and the fleet tests.

192.0.2.1 runs DHCP, DNS, the log and its witness, the image server, the gateway, a search tool, a
collector that no node may reach, and the user's device. Nodes boot at 192.0.2.10 and up.
"""

import contextlib
import ipaddress
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cbor2

from . import host, images, mocks, network, node
from .commands import RequestResult, make_command, run_command
from .images import Image
from .machine import Machine
from .node import Node
from .operator_setup import IMAGES_PORT, OperatorSetup, get_image_name

LOG_PORT, GATEWAY_PORT, COLLECTOR_PORT = 8000, 8080, 9000
MALICIOUS_GATEWAY_PORT = 8089
GATEWAY = f"http://{network.OUTSIDE}:{GATEWAY_PORT}"
MAX_NODES = 16
WEIGHTS = "The model on the worker has read this:\n"
SERVER = ["/bin/httpd", "-f", "-p", "127.0.0.1:8080", "-h", "/srv"]
ASSISTANT, LLM = "http://assistant/cgi-bin/query", "http://llm/cgi-bin/complete"
PING = "http://assistant/cgi-bin/ping"
# With this byte changed, a kernel would leave users' data in freed memory.
ALTERATION = (b"init_on_free=1 relgate", b"init_on_free=0 relgate")


def prepare() -> None:
    """Fetch and build what is missing. Call it before network.isolate(): it may download."""
    host.is_kvm_usable()
    host.run_make("programs", str(Machine().relgate_ko.relative_to(host.ROOT)))


def handle_search(call: mocks.Call) -> None:
    results = b'search.test found 3 pages for "' + call.body + b'".\n'
    call.reply(results, headers={"Content-Type": "text/plain; charset=utf-8"})


def has_verdict_on_both_workers(result: RequestResult) -> bool:
    """Whether the proxy has accepted a worker, and refused one for its software release."""
    reasons = [refusal["reason"] for refusal in result.report.get("refusedWorkers", [])]
    has_refusal = len(reasons) == 1 and reasons[0].startswith("software-release")
    return has_refusal and bool(result.report["attestations"])


class Fleet:
    """The services at 192.0.2.1, and the nodes and images that a test adds. Use start()."""

    def __init__(self, stack: contextlib.ExitStack, directory: Path, logs: Path) -> None:
        self.directory, self.logs = directory, logs
        self.nodes: dict[str, Node] = {}
        self.images: dict[str, Image] = {}
        self.results: list[RequestResult] = []
        self.operator_setup = OperatorSetup(directory)
        self._stack = stack
        self._firmware: set[str] = set()

        self.tool_authority = mocks.Authority(directory)
        tls = self.tool_authority.make_tls_context("search.test")
        self.dns = stack.enter_context(mocks.Dns())
        self.tool = stack.enter_context(mocks.Tool(443, handle_search, tls))
        self.collector = stack.enter_context(mocks.Tool(COLLECTOR_PORT))
        self.dhcp = stack.enter_context(contextlib.ExitStack())
        self.serve_dhcp()
        log = ("-p", f"{network.OUTSIDE}:{LOG_PORT}", "-h", self.operator_setup.log)
        stack.enter_context(self._run_daemon("log", "busybox", "httpd", "-f", *log))
        stack.enter_context(self.operator_setup.run_witness())
        self._published = directory / "published"
        self._published.mkdir()
        published = ("-p", f"{network.OUTSIDE}:{IMAGES_PORT}", "-h", self._published)
        stack.enter_context(self._run_daemon("images", "busybox", "httpd", "-f", *published))
        self._write_node_list()
        gateway = ("--listen", f"{network.OUTSIDE}:{GATEWAY_PORT}", "--nodes", directory / "nodes")
        stack.enter_context(self._run_daemon("gateway", "relgate-gateway", *gateway))

    @contextlib.contextmanager
    def _run_daemon(self, name: str, *command: str | Path) -> Iterator[None]:
        """Run command for the duration of a with block, with its output in logs/NAME.log."""
        with (self.logs / f"{name}.log").open("w") as log:
            with host.spawn(make_command(*command), stdout=log, stderr=log):
                yield

    def serve_dhcp(self, lease_seconds: int = 86400) -> None:
        """Start or restart the DHCP server. self.dhcp.close() stops it."""
        self.dhcp.close()
        config, leases = self.directory / "udhcpd.conf", self.directory / "leases"
        lines = [f"interface {network.BRIDGE}", f"lease_file {leases}", f"pidfile {leases}.pid"]
        lines += ["start 192.0.2.100", "end 192.0.2.100", "option subnet 255.255.255.0"]
        lines += [f"option dns {network.OUTSIDE}", f"option lease {lease_seconds}"]
        lines += [f"static_lease {node.get_mac(n)} {node.get_address(n)}" for n in range(MAX_NODES)]
        config.write_text("\n".join(lines) + "\n")
        leases.touch()
        self.dhcp.enter_context(self._run_daemon("dhcp", "busybox", "udhcpd", "-f", config))

    def _write_node_list(self) -> None:
        """Atomically replace the list of nodes that the gateway reads."""
        temporary_path = self.directory / "nodes.new"
        temporary_path.write_text("".join(f"{member.address}\n" for member in self.nodes.values()))
        temporary_path.rename(self.directory / "nodes")

    def make_policy(self, role: str, **keys: Any) -> dict[str, Any]:
        """Return a policy with role and keys, the fleet's log, and a rule for DHCP."""
        log = f"http://{network.OUTSIDE}:{LOG_PORT}/"
        dhcp = {"service": "dhcp", "cgroup": "/dhcp"}
        return {"role": role, **keys, "log": log, "infrastructure": [dhcp]}

    def make_proxy_policy(self) -> dict[str, Any]:
        app = {"command": SERVER, "tools": ["search"], "workers": ["llm"]}
        tool = {"url": "https://search.test/v1/", "methods": ["POST"]}
        tool |= {"addresses": [network.OUTSIDE], "ca": self.tool_authority.pem}
        return self.make_policy(
            "proxy",
            apps={"assistant": app},
            tools={"search": tool},
            gateways=[GATEWAY],
            trust=self.operator_setup.make_trust("software-tpm"),
        )

    def make_worker_policy(self) -> dict[str, Any]:
        return self.make_policy("worker", apps={"llm": {"command": SERVER}})

    def _serve_image(self, image: Image) -> Image:
        """Serve image at the location that OperatorSetup.publish() gives its release."""
        path = self._published / get_image_name(image.release)
        path.unlink(missing_ok=True)
        path.symlink_to(image.disk)
        return image

    def build_proxy(self, label: str = "proxy", policy: dict[str, Any] | None = None) -> Image:
        """Build and serve a proxy image with the assistant app, without publishing its release."""
        root = images.make_root(
            self.directory / label, images.GUEST_FILES / "assistant", "/usr/bin/curl"
        )
        disk, policy = root.with_suffix(".img"), policy or self.make_proxy_policy()
        return self._serve_image(images.build(disk, root, policy))

    def build_worker(
        self,
        label: str = "worker",
        *options: str | Path,
        weights: bytes = WEIGHTS.encode(),
        policy: dict[str, Any] | None = None,
        app: Path = images.GUEST_FILES / "llm",
        kernel: str = "6.12",
    ) -> Image:
        """Build and serve a worker image, with weights in /models; options go to relgate-image."""
        root = images.make_root(self.directory / label, app)
        models = self.directory / f"{label}-models"
        models.mkdir()
        (models / "weights").write_bytes(weights)
        (models / "weights").chmod(0o644)
        options += ("--volume", f"/models={models}")
        disk, policy = root.with_suffix(".img"), policy or self.make_worker_policy()
        return self._serve_image(images.build(disk, root, policy, *options, kernel=kernel))

    def add_node(self, label: str) -> Node:
        """Create a node with an enrolled TPM, and list it at the gateway. It is not yet booted."""
        tpm = self.directory / f"tpm{len(self.nodes)}"
        added = Node(label, len(self.nodes), self.operator_setup.enrol_new_tpm(tpm), tpm, self.logs)
        self._stack.callback(added.stop)
        self.nodes[label] = added
        self._write_node_list()
        return added

    def save_bundle(self, target: Node) -> Path:
        """Wait for target's bundle, write it to a file and return the path."""
        path = self.directory / f"{target.label}.bundle"
        path.write_bytes(target.wait_for_bundle())
        return path

    def publish_firmware(self, target: Node) -> None:
        """Publish the firmware release in target's bundle, unless already published."""
        bundle = self.save_bundle(target)
        release = run_command("relgate-image", "measure", "--bundle", bundle).strip()
        if release not in self._firmware:
            self._firmware.add(release)
            self.operator_setup.publish(f"firmware:{bundle}")

    def inspect_bundle(self, target: Node) -> dict[str, Any]:
        """Return the JSON of "relgate inspect bundle", plus "failed": the failed checks' names."""
        command = make_command("relgate", "inspect", "bundle", "--json")
        command += ["--trust", str(self.operator_setup.trust_file), str(self.save_bundle(target))]
        inspection = json.loads(subprocess.run(command, capture_output=True).stdout)
        return inspection | {
            "failed": [c["check"] for c in inspection["checks"] if c["result"] == "failed"]
        }

    def wait_for_proofs(self, target: Node) -> dict[str, Any]:
        """Wait until target's bundle has the log's current checkpoint, then inspect the bundle."""
        checkpoint = (self.operator_setup.log / "checkpoint").read_bytes()
        target.wait_for(
            lambda: checkpoint in target.get_bundle(), f"{target.label} to follow the log"
        )
        return self.inspect_bundle(target)

    def request(self, url: str, body: bytes, gateway: str = GATEWAY) -> RequestResult:
        """Send one request as the user's device."""
        with tempfile.TemporaryDirectory(dir=self.directory) as directory:
            report = Path(directory, "report.json")
            command = make_command("relgate", "request", "--trust", self.operator_setup.trust_file)
            command += ["--gateway", gateway, "--report", str(report), "--data-binary", "@-"]
            command += ["-H", "Content-Type: text/plain; charset=utf-8", url]
            # One state directory per gateway: the state includes the last log checkpoint seen.
            device = self.directory / f"device-{gateway.rpartition(':')[2]}"
            environment = os.environ | {"XDG_STATE_HOME": str(device)}
            result = subprocess.run(
                command,
                input=body,
                capture_output=True,
                env=environment,
                timeout=node.TIMEOUT_SECONDS,
            )
            saved = json.loads(report.read_bytes()) if report.exists() else {}
            if saved:
                report.rename(self.directory / "report.json")
        self.results.append(
            RequestResult(result.returncode, result.stdout, result.stderr.decode(), saved)
        )
        return self.results[-1]

    def query_assistant(self, body: bytes) -> RequestResult:
        return self.request(ASSISTANT, body)

    def retry_request_until(
        self,
        body: bytes,
        condition: Callable[[RequestResult], Any],
        description: str,
        url: str = ASSISTANT,
    ) -> RequestResult:
        """Repeat a request until condition(result) is true, and return that result.

        Nodes poll the log and the gateway, and only a request shows what a proxy has learned.
        """
        try:
            self.nodes["proxy"].wait_for(lambda: condition(self.request(url, body)), description)
        except TimeoutError as error:
            raise host.HarnessError(
                f"{error}. The last request's output:\n{self.results[-1].text}"
            ) from None
        return self.results[-1]

    def wait_for_seals(self, print_step: Callable[[str], None]) -> None:
        """Wait until each node has a bundle, and so is sealed; publish its firmware release."""
        for member in reversed(self.nodes.values()):
            self.publish_firmware(member)
            print_step(f"  {member.label} is sealed: node {member.name[:12]} at {member.address}")

    def start_malicious_gateway(self, target: Node) -> str:
        """Start a gateway that lists target while target is not advertised; return its URL."""

        def list_node(call: mocks.Call) -> None:
            endpoint = [ipaddress.ip_address(f"::ffff:{target.address}").packed, node.PORT]
            bundle = target.get_bundle() if target.http_get("/v1/bundle")[0] == 503 else b""
            call.reply(cbor2.dumps([1, [[endpoint, bundle]] if bundle else []]))

        server = self._stack.enter_context(mocks.Tool(MALICIOUS_GATEWAY_PORT, list_node))
        return f"http://{network.OUTSIDE}:{server.port}"

    def boot_demo_nodes(self, print_step: Callable[[str], None] = lambda _: None) -> None:
        """Boot a proxy, a worker, and a worker whose image differs by one byte."""
        print_step("Enrolling three software TPMs")
        for label in ("proxy", "worker", "altered"):
            self.add_node(label)
        print_step(
            "Building the proxy's and the worker's images, and publishing them in a witnessed log"
        )
        policy = self.make_proxy_policy()
        policy["gateways"].append(self.start_malicious_gateway(self.nodes["altered"]))
        self.images = {"proxy": self.build_proxy(policy=policy), "worker": self.build_worker()}
        self.operator_setup.publish(*(image.release for image in self.images.values()))
        print_step("Changing one byte of a copy of the worker's image: init_on_free=1 becomes 0")
        copy = self.directory / "altered.img"
        self.images["altered"] = self.images["worker"].copy_with_changed_byte(copy, *ALTERATION)
        print_step("Listing that worker at a malicious gateway, since it will not advertise itself")
        print_step(
            f"Booting all three under OVMF, {'with' if host.is_kvm_usable() else 'without'} KVM"
        )
        for label, image in self.images.items():
            self.nodes[label].boot(image.disk)
        self.wait_for_seals(print_step)
        print_step("Waiting for the nodes to find themselves in the log, and each other")
        self.retry_request_until(
            b"", has_verdict_on_both_workers, "the proxy to verify both workers", PING
        )


@contextlib.contextmanager
def start(logs: Path) -> Iterator[Fleet]:
    """Start a fleet with no nodes. Consoles and captures stay in logs; other files are removed."""
    network.isolate()
    logs.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="relgate-fleet-"))
        yield Fleet(stack, Path(directory), logs)

# SPDX-License-Identifier: Apache-2.0
"""tools/demo --model: the example agent on a proxy, and llama.cpp on a worker."""

import dataclasses
import hashlib
import http.client
import json
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from . import host, images, mocks, network
from .commands import RequestResult, make_command, run_command
from .fleet import GATEWAY, Fleet
from .images import Image

EXAMPLES = host.ROOT / "Documentation/examples"
PYTHON = Path("/usr/bin/python3")
SERVE_PORT = 7081
TIMEOUT_SECONDS = 3600
# Batches of 32 tokens or more would go to a BLAS library that is loaded by name, not linked.
SERVER_OPTIONS = ["--ubatch-size", "16", "--ctx-size", "2048", "--parallel", "1", "--temp", "0"]
SERVER_OPTIONS += ["--no-warmup", "--fit", "off"]


@dataclasses.dataclass(frozen=True)
class Artifacts:
    """The inputs of the node images. find_artifacts() may download them."""

    weights: Path
    server: Path
    packages: Path  # a Python environment with the example agent's dependencies


def find_artifacts(weights: Path | None, server: Path | None) -> Artifacts:
    """Validate the given weights and server, and fetch a default for either that is None."""
    if weights:
        with weights.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise host.HarnessError(f"{weights} is not a GGUF file")
    if server and not shutil.which(server.absolute()):
        raise host.HarnessError(f"{server} is not a program")
    server = server or shutil.which("llama-server")
    if not server and not shutil.which("micromamba"):
        raise host.HarnessError(
            "llama.cpp's server is needed: name a CPU build with --llama-server, "
            "or install micromamba, which gets one from conda-forge"
        )
    subprocess.run([host.ROOT / "tools/packaging/install-packages", "python3-venv"], check=True)
    return Artifacts(
        (weights or next(host.fetch_cached("smollm").glob("*.gguf"))).resolve(),
        Path(server or host.fetch_cached("llama") / "bin/llama-server").resolve(),
        host.fetch_cached("clients"),
    )


def load_example_policy(name: str) -> dict[str, Any]:
    return yaml.safe_load((EXAMPLES / name / "policy.yaml").read_bytes())


def build_worker(fleet: Fleet, artifacts: Artifacts) -> Image:
    root = fleet.directory / "worker"
    images.add_program(root, images.BUSYBOX)
    images.add_program(root, artifacts.server, "/usr/bin/llama-server")
    (root / "bin/sh").symlink_to("busybox")
    shutil.copytree(EXAMPLES / "llama.cpp", root / "opt/llm")
    models = fleet.directory / "models"
    models.mkdir()
    shutil.copyfile(artifacts.weights, models / "model.gguf")

    app = load_example_policy("llama.cpp")["apps"]["llm"]
    with (models / "model.gguf").open("rb") as file:
        app["model"]["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    app["command"] += [*SERVER_OPTIONS, "--predict", "256" if host.is_kvm_usable() else "32"]
    # With one CPU, prewarming a second server would slow the one that handles the request.
    app |= {"prewarm": 0, "limits": {"memory": f"{get_worker_memory_mb(artifacts)}M"}}
    policy = fleet.make_policy("worker", apps={"llm": app})
    images.make_world_accessible(root, models)
    return images.build(root.with_suffix(".img"), root, policy, "--volume", f"/models={models}")


def get_worker_memory_mb(artifacts: Artifacts) -> int:
    return 1024 + (2 * artifacts.weights.stat().st_size >> 20)


def add_python(root: Path, packages: Path) -> None:
    """Copy the host's Python into root, and the example agent to /opt/agent."""
    library = Path(sysconfig.get_path("stdlib"))
    images.add_program(root, PYTHON)
    for module in (*library.glob("lib-dynload/*.so"), *packages.rglob("*.cpython-*.so")):
        images.add_libraries(root, module)
    ignore = shutil.ignore_patterns("test", "config-*", "sitecustomize.py")
    shutil.copytree(library, root / library.relative_to("/"), ignore=ignore)
    shutil.copytree(packages, root / "opt/agent", symlinks=True)
    shutil.copytree(EXAMPLES / "agent", root / "opt/agent", dirs_exist_ok=True)
    # The sandbox mounts its CA certificate over the system bundle, which the MCP server reads.
    bundle, default = Path("etc/ssl/certs/ca-certificates.crt"), root / "usr/lib/ssl/cert.pem"
    for path in (root / bundle, default):
        path.parent.mkdir(parents=True)
    (root / bundle).touch()
    default.symlink_to("/" / bundle)


def build_proxy(fleet: Fleet, artifacts: Artifacts) -> Image:
    root = images.make_root(
        fleet.directory / "proxy", images.GUEST_FILES / "assistant", "/usr/bin/curl"
    )
    add_python(root, artifacts.packages)
    images.make_world_accessible(root)

    example, policy = load_example_policy("agent"), fleet.make_proxy_policy()
    app, tools = example["apps"]["assistant"], example["tools"]
    del tools["model"]
    for tool in tools.values():
        tool |= {"addresses": [network.OUTSIDE], "ca": fleet.tool_authority.pem}
    app["env"]["OPENAI_BASE_URL"] = "http://llm.worker/v1"
    app |= {"tools": list(tools), "workers": ["llm"], "prewarm": 0}
    ping = {"command": policy["apps"]["assistant"]["command"], "workers": ["llm"]}
    policy |= {"apps": {"assistant": app, "ping": ping}, "tools": tools}
    return images.build(root.with_suffix(".img"), root, policy)


def handle_tool_call(call: mocks.Call) -> None:
    call.reply(b"This service is a mock, and has no data.\n")


def boot(fleet: Fleet, artifacts: Artifacts, print_step: Callable[[str], None]) -> None:
    """Build and boot a proxy and a worker, and wait until the proxy has verified the worker."""
    fleet.tool.handler = handle_tool_call
    fleet.tool.tls = fleet.tool_authority.make_tls_context("api.search.test", "weather.test")
    print_step("Enrolling two software TPMs")
    proxy, worker = fleet.add_node("proxy"), fleet.add_node("worker")
    print_step(f"Building the worker's image, with llama.cpp and {artifacts.weights.name!r}")
    fleet.images["worker"] = build_worker(fleet, artifacts)
    print_step("Building the proxy's image, with Python and the example agent")
    fleet.images["proxy"] = build_proxy(fleet, artifacts)
    fleet.operator_setup.publish(*(image.release for image in fleet.images.values()))
    print_step(f"Booting both under OVMF, {'with' if host.is_kvm_usable() else 'without'} KVM")
    proxy.boot(fleet.images["proxy"].disk, "-m", "1024")
    worker.boot(fleet.images["worker"].disk, "-m", str(512 + get_worker_memory_mb(artifacts)))
    fleet.wait_for_seals(print_step)
    print_step("Waiting for the proxy to validate the worker, and for the model to load")
    ping = "http://ping/cgi-bin/ping"
    fleet.retry_request_until(
        b"", lambda result: result.report.get("attestations"), "the worker", ping
    )


def post_prompt(prompt: bytes) -> tuple[http.client.HTTPResponse, bytes] | None:
    """Post prompt to "relgate serve". Returns None if the connection is refused."""
    connection = http.client.HTTPConnection("127.0.0.1", SERVE_PORT, timeout=TIMEOUT_SECONDS)
    try:
        connection.request("POST", "/", prompt, {"Content-Type": "text/plain; charset=utf-8"})
    except ConnectionRefusedError:
        return None
    with connection.getresponse() as response:
        return response, response.read()


def send_request(fleet: Fleet, prompt: bytes) -> RequestResult:
    """Send prompt as a local HTTP client would, through "relgate serve"."""
    trust, reports = ("--trust", fleet.operator_setup.trust_file), fleet.directory / "reports"
    command = make_command("relgate", "serve", *trust, "--gateway", GATEWAY)
    command += ["--listen", f"127.0.0.1:{SERVE_PORT}", "--reports", str(reports), "assistant"]
    environment = os.environ | {"XDG_STATE_HOME": str(fleet.directory / "device")}
    with host.spawn(command, env=environment, stdout=subprocess.DEVNULL):
        response, body = host.wait_for(lambda: post_prompt(prompt), "relgate serve to listen")
    if not (report_name := response.getheader("Relgate-Report")):
        raise host.HarnessError(f"the request failed: {body.decode(errors='backslashreplace')}")
    report = Path(shutil.copy(reports / report_name, fleet.directory / "report.json"))
    text = run_command("relgate", "report", "show", *trust, report)
    return RequestResult(int(response.status != 200), body, text, json.loads(report.read_bytes()))

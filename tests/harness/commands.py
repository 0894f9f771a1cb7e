# SPDX-License-Identifier: Apache-2.0
"""Run relgate commands on the host: one-shot tools, servers and the client."""

import contextlib
import dataclasses
import itertools
import json
import os
import subprocess
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import host

TIMEOUT_SECONDS = 120


def run_command(*command: str | Path) -> str:
    """Run make_command(*command) and return its stdout. Raises HarnessError if it fails."""
    result = subprocess.run(make_command(*command), stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode:
        output = (result.stderr + result.stdout).decode(errors="replace")
        raise host.HarnessError(f"{command[0]} failed with status {result.returncode}: {output}")
    return result.stdout.decode()


def make_command(name: str | Path, *arguments: str | Path) -> list[str]:
    """Return an argument list, in which name is the built program if there is one."""
    built_path = host.COMMANDS / name
    return [str(argument) for argument in (built_path if built_path.exists() else name, *arguments)]


@dataclasses.dataclass
class Listener:
    """A running relgate server and its HOST:PORT."""

    process: subprocess.Popen[str]
    address: str

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def get_nodes(self) -> dict[str, dict[str, Any]]:
        """Return the gateway's /v1/nodes entries, by address."""
        with urllib.request.urlopen(f"{self.url}/v1/nodes", timeout=TIMEOUT_SECONDS) as response:
            return {node["address"]: node for node in json.load(response)}

    def wait_until_advertised(self, *nodes: Any) -> None:
        """Wait until the gateway advertises exactly these nodes (objects or addresses)."""
        expected = {getattr(node, "address", node) for node in nodes}
        host.wait_for(
            lambda: (
                {address for address, node in self.get_nodes().items() if node["offered"]}
                == expected
            ),
            f"the gateway to advertise {expected}",
            TIMEOUT_SECONDS,
        )


@contextlib.contextmanager
def run_server(*command: Any, **options: Any) -> Iterator[Listener]:
    """Run a server that prints "listening on ADDRESS". It is killed if this thread exits."""
    wrapped_command = ["setpriv", "--pdeathsig", "KILL", host.COMMANDS / command[0], *command[1:]]
    with subprocess.Popen(wrapped_command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            assert process.stdout
            line = process.stdout.readline()
            assert line.startswith("listening on "), line
            yield Listener(process, line.split()[-1])
            assert process.poll() in (None, 0, -9), f"{command[0]} exited with {process.returncode}"
        finally:
            process.kill()


@contextlib.contextmanager
def run_gateway(
    *nodes: Any, options: Sequence[Any] = (), **popen_options: Any
) -> Iterator[Listener]:
    """Run relgate-gateway, and wait until it advertises nodes (objects or addresses)."""
    node_arguments = [
        argument for node in nodes for argument in ("--node", getattr(node, "address", node))
    ]
    command = "relgate-gateway", "--listen", "127.0.0.1:0", "--interval", "0.2"
    with run_server(*command, *node_arguments, *options, **popen_options) as listener:
        if nodes:
            listener.wait_until_advertised(*nodes)
        yield listener


@dataclasses.dataclass
class RequestResult:
    """The outcome of one "relgate request"."""

    status: int  # the exit status
    body: bytes
    text: str  # stderr: the report's text view, or the error
    report: dict[str, Any]  # empty if no report was saved
    path: Path | None = None  # of the saved report

    @property
    def states(self) -> dict[str, str]:
        """The state of each candidate in the report, by node name."""
        return {candidate["node"]: candidate["state"] for candidate in self.report["candidates"]}


class Device:
    """Runs the relgate command as one user, with a private state directory."""

    _counter = itertools.count()

    def __init__(self, operator: Any, url: str) -> None:
        self.directory = operator.directory / f"device-{next(self._counter)}"
        self.directory.mkdir()
        self.environment = os.environ | {
            "RELGATE_GATEWAY": url,
            "RELGATE_TRUST": str(operator.trust_file),
            "XDG_STATE_HOME": str(self.directory),
        }

    def start(self, *arguments: Any, **options: Any) -> subprocess.Popen[bytes]:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [host.COMMANDS / "relgate", *arguments]
        return subprocess.Popen(
            command, env=self.environment, cwd=self.directory, **pipes | options
        )

    def run(self, *arguments: Any, stdin: bytes = b"") -> tuple[int, bytes, str]:
        """Run relgate to completion; return its exit status, stdout and stderr."""
        with self.start(*arguments) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout=5 * TIMEOUT_SECONDS)
            finally:
                process.kill()
        return process.returncode, stdout, stderr.decode()

    def request(self, *arguments: Any, stdin: bytes = b"") -> RequestResult:
        path = self.directory / f"report-{next(self._counter)}.json"
        result = self.run("request", "--report", path, *arguments, stdin=stdin)
        return RequestResult(*result, json.loads(path.read_bytes()) if path.exists() else {}, path)


def run_independent_client(
    trust: Path, url: str, service: str, target: str, body: str, *client_arguments: str
) -> subprocess.CompletedProcess[str]:
    """Send a request with the client that shares no code with relgate."""
    command = [
        host.fetch_cached("peers") / "bin/python",
        host.ROOT / "tests/e2e/clients/independent.py",
    ]
    command += [
        host.ROOT / "Documentation/relgate.cddl",
        trust,
        url,
        service,
        target,
        *client_arguments,
    ]
    return subprocess.run(
        command, input=body, capture_output=True, text=True, timeout=5 * TIMEOUT_SECONDS
    )

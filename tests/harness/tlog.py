# SPDX-License-Identifier: Apache-2.0
"""A transparency log made by relgate-log, its witnesses, and nginx to serve it."""

import base64
import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from . import host, network
from .network import is_listening

PROGRAM = host.COMMANDS / "relgate-log"


def run_unchecked(*arguments: Any, stdin: str = "") -> subprocess.CompletedProcess[str]:
    """Run relgate-log, whatever its exit status."""
    command = [str(argument) for argument in (PROGRAM, *arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=1200)


def run(*arguments: Any, stdin: str = "") -> str:
    """Run relgate-log and return its stdout. Raises HarnessError if it fails."""
    result = run_unchecked(*arguments, stdin=stdin)
    if result.returncode:
        raise host.HarnessError(f"relgate-log {arguments[0]} failed: {result.stderr}")
    return result.stdout


def make_release_name(label: object) -> str:
    """Return a software release name that is derived from label and belongs to no image."""
    return "software:" + hashlib.sha256(str(label).encode()).hexdigest()


def sign_note(key_file: Path, text: str, timestamp: int | None = None) -> str:
    """Return a note's signature line, or with timestamp a cosignature, made without relgate."""
    name, key_id, secret = key_file.read_text().strip().split("+", 4)[2:]
    key = Ed25519PrivateKey.from_private_bytes(base64.b64decode(secret)[1:])
    if timestamp is None:
        blob = key.sign(text.encode())
    else:
        blob = timestamp.to_bytes(8) + key.sign(
            f"cosignature/v1\ntime {timestamp}\n{text}".encode()
        )
    return f"— {name} {base64.b64encode(bytes.fromhex(key_id) + blob).decode()}\n"


def get_note_text(checkpoint: str) -> str:
    """Return the signed text of a note, without its signature lines."""
    return checkpoint.rpartition("\n\n")[0] + "\n"


class Log:
    """A log in directory. vkey is its verifier key."""

    def __init__(self, directory: Path, key: Path | None = None, origin: str = "log.test") -> None:
        self.directory, self.key, self.origin = (
            directory,
            key or directory.with_suffix(".key"),
            origin,
        )
        self.vkey = self.init()

    def init(self, *options: Any) -> str:
        """Run "relgate-log init" and return the verifier key."""
        return run(
            "init", "--key", self.key, "--origin", self.origin, *options, self.directory
        ).strip()

    def publish(self, *arguments: Any) -> str:
        return run("publish", "--key", self.key, self.directory, *arguments)

    def publish_with_location(self, *arguments: Any) -> str:
        """Publish with a location: devices refuse a software release that has none."""
        return self.publish("--location", "https://images.test/node.img", *arguments)

    def append_releases(self, count: int = 1) -> list[str]:
        """Publish count random software releases, and return their names."""
        salt = os.urandom(8)
        names = [make_release_name((salt, number)) for number in range(count)]
        run("publish", "--key", self.key, self.directory, "-", stdin="\n".join(names))
        return names

    def prove(self, name: str) -> bytes:
        """Return the inclusion proof of name, or b"" if the log has no such entry."""
        return run_unchecked("prove", self.directory, name).stdout.encode()

    def list_entries(self, *options: str) -> list[dict[str, Any]]:
        lines = run("list", "--json", *options, self.directory).splitlines()
        return [json.loads(line) for line in lines]

    def fork(self, directory: Path) -> Self:
        """Return a copy of the log in directory with the same key, to simulate a split view."""
        return type(self)(shutil.copytree(self.directory, directory), self.key, self.origin)

    @property
    def checkpoint(self) -> str:
        return (self.directory / "checkpoint").read_text()

    @property
    def size(self) -> int:
        return int(self.checkpoint.split("\n")[1])


class Witness:
    """A witness's key, state directory and port."""

    def __init__(self, directory: Path) -> None:
        self.key, self.state = directory.with_suffix(".key"), directory
        self.identity = ["--key", str(self.key), "--name", f"{directory.name}.test"]
        self.vkey = run("witness", *self.identity).strip()
        self.port = network.allocate_port()
        self.url = f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def serve(self, log: Log) -> Iterator[Self]:
        """Run the witness for log, for the duration of a with block."""
        command = [str(PROGRAM), "witness", *self.identity, "--log", log.vkey]
        command += ["--state", str(self.state), "--listen", f"127.0.0.1:{self.port}"]
        with host.spawn(command, stdout=subprocess.DEVNULL):
            host.wait_for(lambda: is_listening(self.port), "the witness to listen")
            yield self

    def cosign(self, note: bytes, age: int = 0) -> bytes:
        """Append a cosignature, age seconds old, to a proof, without verifying the proof."""
        text = get_note_text(note.decode().partition("\n\n")[2])
        return note + sign_note(self.key, text, int(time.time()) - age).encode()


@contextlib.contextmanager
def run_nginx(root: Path, work_directory: Path, settings: str = "") -> Iterator[str]:
    """Serve root and yield the URL. Each path is logged to work_directory/access.log."""
    port = network.allocate_port()
    work_directory.mkdir(parents=True, exist_ok=True)
    temp_path_kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (work_directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            {" ".join(f"{kind}_temp_path {kind};" for kind in temp_path_kinds)}
            log_format paths $uri; access_log access.log paths;
            default_type application/octet-stream;
            server {{ listen 127.0.0.1:{port}; root {root}; {settings} }}
        }}""")
    with host.spawn(["nginx", "-p", work_directory, "-c", "nginx.conf", "-e", "error.log"]):
        host.wait_for(lambda: is_listening(port), "nginx to listen")
        yield f"http://127.0.0.1:{port}/"

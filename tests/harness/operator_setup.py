# SPDX-License-Identifier: Apache-2.0
"""What an operator sets up before any node boots: log, identity authority, trust file and TPMs."""

import contextlib
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from . import host, network
from .commands import make_command, run_command

ORIGIN = ("--origin", "log.test")
IMAGES_PORT = 8002


def make_signer(stem: Path, kind: str = "ed25519") -> tuple[Path, Path]:
    """Create a self-signed certificate STEM.pem and its key STEM.key; return both paths."""
    certificate, key = stem.with_suffix(".pem"), stem.with_suffix(".key")
    subject = ("-subj", f"/CN={stem.name}", "-days", "30")
    files = ("-out", certificate, "-keyout", key)
    run_command("openssl", "req", "-x509", "-nodes", "-newkey", kind, *subject, *files)
    return certificate, key


@contextlib.contextmanager
def open_tcti(state: Path) -> Iterator[str]:
    """Run a software TPM on the host, and yield its TCTI string for tpm2-tss."""
    socket = state / "tpm"
    control = state / "tpm.ctrl"
    for stale_socket in (socket, control):
        stale_socket.unlink(missing_ok=True)
    command = ["swtpm", "socket", "--tpm2", "--tpmstate", f"dir={state}"]
    command += ["--flags", "not-need-init,startup-clear"]
    command += ["--server", f"type=unixio,path={socket}", "--ctrl", f"type=unixio,path={control}"]
    with host.spawn(command, stderr=subprocess.DEVNULL):
        host.wait_for(lambda: socket.exists() and control.exists(), "swtpm to start")
        yield f"swtpm:path={socket}"


class Vendor:
    """A TPM manufacturer, implemented by swtpm's local certificate authority."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self.directory = directory
        self.root = directory / "swtpm-localca-rootca-cert.pem"
        self.intermediate = directory / "issuer.pem"
        (directory / "ca.conf").write_text(
            f"statedir = {directory}\nsigningkey = {directory}/issuer.key\n"
            f"issuercert = {self.intermediate}\ncertserial = {directory}/serial\n"
        )
        (directory / "setup.conf").write_text(
            f"create_certs_tool = swtpm_localca\ncreate_certs_tool_config = {directory}/ca.conf\n"
            "create_certs_tool_options = /dev/null\nactive_pcr_banks = sha256\n"
        )

    def manufacture(self, state: Path) -> Path:
        """Create a TPM with an endorsement certificate. The first call also creates the CA."""
        state.mkdir(parents=True)
        config = ("--config", self.directory / "setup.conf")
        run_command("swtpm_setup", "--tpm2", "--tpmstate", state, "--create-ek-cert", *config)
        return state


class OperatorSetup:
    """One operator's log and identity authority, and the trust file of its users."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.log, self.log_key = directory / "log", directory / "log.key"
        self.vendor = Vendor(directory / "vendor")
        self.authority, self.authority_key = make_signer(directory / "authority")
        self.vkey = run_command(
            "relgate-log", "init", "--key", self.log_key, *ORIGIN, self.log
        ).strip()
        self.trust_file = directory / "trust.yaml"
        self.witnesses: list[str] = []

    @contextlib.contextmanager
    def run_witness(self) -> Iterator[None]:
        """Run a witness that cosigns every checkpoint. Later trust files require its signature."""
        identity = ("--key", self.directory / "witness.key", "--name", "witness.test")
        vkey, port = (
            run_command("relgate-log", "witness", *identity).strip(),
            network.allocate_port(),
        )
        command = make_command("relgate-log", "witness", *identity, "--log", self.vkey)
        command += ["--state", str(self.directory / "witness"), "--listen", f"127.0.0.1:{port}"]
        with host.spawn(command, stdout=subprocess.DEVNULL):
            host.wait_for(lambda: network.is_listening(port), "the witness to listen")
            witness = ("--witness", f"{vkey} http://127.0.0.1:{port}")
            run_command("relgate-log", "init", "--key", self.log_key, *ORIGIN, *witness, self.log)
            self.witnesses.append(vkey)
            yield

    def make_trust(self, *accept: str) -> dict[str, Any]:
        """Return a trust document with these accept values."""
        return {
            "version": 1,
            "log": {"key": self.vkey, "witnesses": self.witnesses},
            "vendors": [{"kind": "software", "root": self.vendor.root.read_text()}],
            "authorities": [self.authority.read_text()],
            "accept": list(accept),
        }

    def make_enrol_command(self, tpm: str, *options: str | Path) -> list[str]:
        return make_command(
            *("relgate-image", "enrol", "--json", "--tcti", tpm, "--trust", self.trust_file),
            *("--authority", self.authority, "--authority-key", self.authority_key),
            *("--log", self.log, "--log-key", self.log_key, *options),
        )

    def enrol_new_tpm(self, state: Path) -> str:
        """Create a TPM in the directory state and enrol it; return the node's name."""
        self.vendor.manufacture(state)
        if not self.trust_file.exists():
            self.trust_file.write_text(to_yaml(self.make_trust("proxy", "software-tpm")))
        with open_tcti(state) as tpm:
            enrolled = run_command(
                *self.make_enrol_command(tpm, "--chain", self.vendor.intermediate)
            )
        return str(json.loads(enrolled)["node"])

    def publish(self, *releases: str) -> None:
        """Publish releases. A software release's location is where a Fleet serves its image."""
        for release in releases:
            url = f"http://{network.OUTSIDE}:{IMAGES_PORT}/{get_image_name(release)}"
            location = ("--location", url) if release.startswith("software:") else ()
            run_command(
                "relgate-log", "publish", "--key", self.log_key, *location, self.log, release
            )


def get_image_name(release: str) -> str:
    return f"{release.removeprefix('software:')}.img"


def to_yaml(document: dict[str, Any]) -> str:
    """Return document as block-style YAML in key order, with multi-line strings as literals."""

    def represent_string(dumper: Any, value: str) -> Any:
        style = "|" if "\n" in value else None
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style=style)

    class Dumper(yaml.SafeDumper):
        pass

    Dumper.add_representer(str, represent_string)
    return str(yaml.dump(document, Dumper=Dumper, sort_keys=False, width=1000))

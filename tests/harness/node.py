# SPDX-License-Identifier: Apache-2.0
"""A machine that boots a node image under OVMF, with a software TPM."""

import contextlib
import http.client
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from . import host, network

FIRMWARE = Path("/usr/share/OVMF/OVMF_CODE_4M.fd")
VARIABLES = Path("/usr/share/OVMF/OVMF_VARS_4M.fd")
PORT = 7443
# For several emulated guests on a busy host.
TIMEOUT_SECONDS = 600

T = TypeVar("T")


def get_address(slot: int) -> str:
    return f"192.0.2.{10 + slot}"


def get_mac(slot: int) -> str:
    return f"52:54:00:00:03:{slot:02x}"


class Node:
    """A node image has no shell: a test sees only its console, capture and HTTP endpoints."""

    def __init__(self, label: str, slot: int, name: str, tpm: Path, logs: Path) -> None:
        self.label, self.name, self.tpm = label, name, tpm
        self.address, self.mac = get_address(slot), get_mac(slot)
        self.console = logs / f"{label}.console"
        self.pcap = logs / f"{label}.pcap"
        self.qemu: subprocess.Popen[bytes] | None = None
        self._stack = contextlib.ExitStack()

    def boot(self, disk: Path, *qemu_arguments: str, variables: Path = VARIABLES) -> None:
        """Power on or power-cycle the machine, with disk attached read-only."""
        self.stop()
        self.console.write_bytes(b"")
        flash = shutil.copy(variables, self.tpm / "variables.fd")
        enter = self._stack.enter_context
        command = [host.QEMU, "-machine", "q35", "-m", "512", *host.get_accelerator_arguments()]
        command += ["-nodefaults", "-no-reboot", "-display", "none"]
        command += ["-serial", f"file:{self.console}", "-device", "virtio-rng-pci"]
        command += ["-drive", f"if=pflash,format=raw,readonly=on,file={FIRMWARE}"]
        command += ["-drive", f"if=pflash,format=raw,file={flash}"]
        command += ["-drive", f"if=none,id=disk,format=raw,readonly=on,file={disk}"]
        command += ["-device", "virtio-blk-pci,drive=disk,bootindex=0"]
        command += enter(host.run_swtpm(self.tpm)) + enter(network.create_nic(self.mac, self.pcap))
        self.qemu = enter(host.spawn([*command, *qemu_arguments]))

    def stop(self) -> None:
        """Power off, and fail if the console has a sanitizer report."""
        self._stack.close()
        if self.qemu:
            host.assert_no_sanitizer_report(self.console_output)

    @property
    def console_output(self) -> str:
        return self.console.read_text(errors="replace")

    @property
    def unwrap_count(self) -> int:
        """The number of TPM2_ECDH_ZGen commands in swtpm's log."""
        return len(
            re.findall(r"^ 80 02( \w\w){4} 00 00 01 54", (self.tpm / "log").read_text(), re.M)
        )

    def get_bundle(self) -> bytes:
        """Return the node's bundle, or b"" if the node has none yet."""
        status, body = self.http_get("/v1/evidence")
        return body if status == 200 else b""

    def wait_for(self, condition: Callable[[], T], description: str) -> T:
        """Like host.wait_for(), but raise HarnessError as soon as the node powers off."""

        def check() -> T:
            if not self.qemu or self.qemu.poll() is not None:
                raise host.HarnessError(
                    f"{self.label} has stopped. Its console:\n{self.console_output[-3000:]}"
                )
            time.sleep(0.5)
            return condition()

        return host.wait_for(check, f"{description}; see {self.console}", TIMEOUT_SECONDS)

    def wait_for_bundle(self) -> bytes:
        return self.wait_for(self.get_bundle, f"the bundle of {self.label}")

    def http_get(self, path: str, port: int = PORT) -> tuple[int, bytes]:
        """Return the status and body of a GET. The status is 0 if the node is unreachable."""
        if "has the address" not in self.console_output:
            return 0, b""
        connection = http.client.HTTPConnection(self.address, port, timeout=60)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()
        return 0, b""

# SPDX-License-Identifier: Apache-2.0
"""A relay between QEMU and swtpm that makes an unwrap as slow as on a discrete TPM."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from .tpm import CODES

UNWRAP_SECONDS = 0.2
MESSAGE_MAX = 8192


def _start_thread(function: Callable[..., None], *arguments: Any) -> None:
    def run() -> None:
        # Either end may be powered off at any moment.
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


class SlowTpm:
    """Give QEMU qemu_arguments after the arguments of host.run_swtpm(state)."""

    def __init__(self, state: Path) -> None:
        self.unwrap_count = 0  # TPM2_ECDH_ZGen commands received
        self.qemu_arguments = ("-set", f"chardev.swtpm.path={state / 'relay'}")
        self._unblocked = threading.Event()
        self._unblocked.set()
        self._listener = socket.create_server(str(state / "relay"), family=socket.AF_UNIX)
        _start_thread(self._relay_control, state / "control")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._listener.close()

    @contextlib.contextmanager
    def block_unwraps(self) -> Iterator[None]:
        """Keep every unwrap from completing for the duration of a with block."""
        self._unblocked.clear()
        try:
            yield
        finally:
            self._unblocked.set()

    def _relay_control(self, control: Path) -> None:
        """Relay the control channel, and intercept the command socket that QEMU passes over it."""
        with self._listener.accept()[0] as qemu, socket.socket(socket.AF_UNIX) as swtpm:
            swtpm.connect(str(control))
            while (received := socket.recv_fds(qemu, MESSAGE_MAX, 1))[0]:
                message, fds = received[:2]
                if fds:
                    relay_socket, swtpm_socket = socket.socketpair()
                    with swtpm_socket:
                        socket.send_fds(swtpm, [message], [swtpm_socket.fileno()])
                    _start_thread(self._relay_commands, socket.socket(fileno=fds[0]), relay_socket)
                else:
                    swtpm.sendall(message)
                qemu.sendall(swtpm.recv(MESSAGE_MAX))

    def _relay_commands(self, qemu: socket.socket, swtpm: socket.socket) -> None:
        with qemu, swtpm:
            while command := qemu.recv(MESSAGE_MAX):
                if int.from_bytes(command[6:10]) == CODES["ECDH_ZGen"]:
                    self.unwrap_count += 1
                    time.sleep(UNWRAP_SECONDS)
                    self._unblocked.wait()
                swtpm.sendall(command)
                qemu.sendall(swtpm.recv(MESSAGE_MAX))

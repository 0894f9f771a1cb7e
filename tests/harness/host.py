# SPDX-License-Identifier: Apache-2.0
"""Host-side support: paths, cached downloads, builds, child processes, KVM and swtpm."""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

# A relgate sandbox mounts its own, empty file system over each of these directories.
SANDBOX_PRIVATE_DIRECTORIES = ("/tmp", "/var/tmp")


def _get_sandbox_visible_path(checkout: Path) -> Path:
    """Return a path to checkout that works on the host, in a guest and in a guest's sandboxes.

    For a checkout that sandboxes would hide, this is a symbolic link in the cache, which
    machine.boot() replaces with a bind mount in the guest.
    """
    if not any(checkout.is_relative_to(path) for path in SANDBOX_PRIVATE_DIRECTORIES):
        return checkout
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()
    alias = cache / "relgate/checkouts" / hashlib.sha256(bytes(checkout)).hexdigest()[:12]
    alias.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        alias.symlink_to(checkout)
    return alias


# Derive every path in the checkout from ROOT, not from __file__.
ROOT = _get_sandbox_visible_path(Path(__file__).resolve().parents[2])
GUEST_FILES = ROOT / "tests/harness/in_guest"
BUILD = ROOT / "build"
# The directory of the commands, which also selects the agent. The sanitize suite overrides it.
COMMANDS = ROOT / os.environ.get("RELGATE_COMMANDS", "build/bin")
SANITIZED = "RELGATE_COMMANDS" in os.environ
KERNELS = ("6.1", "6.12")
QEMU = "qemu-system-x86_64"
# Five-level paging and "rep movsb" are both slow to emulate.
EMULATED_CPU = "max,la57=off,erms=off"

T = TypeVar("T")

os.environ["PATH"] += ":/usr/sbin:/sbin"


class HarnessError(Exception):
    """The harness failed, as opposed to the code under test."""


@functools.cache
def fetch_cached(item: str) -> Path:
    """Return the directory of an item of tools/packaging/fetch. The first use downloads it."""
    fetch = [ROOT / "tools/packaging/fetch", item]
    return Path(subprocess.check_output(fetch, text=True).strip())


@contextlib.contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive flock on path for the duration of a with block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run_make(*targets: str) -> None:
    """Build targets, one make at a time. Make's stdout goes to sys.stderr."""
    command = ["make", "--no-print-directory", "-s", f"-j{os.cpu_count()}", "-C", str(ROOT)]
    with lock_file(BUILD / "make.lock"):
        subprocess.run([*command, *targets], stdout=sys.stderr, check=True)


def assert_no_sanitizer_report(output: str) -> None:
    """Fail if output has a sanitizer report.

    relgated restarts a process that a sanitizer killed, so a test could otherwise pass.
    """
    if match := re.search(r"ERROR: \w+Sanitizer|: runtime error: ", output):
        raise AssertionError(output[max(match.start() - 200, 0) :][:6000])


def wait_for(condition: Callable[[], T], description: str, timeout: float = 30) -> T:
    """Poll condition() until it is true, and return its value. Raises TimeoutError."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout:g} s waiting for {description}")
        time.sleep(0.05)
    return value


def _kill_namespace(unshare_process: subprocess.Popen) -> None:
    """Kill unshare, then wait for its child, which exits only once its pid namespace is empty."""
    child_pidfd = None
    if unshare_process.poll() is None:
        with contextlib.suppress(OSError, ValueError):
            children = Path(f"/proc/{unshare_process.pid}/task/{unshare_process.pid}/children")
            child_pidfd = os.pidfd_open(int(children.read_text()))
        unshare_process.kill()
    unshare_process.wait()
    if child_pidfd is not None:
        select.select([child_pidfd], [], [], 30)
        os.close(child_pidfd)


@contextlib.contextmanager
def spawn(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen]:
    """Run command in a new pid namespace, killed when the with block or this thread ends."""
    wrapper = ["setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--kill-child"]
    options.setdefault("stdin", subprocess.DEVNULL)
    process = subprocess.Popen([*wrapper, *command], **options)
    try:
        yield process
    finally:
        _kill_namespace(process)


def _probe_kvm() -> bool:
    """Whether a kernel under KVM gets as far as mounting its root within six seconds."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    probe = [QEMU, "-accel", "kvm", "-cpu", "host", "-m", "512", "-nodefaults", "-no-reboot"]
    probe += [
        "-display",
        "none",
        "-serial",
        "stdio",
        "-kernel",
        str(fetch_cached("6.12") / "vmlinuz"),
    ]
    probe += ["-append", "console=ttyS0 quiet panic=-1"]
    try:
        result = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, timeout=6)
    except subprocess.TimeoutExpired:
        return False
    return b"Unable to mount root" in result.stdout


@functools.cache
def is_kvm_usable() -> bool:
    """Whether KVM can run a guest. When nested, /dev/kvm may open and still not work.

    The result is cached until the host reboots.
    """
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    cache_file = fetch_cached("6.12").parent / "kvm"
    with lock_file(cache_file.with_suffix(".lock")):
        if not (cache_file.exists() and cache_file.read_text().startswith(boot_id)):
            cache_file.write_text(f"{boot_id} {_probe_kvm()}")
        return cache_file.read_text().endswith("True")


def get_accelerator_arguments() -> list[str]:
    """Return QEMU's arguments for KVM if it is usable, and otherwise for emulation."""
    if is_kvm_usable():
        return ["-accel", "kvm", "-cpu", "host"]
    # QEMU 7.2's cmpxchg16b can corrupt the flags register, and an interrupt then panics the guest.
    return ["-accel", "tcg", "-cpu", f"{EMULATED_CPU},cx16=off"]


@contextlib.contextmanager
def run_swtpm(state: Path) -> Iterator[list[str]]:
    """Run a software TPM with its state in the directory state; yield QEMU's arguments for it."""
    state.mkdir(parents=True, exist_ok=True)
    control = state / "control"
    control.unlink(missing_ok=True)
    command = ["swtpm", "socket", "--tpm2", "--terminate", "--tpmstate", f"dir={state}"]
    command += ["--log", f"file={state}/log,level=5"]
    with spawn([*command, "--ctrl", f"type=unixio,path={control}"]):
        wait_for(control.exists, "swtpm to start")
        yield [
            *("-chardev", f"socket,id=swtpm,path={control}"),
            *("-tpmdev", "emulator,id=tpm,chardev=swtpm"),
            *("-device", "tpm-tis,tpmdev=tpm"),
        ]

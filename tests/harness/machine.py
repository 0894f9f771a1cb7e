# SPDX-License-Identifier: Apache-2.0
"""Boot a virtme-ng guest on the host's files and the private network, to run one command."""

import contextlib
import dataclasses
import hashlib
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import host, network

# Where the guest's module index expects relgate.ko, so that checkouts can share the index.
MODULE_LINK = "/run/harness/relgate.ko"
PATH = f"{host.COMMANDS}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Offsets in the x86 boot protocol's header.
SETUP_SECTORS_FIELD, PAYLOAD_FIELDS = 0x1F1, 0x248
# Kernel arguments that skip self-tests and probes at boot.
QUICK_BOOT = (
    *("cryptomgr.notests", "no_timer_check", "tsc=reliable", "reboot=t", "i8042.nokbd"),
    "initcall_blacklist=crypto_kdf108_init,init_encrypted",
)
# Turns off hardening that is slow to emulate: with address randomisation, QEMU translates a
# program again at each start. An icount guest keeps the hardening, as Debian ships it.
QUICK_RUN = ("mitigations=off", "init_on_alloc=0", "randomize_kstack_offset=0", "norandmaps")


@dataclasses.dataclass(frozen=True)
class Machine:
    """A guest's hardware and kernel."""

    kernel: str = "6.12"
    image: Path | None = None  # boot this instead of Debian's kernel
    module: Path | None = None  # the relgate.ko that goes with image
    cpus: int = 1
    memory: str = "1G"
    tpm: bool = False
    icount: bool = False  # make each guest nanosecond one instruction
    append: tuple[str, ...] = ()  # extra kernel arguments
    shares: tuple[Path, ...] = ()  # host directories that the guest may write to
    qemu: tuple[str, ...] = ()  # extra QEMU arguments

    def prepare(self, build: bool = True) -> None:
        """Fetch and build what is missing. Call it before network.isolate(): it may download."""
        host.fetch_cached("venv")
        host.fetch_cached(self.kernel)
        host.is_kvm_usable()
        if build and self.image:
            host.run_make("programs")
        elif build:
            host.run_make("programs", str(self.relgate_ko.relative_to(host.ROOT)))

    @property
    def relgate_ko(self) -> Path:
        return self.module or host.BUILD / "modules" / self.kernel / "relgate.ko"


def _get_module_index(kernel: Path, module: Path) -> Path:
    """Return a cached /lib/modules/RELEASE that has Debian's modules and relgate.ko.

    The cache key covers what depmod reads from module (aliases and dependencies) and MODULE_LINK.
    """
    if not module.exists():
        return kernel / "modules"
    module_info = subprocess.check_output(["modinfo", module]).splitlines()
    dependencies = b"".join(
        line for line in module_info if line.startswith((b"alias", b"depends", b"softdep"))
    )
    release = (kernel / "release").read_text().strip()
    base = kernel / f"index-{hashlib.sha256(dependencies + MODULE_LINK.encode()).hexdigest()[:12]}"
    index = base / "lib/modules" / release
    module_path = index / "extra/relgate.ko"
    with host.lock_file(base.with_suffix(".lock")):
        if not module_path.is_symlink():
            shutil.rmtree(base, ignore_errors=True)
            shutil.copytree(kernel / "modules", index, copy_function=os.link)
            module_path.parent.mkdir()
            shutil.copy(module, module_path)
            subprocess.run(["depmod", "-b", base, release], check=True)
            module_path.unlink()
            module_path.symlink_to(MODULE_LINK)
    return index


def _extract_vmlinux(image: Path) -> Path:
    """Return the ELF kernel inside the bzImage image. QEMU boots that several seconds sooner."""
    elf = image.with_name("vmlinux")
    with host.lock_file(elf.with_suffix(".lock")):
        if not elf.exists():
            data = image.read_bytes()
            offset, length = struct.unpack_from("<II", data, PAYLOAD_FIELDS)
            start = (data[SETUP_SECTORS_FIELD] + 1) * 512 + offset
            payload = data[start : start + length - 4]  # without the trailing uncompressed size
            decompressor = "xz" if payload.startswith(b"\xfd7zXZ") else "zstd"
            partial = elf.with_suffix(".partial")
            partial.write_bytes(subprocess.check_output([decompressor, "-d"], input=payload))
            partial.rename(elf)
    return elf


def _make_job_script(machine: Machine, command: Sequence[str], shares: Sequence[Path]) -> str:
    """Return the shell script that in_guest/virtme-init runs."""
    quote = shlex.quote
    lines = ["set -e", 'modules="/lib/modules/$(uname -r)"', 'rm -rf "$modules"']
    lines.append(f"ln -s {quote(str(machine.relgate_ko))} {MODULE_LINK}")
    if not machine.image:
        index = _get_module_index(host.fetch_cached(machine.kernel), machine.relgate_ko)
        lines.append(f'ln -s {quote(str(index))} "$modules"')
    elif machine.module:
        lines.append(f'mkdir "$modules"; cp {MODULE_LINK} "$modules"; /sbin/depmod 2>/dev/null')
    for number, share in enumerate(shares):
        options = "version=9p2000.L,trans=virtio,access=any,msize=512000"
        lines.append(f"mount -t 9p -o {options} share{number} {quote(str(share))}")
    if host.ROOT.is_symlink():
        # Sandboxes hide the link's target, but not a bind mount of the target.
        alias, checkout = quote(str(host.ROOT)), quote(str(host.ROOT.resolve()))
        lines.append(f"rm {alias}; mkdir {alias}; mount -o rbind {checkout} {alias}")
    # The agent's unprivileged users must reach the build, even below a private home.
    lines.append(shlex.join(["chmod", "o+x", *map(str, host.BUILD.parents)]))
    lines.append(f"cd {quote(os.getcwd())}")
    environment = [f"PATH={PATH}", "HOME=/root", "LANG=C.UTF-8"]
    lines.append("exec " + shlex.join(["/usr/bin/env", "-i", *environment, *command]))
    return "\n".join(lines) + "\n"


def _get_cpu_arguments(machine: Machine) -> list[str]:
    if machine.icount:
        return ["-accel", "tcg", "-cpu", host.EMULATED_CPU, "-icount", "shift=0"]
    return host.get_accelerator_arguments()


@contextlib.contextmanager
def boot(
    machine: Machine,
    command: Sequence[str],
    console: Path,
    pcap: Path | None = None,
    **streams: Any,
) -> Iterator[subprocess.Popen]:
    """Start a guest. The process exits with command's status, or 255 if the guest crashes.

    streams are Popen options. stdout and stderr must be pipes or /dev/null, because QEMU reopens
    them several times.
    """
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="relgate-vm-")))
        shares = [share.resolve() for share in machine.shares]
        (directory / "job").write_text(_make_job_script(machine, command, shares))

        qemu = _get_cpu_arguments(machine) + stack.enter_context(
            network.create_nic(network.GUEST_MAC, pcap)
        )
        qemu += ["-set", f"chardev.console.path={console}", "-device", "virtio-rng-pci"]
        if machine.tpm:
            qemu += stack.enter_context(host.run_swtpm(directory / "tpm"))
        for number, share in enumerate(shares):
            qemu += ["-virtfs", f"local,path={share},mount_tag=share{number},security_model=none"]

        append = [f"harness={directory}", "loglevel=5", *QUICK_BOOT]
        if not machine.icount:
            append += QUICK_RUN
        image = machine.image or (host.fetch_cached(machine.kernel) / "vmlinuz").resolve()
        # Booting directly, QEMU would put the initrd over a TPM's larger ACPI tables.
        if not machine.image and not machine.tpm:
            qemu += ["-kernel", str(_extract_vmlinux(image))]

        virtme = [
            host.fetch_cached("venv") / "bin/python",
            Path(__file__).with_name("virtme_run.py"),
        ]
        virtme += ["--kimg", image, "--force-9p", "--force-initramfs"]
        virtme += ["--mods", "none" if machine.image else "auto"]
        virtme += ["--disable-kvm", "--disable-microvm", "--script-sh", "job"]
        virtme += ["--cpus", str(machine.cpus), "--memory", machine.memory]
        virtme += [f"--kopt={argument}" for argument in (*append, *machine.append)]
        virtme += ["--qemu-opts", *qemu, *machine.qemu]
        environment = os.environ | {"TMPDIR": str(directory)}
        yield stack.enter_context(host.spawn(virtme, env=environment, **streams))

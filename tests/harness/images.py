# SPDX-License-Identifier: Apache-2.0
"""Build small node images from Debian's kernel, BusyBox and curl."""

import dataclasses
import mmap
import re
import shutil
from pathlib import Path
from typing import Any

from . import host, machine
from .commands import run_command
from .operator_setup import to_yaml

GUEST_FILES = host.GUEST_FILES
BUSYBOX, LOADER = "/bin/busybox", "/lib64/ld-linux-x86-64.so.2"
APPLETS = ("sh", "cat", "head", "httpd")


def add_libraries(root: Path, program: Path | str) -> None:
    """Copy the shared libraries that the host's program needs into root."""
    for path in re.findall(r"=> (/.+) \(0x", run_command("ldd", program)):
        _copy_file(path, root / "lib/x86_64-linux-gnu" / Path(path).name)


def add_program(root: Path, program: Path | str, destination: str = "") -> None:
    """Copy the host's program to destination in root (default: the same path), with libraries."""
    _copy_file(program, root / Path(destination or program).relative_to("/"))
    _copy_file(LOADER, root / LOADER[1:])
    if program != BUSYBOX:
        add_libraries(root, program)


def _copy_file(source: Path | str, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def make_world_accessible(*directories: Path) -> None:
    """Set mode 0755 recursively: an app runs under its own uid, whatever the builder's umask."""
    for directory in directories:
        for path in directory.rglob("*"):
            if not path.is_symlink():
                path.chmod(0o755)


def make_root(root: Path, app: Path, *programs: str) -> Path:
    """Create a root with BusyBox, the host's programs, and app's scripts in /srv/cgi-bin."""
    for path in (BUSYBOX, *programs):
        add_program(root, path)
    for applet in APPLETS:
        (root / "bin" / applet).symlink_to("busybox")
    shutil.copytree(app, root / "srv/cgi-bin")
    make_world_accessible(root)
    return root


def make_build_command(
    root: Path | str, policy: Path, disk: Path, *options: str | Path, kernel: str = "6.12"
) -> list[str | Path]:
    """Return the "relgate-image build" command that writes disk."""
    cache = host.fetch_cached(kernel)
    return [
        *("relgate-image", "build", "--root", root, "--policy", policy),
        *("--kernel", cache / "vmlinuz", "--modules", cache / "modules"),
        *("--module", machine.Machine(kernel).relgate_ko, *options, disk),
    ]


@dataclasses.dataclass(frozen=True)
class Image:
    """A built disk image and its software release."""

    disk: Path
    release: str  # "software:HEX"

    def copy_with_changed_byte(self, disk: Path, find: bytes, replace: bytes) -> "Image":
        """Copy the image to disk, replacing the only occurrence of find. One byte may differ."""
        shutil.copy(self.disk, disk)
        with disk.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            offset = data.find(find)
            if offset < 0 or data.find(find, offset + 1) >= 0:
                raise host.HarnessError(f"{find!r} is not in the image exactly once")
            if sum(a != b for a, b in zip(find, replace, strict=True)) != 1:
                raise host.HarnessError(f"{find!r} and {replace!r} must differ in one byte")
            data[offset : offset + len(find)] = replace
        return Image(disk, "")


def build(
    disk: Path, root: Path, policy: dict[str, Any], *options: str | Path, kernel: str = "6.12"
) -> Image:
    """Build disk from root and policy. Without KVM, add the kernel's emulation arguments."""
    policy_file = disk.with_suffix(".yaml")
    policy_file.write_text(to_yaml(policy))
    if not host.is_kvm_usable():
        options += ("--append", " ".join(machine.QUICK_BOOT + machine.QUICK_RUN))
    release = run_command(*make_build_command(root, policy_file, disk, *options, kernel=kernel))
    return Image(disk, release.strip())

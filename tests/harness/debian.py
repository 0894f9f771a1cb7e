# SPDX-License-Identifier: Apache-2.0
"""A fresh Debian 12 machine with its own disk, kernel and systemd, and no host files.

The disk is built on the host, which has network access and runs compilers without emulation.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import guest, host, network
from .machine import QUICK_BOOT, QUICK_RUN, Machine

DISKS = host.BUILD / "e2e/debian"
TOOLS = ("debian-archive-keyring", "e2fsprogs", "mmdebstrap")
CHECKOUT = "/srv/relgate"
BASE_PACKAGES = "systemd-sysv udev linux-image-amd64 linux-headers-amd64 python3 ca-certificates"
FILES = {
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    # Unpacking an initramfs with every driver is slow under emulation.
    "etc/initramfs-tools/conf.d/harness": "MODULES=list\n",
    "etc/systemd/network/wired.network": "[Match]\nType=ether\n[Network]\nDHCP=ipv4\n",
    "etc/systemd/system/harness.service": """\
[Unit]
After=multi-user.target dev-virtio\\x2dports-harness.device
Wants=dev-virtio\\x2dports-harness.device
[Service]
User=root
ExecStart=/usr/bin/python3 -uIS /usr/local/lib/guest_agent.py
[Install]
WantedBy=multi-user.target
""",
}
COMMON_SCRIPT = """
    printf '%s\\n' virtio_pci virtio_blk ext4 crc32c_generic >>/etc/initramfs-tools/modules
    update-initramfs -u
    systemctl enable harness systemd-networkd
    systemctl mask apt-daily.timer apt-daily-upgrade.timer
"""
# The packages' dependencies become the only repository, and are left for the guest to install.
PACKAGES_SCRIPT = f"""
    apt-get install --yes --no-install-recommends dkms
    apt-get clean
    apt-get install --yes --download-only {CHECKOUT}/build/deb/*.deb
    mkdir /srv/packages
    cd /srv/packages
    mv /var/cache/apt/archives/*.deb .
    dpkg-scanpackages . >Packages
    echo 'deb [trusted=yes] file:/srv/packages ./' >/etc/apt/sources.list
"""
# Compile on the host, so that "make" in the guest has little to rebuild.
SOURCE_SCRIPT = f"""
    apt-get install --yes --no-install-recommends git
    git clone file:///srv/relgate.git {CHECKOUT}
    cd {CHECKOUT}
    tools/packaging/install-packages --for build
    make -j{os.cpu_count()} all man module KERNELRELEASE="$(ls /lib/modules)"
"""


def get_mmdebstrap_command() -> list[str]:
    """Return an mmdebstrap command that uses the host's apt proxy and validity settings.

    The command runs in its own mount namespace, so that a failure cannot leave /dev mounted below a
    directory that is then removed.
    """
    settings = subprocess.check_output(["apt-config", "dump", "--no-empty"], text=True)
    apt_options = re.findall(r"^Acquire::(?:Check-|https?::).*", settings, re.M | re.I)
    return [
        "unshare",
        "--mount",
        "mmdebstrap",
        "--quiet",
        *(f"--aptopt={line}" for line in apt_options),
    ]


def _make_disk(name: str, files: Path, script: str) -> None:
    """Build DISKS/name: bootstrap a root, copy in files, and run script in a chroot."""
    for path, text in FILES.items():
        (files / path).parent.mkdir(parents=True, exist_ok=True)
        (files / path).write_text(text)
    (files / "usr/local/lib").mkdir(parents=True)
    shutil.copy(Path(__file__).parent / "in_guest/guest_agent.py", files / "usr/local/lib")
    root, output = files.with_name("root"), DISKS / name
    command = [*get_mmdebstrap_command(), "--variant=minbase", f"--include={BASE_PACKAGES}"]
    command += ['--essential-hook=cp -r "$FILES/." "$1"']
    command += ['--customize-hook=chroot "$1" sh -ec "$SCRIPT"', "bookworm", str(root)]
    environment = os.environ | {"FILES": str(files), "SCRIPT": COMMON_SCRIPT + script}
    subprocess.run(command, env=environment, check=True, umask=0o022)

    (root / "etc/resolv.conf").write_text(f"nameserver {network.OUTSIDE}\n")
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    for link in ("vmlinuz", "initrd.img"):
        shutil.copy(root / link, output)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, output / "disk", "4G"], check=True)


@contextlib.contextmanager
def _create_staging_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="relgate-debian-", dir="/var/tmp") as directory:
        yield Path(directory, "files")


def make_packages_disk() -> None:
    """Build the "packages" disk, with the output of "make deb" in CHECKOUT/build/deb."""
    host.run_make("deb")
    with _create_staging_directory() as files:
        directory = files / CHECKOUT[1:] / "build/deb"
        directory.mkdir(parents=True)
        for package in (host.BUILD / "deb").glob("*.deb"):
            shutil.copy(package, directory)
        _make_disk("packages", files, PACKAGES_SCRIPT)


def make_source_disk() -> None:
    """Build the "source" disk, with the last commit cloned and compiled in CHECKOUT."""
    with _create_staging_directory() as files:
        # A local clone would keep this checkout's object alternates, which the guest lacks.
        clone = ["git", "clone", "-q", "--bare", "--no-local", host.ROOT, files / "srv/relgate.git"]
        subprocess.run(clone, check=True)
        _make_disk("source", files, SOURCE_SCRIPT)


@contextlib.contextmanager
def start(name: str, logs: Path) -> Iterator[guest.Guest]:
    """Boot DISKS/name. Writes survive a reboot, and are discarded when the with block ends."""
    disk = DISKS / name
    logs.mkdir(parents=True, exist_ok=True)
    append = ["root=/dev/vda", "console=ttyS0", "loglevel=5", *QUICK_BOOT, *QUICK_RUN]
    command = [host.QEMU, "-m", "2G", "-smp", "2", *host.get_accelerator_arguments(), "-nodefaults"]
    command += ["-display", "none", "-serial", f"file:{logs}/console", "-device", "virtio-rng-pci"]
    command += ["-kernel", str(disk / "vmlinuz"), "-initrd", str(disk / "initrd.img")]
    command += ["-drive", f"if=virtio,format=raw,snapshot=on,file={disk}/disk"]
    command += ["-append", " ".join(append), "-device", "virtio-serial-pci"]
    with (
        network.create_nic(network.GUEST_MAC, logs / "wire.pcap") as nic,
        guest.AgentPort() as port,
    ):
        with host.spawn([*command, *nic, *port.qemu], pass_fds=[port.qemu_socket.fileno()]):
            yield port.attach(Machine(kernel="6.1"), logs)

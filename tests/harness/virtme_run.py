# SPDX-License-Identifier: Apache-2.0
"""virtme-run, tuned for emulation. It runs in the cache's venv, whose version is pinned.

virtme-ng's own init starts udev on an uncached root, which takes half a minute without KVM.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from virtme import mkinitramfs, resources, virtmods
from virtme.commands import run

# An overlay of the host's files, cached and read-only, and a tmpfs for the guest's writes.
# The tmpfs is also visible at /root/.changes.
mkinitramfs._MOUNT_ROOT_HOST = """
mount -t 9p -o ro,version=9p2000.L,trans=virtio,access=any,msize=512000,cache=loose /dev/root /var
mount -t tmpfs -o mode=755 tmpfs /tmproot
mkdir /tmproot/upper /tmproot/work
mount -t overlay -o lowerdir=/var,upperdir=/tmproot/upper,workdir=/tmproot/work root /newroot
mkdir -p /newroot/root/.changes
mount -o bind /tmproot/upper /newroot/root/.changes
"""
virtmods.MODALIASES[:] = "virtio_pci 9pnet_virtio 9p overlay virtio_console virtio_net".split()
resources.find_guest_tools = lambda: str(Path(__file__).with_name("in_guest"))


def install_unpacked(archive, modules, install=mkinitramfs.install_modules):
    """Decompress the initramfs modules on the host, which is faster than in the guest."""
    with tempfile.TemporaryDirectory() as directory:
        copies = [shutil.copy(module, directory) for module in modules]
        if packed := [copy for copy in copies if copy.endswith(".xz")]:
            subprocess.run(["xz", "-d", *packed], check=True)
        install(archive, [copy.removesuffix(".xz") for copy in copies])


mkinitramfs.install_modules = install_unpacked

sys.exit(run.main())

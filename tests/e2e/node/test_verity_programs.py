# SPDX-License-Identifier: Apache-2.0
"""A node sealed on a dm-verity root executes programs only from verity volumes."""

import json

import pytest

VOLUME = """
    modprobe -a loop dm-verity squashfs
    export DM_DISABLE_UDEV=1
    mkdir /run/volume /run/tree; cd /run/tree
    mkdir usr etc dev proc sys run host mnt
    cp /bin/busybox true
    ln -s usr/lib usr/lib64 .
    gensquashfs -q -c gzip -D . /run/data
    truncate -s '>1M' /run/data
    veritysetup format --root-hash-file /run/root-hash /run/data /run/hashes
    veritysetup open --root-hash-file /run/root-hash /run/data volume /run/hashes
    mount -o ro /dev/dm-0 /run/volume
    for directory in usr etc dev proc sys run; do
        mount --rbind /$directory /run/volume/$directory
    done
    mount --bind / /run/volume/host
    cp true /run/true
"""

# One process makes all attempts, because the guest's own programs cannot start after the seal.
ATTEMPTS = """
    import ctypes, errno, json, mmap, os, shutil, subprocess
    libc = ctypes.CDLL(None, use_errno=True)
    relgatectl = "/host" + shutil.which("relgatectl")
    os.chroot("/run/volume")

    def check_errno(result):
        if result:
            raise OSError(ctypes.get_errno(), "")

    def run(path):
        subprocess.run(["true"], executable=path, check=True, close_fds=False)

    def run_from_memory():
        fd = os.memfd_create("true", 0)
        os.write(fd, open("/true", "rb").read())
        run(f"/proc/self/fd/{fd}")

    def map_file(path, protection):
        return mmap.mmap(os.open(path, os.O_RDONLY), 4096, mmap.MAP_PRIVATE, protection)

    def make_executable(path):
        area = map_file(path, mmap.PROT_READ | mmap.PROT_WRITE)
        start = ctypes.byref(ctypes.c_char.from_buffer(area))
        check_errno(libc.mprotect(start, 4096, mmap.PROT_READ | mmap.PROT_EXEC))

    attempts = {
        "run volume": lambda: run("/true"),
        "map volume": lambda: map_file("/true", mmap.PROT_EXEC),
        "protect volume": lambda: make_executable("/true"),
        "read copy": lambda: map_file("/run/true", mmap.PROT_READ),
        "run copy": lambda: run("/run/true"),
        "map copy": lambda: map_file("/run/true", mmap.PROT_EXEC),
        "protect copy": lambda: make_executable("/run/true"),
        "run memory": run_from_memory,
        "mount": lambda: check_errno(libc.mount(b"none", b"/mnt", b"tmpfs", 0, None)),
        "unmount": lambda: check_errno(libc.umount2(b"/mnt", 0)),
        "change table": lambda: open("/dev/mapper/control", "rb"),
    }

    def get_outcome(attempt):
        try:
            attempt()
        except OSError as error:
            return errno.errorcode[error.errno]
        return "done"

    before = {name: get_outcome(attempt) for name, attempt in attempts.items()}
    attempts["mount"]()
    subprocess.run([relgatectl, "seal"], check=True, stdout=subprocess.DEVNULL)
    after = {name: get_outcome(attempt) for name, attempt in attempts.items()}
    print(json.dumps([before, after]))
"""


@pytest.mark.kernels("6.1", "6.12")
@pytest.mark.machine(tpm=True)
def test_seal_on_verity_root_executes_only_from_verity_volumes(guest):
    guest.needs_reboot = True
    guest.start_relgate("role: worker")
    guest.run(VOLUME)
    before, after = json.loads(guest.run_python(ATTEMPTS).stdout)

    allowed = {"run volume", "map volume", "protect volume", "read copy"}
    assert set(before.values()) == {"done"}, before
    assert after == {name: "done" if name in allowed else "EPERM" for name in before}

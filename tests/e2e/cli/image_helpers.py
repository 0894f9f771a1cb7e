# SPDX-License-Identifier: Apache-2.0
"""Helpers for tests of relgate-image build and measure."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile

from harness import images
from harness.commands import make_command, run_command
from harness.model_files import encode_safetensors

POLICY = "role: worker\nlog: http://192.0.2.1/\ninfrastructure: [{service: dhcp}]\n"


class ImageBuilder:
    """A root directory, a /models volume and a policy, and the disk that is built from them."""

    def __init__(self, directory):
        self.directory = directory
        self.root, self.models = directory / "root", directory / "models"
        self.policy, self.disk = directory / "policy.yaml", directory / "disk.img"
        (self.root / "etc").mkdir(parents=True)
        (self.root / "etc/motd").write_text("hello\n")
        self.models.mkdir()
        (self.models / "weights").write_bytes(hashlib.shake_128().digest(50_000))
        self.policy.write_text(POLICY)

    def make_build_command(self, *options, root=None):
        volume = ("--volume", f"/models={self.models}")
        return images.make_build_command(
            root or self.root, self.policy, self.disk, *volume, *options
        )

    def build(self, *options, root=None):
        return run_command(*self.make_build_command(*options, root=root))

    def get_refusal(self, *options, root=None):
        """Assert that the build exits with 2 and leaves no disk. Return stderr."""
        result = subprocess.run(
            make_command(*self.make_build_command(*options, root=root)), capture_output=True
        )
        assert (result.returncode, result.stdout) == (2, b""), result.stderr
        assert not list(self.directory.glob("disk*"))
        return result.stderr.decode()

    def list_partitions(self):
        """Return each partition's (offset, size) in bytes."""
        table = json.loads(run_command("sfdisk", "--json", self.disk))["partitiontable"]
        return [(512 * entry["start"], 512 * entry["size"]) for entry in table["partitions"]]

    def extract_partition(self, index):
        """Copy the partition with this index to a file, and return the file's path."""
        start, size = self.list_partitions()[index]
        with self.disk.open("rb") as disk:
            (self.directory / "partition").write_bytes(os.pread(disk.fileno(), size, start))
        return self.directory / "partition"

    def open_root_volume(self):
        """Return the root volume as a TarFile, converted by sqfs2tar rather than by relgate."""
        archive = subprocess.check_output(["sqfs2tar", self.extract_partition(1)])
        return tarfile.open(fileobj=io.BytesIO(archive))

    def declare_model(self, path, digest):
        """Write a policy with one app, whose model has this path and digest."""
        model = f"{{path: {path}, sha256: {digest}}}"
        (self.root / "bin").mkdir(exist_ok=True)
        shutil.copy(images.BUSYBOX, self.root / "bin/x")
        self.policy.write_text(POLICY + f"apps: {{llm: {{command: [x], model: {model}}}}}\n")

    def declare_data_model(self, data=b"weights"):
        """Makes /models a volume that can be withheld."""
        (self.models / "weights").unlink()
        (self.models / "model.safetensors").write_bytes(encode_safetensors(data))
        self.declare_model("/models/model.safetensors", sha256_hex(encode_safetensors(data)))

    def measure(self):
        return subprocess.run(
            make_command("relgate-image", "measure", self.disk), capture_output=True
        )


def make_tar(entries):
    """Return a tar archive. Each value is file content, a symlink target, or None (directory)."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for name, value in entries.items():
            info = tarfile.TarInfo(name)
            info.mtime, info.uid = 1234, 56
            if isinstance(value, str):
                info.type, info.linkname = tarfile.SYMTYPE, value
            elif value is None:
                info.type = tarfile.DIRTYPE
            else:
                info.size = len(value)
            archive.addfile(info, io.BytesIO(value) if info.size else None)
    return output.getvalue()


def sha256_hex(data):
    return hashlib.sha256(data).hexdigest()


def read_member(volume, name):
    return volume.extractfile(name).read()

# SPDX-License-Identifier: Apache-2.0
"""relgate-image build: container images unpack as with umoci, and app commands must exist."""

import gzip
import io
import json
import os
import random
import shutil
import stat
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import images
from harness.commands import run_command
from image_helpers import POLICY, make_tar, read_member, sha256_hex

pytestmark = pytest.mark.unsanitized

MEDIA_TYPE = "application/vnd.oci.image."
TAG_ANNOTATION = "org.opencontainers.image.ref.name"
STATIC_PROGRAM, DYNAMIC_PROGRAM = Path(images.BUSYBOX).read_bytes(), Path("/bin/true").read_bytes()
ELF_MACHINE_OFFSET, EM_AARCH64 = 18, 183
VOLUMES_PER_BUILD = 6


class OciLayout:
    """An OCI layout in a directory."""

    def __init__(self, directory):
        self.directory, self.source = directory, f"oci:{directory}"
        (directory / "blobs/sha256").mkdir(parents=True)
        (directory / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def add_blob(self, kind, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        (self.directory / "blobs/sha256" / sha256_hex(content)).write_bytes(content)
        digest = f"sha256:{sha256_hex(content)}"
        return {"mediaType": MEDIA_TYPE + kind, "digest": digest, "size": len(content)}

    def add_image(self, *layers, architecture="amd64"):
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{sha256_hex(layer)}" for layer in layers]}
        config = {"architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs}
        manifest = {
            "schemaVersion": 2,
            "config": self.add_blob("config.v1+json", config),
            "layers": [self.add_blob("layer.v1.tar+gzip", gzip.compress(each)) for each in layers],
        }
        return self.add_blob("manifest.v1+json", manifest)

    def write_index(self, descriptors_by_tag):
        manifests = [
            descriptor | {"annotations": {TAG_ANNOTATION: tag}}
            for tag, descriptor in descriptors_by_tag.items()
        ]
        index = {"schemaVersion": 2, "manifests": manifests}
        (self.directory / "index.json").write_text(json.dumps(index))

    def copy_with_skopeo(self, tag, destination, *options):
        run_command(
            "skopeo", "--insecure-policy", "copy", *options, f"{self.source}:{tag}", destination
        )


@pytest.fixture
def layout(tmp_path):
    return OciLayout(tmp_path / "layout")


def build_and_read(builder, source, path="app/main"):
    builder.build(root=source)
    content = read_member(builder.open_root_volume(), path)
    builder.disk.unlink()
    return content


def read_archive(path):
    with tarfile.open(path) as archive:
        return {member.name: read_member(archive, member) for member in archive if member.isfile()}


def test_image_build_docker_archive_equals_oci_layout(builder, layout):
    layers = make_tar({"app/main": b"old", "app/removed": b"1"}), make_tar({"app/main": b"new"})
    layout.write_index({"a": layout.add_image(*layers, make_tar({"app/.wh.removed": b""}))})
    saved, compressed = builder.directory / "saved.tar", builder.directory / "saved.tar.gz"
    layout.copy_with_skopeo("a", f"docker-archive:{saved}:agent.test/app:1")
    compressed.write_bytes(gzip.compress(saved.read_bytes()))
    release = builder.build(root=layout.source)
    assert [name for name in builder.open_root_volume().getnames() if "app/" in name] == [
        "app/main"
    ]
    for source in saved, compressed, f"docker-archive:{saved}:agent.test/app:1", f"oci:{saved}:1":
        assert builder.build(root=source) == release


def test_image_build_docker_archive_with_several_images_needs_tag(builder, layout):
    files, manifest, saved = {}, [], builder.directory / "saved.tar"
    layout.write_index(
        {tag: layout.add_image(make_tar({"app/main": tag.encode()})) for tag in "ab"}
    )
    for tag in "ab":
        layout.copy_with_skopeo(tag, f"docker-archive:{saved}:app:{tag}")
        files |= read_archive(saved)
        manifest += json.loads(files["manifest.json"])
        saved.unlink()
    saved.write_bytes(make_tar(files | {"manifest.json": json.dumps(manifest).encode()}))
    assert "tags: docker.io/library/app:a, docker.io/library/app:b" in builder.get_refusal(
        root=saved
    )
    assert build_and_read(builder, f"oci:{saved}:app:b") == b"b"


def test_image_build_docker_archive_with_altered_layer_is_refused(builder, layout):
    layout.write_index({"a": layout.add_image(make_tar({"app/main": b"original"}))})
    saved = builder.directory / "saved.tar"
    layout.copy_with_skopeo("a", f"docker-archive:{saved}")
    saved.write_bytes(saved.read_bytes().replace(b"original", b"modified"))
    assert "layer 1: the uncompressed digest is" in builder.get_refusal(root=saved)


def write_combined_archive(layout, images_by_tag):
    """As Docker 25 saves: an OCI layout, and a manifest.json that names the same blobs."""

    def get_blob_path(descriptor):
        return "blobs/" + descriptor["digest"].replace(":", "/")

    entries = []
    for tag, descriptor in images_by_tag.items():
        manifest = json.loads((layout.directory / get_blob_path(descriptor)).read_bytes())
        layers = list(map(get_blob_path, manifest["layers"]))
        entries += [
            {"Config": get_blob_path(manifest["config"]), "RepoTags": [tag], "Layers": layers}
        ]
    (layout.directory / "manifest.json").write_text(json.dumps(entries))
    (layout.directory / "repositories").write_text("{}")
    return shutil.make_archive(layout.directory, "tar", layout.directory)


def test_image_build_combined_archive_equals_oci_layout(builder, layout):
    layers = make_tar({"app/main": b"old", "app/removed": b"1"}), make_tar({"app/.wh.removed": b""})
    image, other = layout.add_image(*layers), layout.add_image(make_tar({"app/main": b"other"}))
    layout.write_index({"1": image})
    release = builder.build(root=layout.source)
    saved = write_combined_archive(layout, {"app:1": image})
    for source in saved, f"oci:{saved}", f"docker-archive:{saved}:app:1", layout.directory:
        assert builder.build(root=source) == release

    layout.write_index({"1": image, "2": other})
    saved = write_combined_archive(layout, {"app:1": image, "app:2": other})
    assert build_and_read(builder, f"oci:{saved}:app:2") == b"other"
    assert "tags: app:1, app:2" in builder.get_refusal(root=saved)


def test_image_build_combined_archive_from_arm64_host_selects_amd64(builder, layout):
    """manifest.json lists only the host's platform, and other platforms' blobs may be absent."""
    amd64, arm64, absent = (
        layout.add_image(make_tar({"app/main": name.encode()}), architecture=name)
        | {"platform": {"os": "linux", "architecture": name}}
        for name in ("amd64", "arm64", "s390x")
    )
    (layout.directory / "blobs" / absent["digest"].replace(":", "/")).unlink()
    index = layout.add_blob("index.v1+json", {"manifests": [absent, arm64, amd64]})
    layout.write_index({"docker.io/library/app:1": index})
    saved = write_combined_archive(layout, {"app:1": arm64})
    for source in saved, f"oci:{saved}:app:1":
        assert build_and_read(builder, source) == b"amd64"


def test_image_build_content_addressed_model_with_manifest_is_accepted(builder):
    shard_name = f"{sha256_hex(b'weights')}.safetensors"
    (builder.models / shard_name).write_bytes(b"weights")
    (builder.models / "manifest.json").write_text(json.dumps({"shards": [shard_name]}))
    builder.build()
    assert read_volume(builder, "/models").keys() == {shard_name, "manifest.json", "weights"}


def test_image_build_image_packaging_never_becomes_root(builder, layout):
    layout.write_index({"a": layout.add_image(make_tar({"app/main": b"1"}))})
    saved, directory = builder.directory / "saved.tar", builder.directory / "skopeo-dir"
    layout.copy_with_skopeo("a", f"dir:{directory}")
    layout.copy_with_skopeo("a", f"docker-archive:{saved}")
    saved.write_bytes(make_tar(read_archive(saved) | {"manifest.json": b"["}))
    shutil.copytree(layout.directory, builder.directory / "parent/layout")
    for source in directory, saved, builder.directory / "parent":
        assert "the source is a container image" in builder.get_refusal(root=source)
    (builder.root / "manifest.json").write_text('{"name": "web application"}')
    assert build_and_read(builder, builder.root, "etc/motd") == b"hello\n"


def test_image_build_empty_root_is_refused(builder, layout):
    removed = make_tar({"app/main": b"1"}), make_tar({".wh.app": b""})
    layout.write_index({"none": layout.add_image(), "removed": layout.add_image(*removed)})
    directory, archive = builder.directory / "empty", builder.directory / "directories.tar"
    directory.mkdir()
    archive.write_bytes(make_tar({"usr/bin": None, "bin": "usr/bin"}))
    for source in directory, archive, f"{layout.source}:none", f"{layout.source}:removed":
        assert "holds no regular file" in builder.get_refusal(root=source)


def test_image_build_empty_layer_is_accepted(builder, layout):
    layout.write_index({"a": layout.add_image(b"", make_tar({"app/main": b"1"}), make_tar({}))})
    assert build_and_read(builder, layout.source) == b"1"


def test_image_build_other_architecture_is_refused(builder, layout):
    layout.write_index({"a": layout.add_image(make_tar({"app/main": b"1"}), architecture="arm64")})
    saved = builder.directory / "saved.tar"
    layout.copy_with_skopeo("a", f"docker-archive:{saved}")
    for source in layout.source, saved:
        assert "no image is for linux/amd64 (found: linux/arm64)" in builder.get_refusal(
            root=source
        )


def test_image_build_multi_platform_index_selects_baseline_amd64(builder, layout):
    manifests = [
        layout.add_image(make_tar({"app/main": f"{name}{variant}".encode()}), architecture=name)
        | {"platform": {"os": "linux", "architecture": name, "variant": variant}}
        for name, variant in (("arm64", "v8"), ("amd64", "v3"), ("amd64", ""))
    ]
    layout.write_index({"a": layout.add_blob("index.v1+json", {"manifests": manifests})})
    assert build_and_read(builder, layout.source) == b"amd64"


def test_image_build_several_tags_selects_by_tag(builder, layout):
    old, new = (layout.add_image(make_tar({"app/main": content})) for content in (b"old", b"new"))
    layout.write_index({"2.0": new, "latest": new})
    assert build_and_read(builder, layout.source) == b"new"

    layout.write_index({"registry.test:5000/app:latest": old, "2.0": new, "latest": new})
    assert "2 images are for linux/amd64; choose one" in builder.get_refusal(root=layout.source)
    assert 'no image has the tag "3.0"' in builder.get_refusal(root=f"{layout.source}:3.0")
    assert build_and_read(builder, f"{layout.source}:latest") == b"new"
    assert build_and_read(builder, f"{layout.source}:registry.test:5000/app:latest") == b"old"


def test_image_build_directory_over_link_follows_it_only_across_sources(builder, layout):
    lower = {"usr/lib/base": b"1", "lib": "usr/lib", "data": "usr/lib"}
    upper = {"data": None, "data/.wh..wh..opq": b"", "data/index": b"2"}
    layout.write_index({"a": layout.add_image(make_tar(lower), make_tar(upper))})
    (builder.root / "lib").mkdir()
    (builder.root / "lib/extra").write_bytes(b"3")
    builder.build("--root", builder.root, root=layout.source)
    files = {member.name for member in builder.open_root_volume() if member.isfile()}
    assert {"usr/lib/base", "usr/lib/extra", "data/index"} <= files
    assert "usr/lib/index" not in files


def generate_layer(rng, file_paths):
    """Return a random layer whose paths often collide. Appends hard link targets to file_paths."""

    def generate_path():
        return "/".join(rng.choices("abc", k=rng.randint(1, 3)))

    output = io.BytesIO()
    kinds = ["directory", "file", "symlink", "hard link", "whiteout", "opaque", "fifo"]
    with tarfile.open(fileobj=output, mode="w") as archive:
        for kind in rng.choices(kinds, [6, 4, 3, 1, 2, 2, 0.5], k=rng.randint(1, 7)):
            path, content = Path(generate_path()), b""
            entry = tarfile.TarInfo(rng.choice(["", "", "./", "/", "a/../"]) + str(path))
            entry.mode, entry.uid = rng.choice([0o755, 0o750, 0o700]), rng.randrange(3)
            if kind == "file":
                content = rng.randbytes(4)
                file_paths.append(entry.name)
            elif kind == "symlink":
                entry.type = tarfile.SYMTYPE
                entry.linkname = rng.choice(["", "/", "../", "c/../"]) + generate_path()
            elif kind == "hard link" and file_paths:
                entry.type, entry.linkname = tarfile.LNKTYPE, rng.choice(file_paths)
            elif kind == "whiteout":
                entry.name = str(path.with_name(f".wh.{path.name}"))
            elif kind == "opaque":
                entry.name = str(path.with_name(".wh..wh..opq"))
            else:
                entry.type = tarfile.FIFOTYPE if kind == "fifo" else tarfile.DIRTYPE
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return output.getvalue()


def unpack_with_umoci(layout, tag, directory):
    """Return the expected volume contents, or None if umoci refuses the image."""
    command = ["umoci", "raw", "unpack", "--image", f"{layout.directory}:{tag}", directory]
    if subprocess.run(command, capture_output=True, umask=0o022).returncode:
        return None
    expected = {}
    for parent, directories, files in os.walk(directory):
        for path in (Path(parent, name) for name in directories + files):
            status, name = path.lstat(), str(path.relative_to(directory))
            if path.is_symlink():
                expected[name] = os.readlink(path)
            elif not path.is_fifo():
                content = path.read_bytes() if path.is_file() else None
                expected[name] = (stat.S_IMODE(status.st_mode), status.st_uid, content)
    return expected


def read_volume(builder, mount):
    volume_argument = builder.disk.read_bytes().split(f"relgate.volume={mount},".encode())[1]
    table = json.loads(run_command("sfdisk", "--json", builder.disk))["partitiontable"]
    index = [entry["name"] for entry in table["partitions"]].index(
        f"relgate-{volume_argument[:24].decode()}"
    )
    archive = subprocess.check_output(["sqfs2tar", builder.extract_partition(index)])
    with tarfile.open(fileobj=io.BytesIO(archive)) as volume:
        return {
            member.name: member.linkname
            if member.issym()
            else (member.mode, member.uid, read_member(volume, member) if member.isfile() else None)
            for member in volume
        }


@pytest.mark.parametrize("seed", range(4))
def test_image_build_random_layers_equal_umoci(builder, layout, seed):
    rng, descriptors, expected, refused = random.Random(seed), {}, {}, []
    for tag in map(str, range(100)):
        file_paths = []
        layers = [generate_layer(rng, file_paths) for _ in range(rng.randint(2, 4))]
        descriptors[tag] = layout.add_image(*layers)
        layout.write_index(descriptors)
        files = unpack_with_umoci(layout, tag, builder.directory / f"umoci-{tag}")
        if files is None:
            refused.append(tag)
        else:
            expected[tag] = files
        if len(expected) == VOLUMES_PER_BUILD:
            break
    assert len(expected) == VOLUMES_PER_BUILD
    for tag in refused:
        assert ": layer " in builder.get_refusal(root=f"{layout.source}:{tag}")
    builder.build(*(f"--volume=/v{tag}={layout.source}:{tag}" for tag in expected))
    assert {tag: read_volume(builder, f"/v{tag}") for tag in expected} == expected


def make_cpio_with_hard_link():
    """Return a newc archive with two links to one file. Only the last link has the content."""
    archive = b""
    for name, content in (b"first", b""), (b"last", b"data"), (b"TRAILER!!!", b""):
        fields = [1, stat.S_IFREG | 0o644, 0, 0, 2, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0]
        archive += b"070701" + b"".join(b"%08x" % field for field in fields) + name + b"\0"
        archive += bytes(-len(archive) % 4) + content
    return archive


def make_tar_with_hard_link():
    """Return a pax archive with two links to one file. Only the last link has the content."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=tarfile.PAX_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo("first"))
        link = tarfile.TarInfo("last")
        link.type, link.linkname, link.size = tarfile.LNKTYPE, "first", 4
        link.pax_headers = {"size": "4"}
        archive.addfile(link, io.BytesIO(b"data"))
    return output.getvalue()


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.parametrize(
    ("make_archive", "error"),
    [
        (make_cpio_with_hard_link, "Unrecognized archive format"),
        (make_tar_with_hard_link, "the hard link last has 4 bytes of data"),
    ],
)
def test_image_build_hard_link_with_data_is_refused(builder, layout, make_archive, error, is_layer):
    (path := builder.directory / "archive").write_bytes(make_archive())
    layout.write_index({"a": layout.add_image(make_archive())})
    assert error in builder.get_refusal(root=layout.source if is_layer else path)


def install_files(directory, files):
    """A value is an executable's content, (content, mode), or a symbolic link's target."""
    for name, value in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, str):
            path.symlink_to(value)
        else:
            content, mode = value if isinstance(value, tuple) else (value, 0o755)
            path.write_bytes(content)
            path.chmod(mode)


def write_apps(builder, apps):
    builder.policy.write_text(f"{POLICY}apps: {json.dumps(apps)}\n")


def test_image_build_runnable_commands_are_accepted(builder):
    install_files(builder.models, {"bin/server": STATIC_PROGRAM})
    root_files = {
        "bin": "usr/bin",
        "usr/bin/sh": STATIC_PROGRAM,
        "usr/bin/env": "sh",
        "usr/bin/true": DYNAMIC_PROGRAM,
        "usr/local/bin/true": (b"skipped: not executable", 0o644),
        "usr/bin/server": "/models/bin/server",
        "lib64/ld-linux-x86-64.so.2": Path(images.LOADER).read_bytes(),
        "opt/app/script": b"#! /usr/bin/env -S sh -e\n",
        "opt/app/bare": b"exec server\n",
    }
    install_files(builder.root, root_files)
    apps = {
        "dynamic": {"command": ["true"]},
        "volume": {"backend": ["server"]},
        "path": {"command": ["script"], "env": {"PATH": "/missing:/opt/app:/bin"}},
        "relative": {"command": ["opt/app/bare"]},
    }
    write_apps(builder, apps)
    assert builder.build().startswith("software:")


ARM_PROGRAM = bytearray(STATIC_PROGRAM)
struct.pack_into("<H", ARM_PROGRAM, ELF_MACHINE_OFFSET, EM_AARCH64)
UNRUNNABLE_COMMANDS = {
    "missing": ("/bin/app", {}, "/bin/app: no such file in the image"),
    "outside-path": ("app", {"opt/app": STATIC_PROGRAM}, "app is not in the image's PATH"),
    "directory": ("/etc", {}, "/etc is not a regular file"),
    "link-to-host": ("app", {"bin/app": "/bin/true"}, "link to /bin/true leads to no file"),
    "owner-only": ("app", {"bin/app": (STATIC_PROGRAM, 0o744)}, "has mode 744"),
    "private-directory": ("/root/app", {"root/app": STATIC_PROGRAM}, "root has mode 700"),
    "under-tmpfs": ("/tmp/app", {"tmp/app": STATIC_PROGRAM}, "/tmp/app: no such file"),
    "under-volume": ("/models/app", {"models/app": STATIC_PROGRAM}, "/models/app: no such file"),
    "arm64": ("app", {"bin/app": bytes(ARM_PROGRAM)}, "not for x86-64 (ELF class 2, machine 183)"),
    "mach-o": ("app", {"bin/app": b"\xcf\xfa\xed\xfe\x0c\0\0\1"}, "neither an ELF program nor"),
    "no-loader": ("app", {"bin/app": DYNAMIC_PROGRAM}, "the ELF interpreter of /bin/app: /lib64/"),
    "no-interpreter": ("app", {"bin/app": b"#!/bin/bash\n"}, "/bin/bash: no such file"),
    "crlf": ("app", {"bin/app": b"#!/bin/sh\r\n", "bin/sh": STATIC_PROGRAM}, "/bin/sh\\x0d: no"),
    "env": (
        "app",
        {"bin/app": b"#!/bin/env python3\n", "bin/env": STATIC_PROGRAM},
        "python3 is not in the image's PATH",
    ),
    "unreadable-script": ("app", {"bin/app": (b"#!/bin/sh\n", 0o711)}, "cannot read it"),
    "own-interpreter": ("app", {"bin/app": b"#!/bin/app\n"}, "interpreters nest over 5 deep"),
}


@pytest.mark.parametrize("case", UNRUNNABLE_COMMANDS)
def test_image_build_unrunnable_command_is_refused(builder, case):
    command, files, reason = UNRUNNABLE_COMMANDS[case]
    (builder.root / "root").mkdir(0o700)
    install_files(builder.root, files)
    write_apps(builder, {"llm": {"command": [command]}})
    message = builder.get_refusal()
    assert "the command of app llm cannot run: " in message and reason in message

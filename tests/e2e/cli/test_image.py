# SPDX-License-Identifier: Apache-2.0
"""relgate-image build and measure. Nothing here boots."""

import contextlib
import gzip
import hashlib
import json
import os
import pty
import py_compile
import re
import shutil
import struct
import subprocess
import time

import pytest

from harness import host
from harness.commands import make_command, run_command
from harness.machine import Machine
from harness.operator_setup import make_signer
from image_helpers import POLICY, ImageBuilder, make_tar, read_member, sha256_hex

pytestmark = pytest.mark.unsanitized

SIGNATURE_MARKER = b"~Module signature appended~\n"
ERASE_LINE = "\r\x1b[K"
RANDOM_BYTES, BLOCK_SIZE = hashlib.shake_256().digest(300_000), 128 * 1024
# squashfs encodes incompressible, compressible, sparse, tail and duplicate data differently.
SAMPLE_FILES = {
    "a/mixed": RANDOM_BYTES[:BLOCK_SIZE] + bytes(BLOCK_SIZE) + b"text" * BLOCK_SIZE + b"tail",
    "a.b": RANDOM_BYTES,
    "a/copy é": RANDOM_BYTES,
    "block": RANDOM_BYTES[:BLOCK_SIZE],
    "none": b"",
    "zeros": bytes(BLOCK_SIZE + 5),
}


def make_oci_layout(*layers):
    """Return {path: content} for an OCI layout with one amd64 image of these layers."""
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def add_blob(data):
        digest = sha256_hex(data)
        files[f"blobs/sha256/{digest}"] = data
        return {"digest": f"sha256:{digest}", "size": len(data)}

    manifest = {"layers": [add_blob(gzip.compress(make_tar(layer))) for layer in layers]}
    amd64 = add_blob(json.dumps(manifest).encode())
    arm64 = add_blob(b"{}") | {"platform": {"os": "linux", "architecture": "arm64"}}
    return files | {"index.json": json.dumps({"manifests": [arm64, amd64]}).encode()}


def test_image_build_same_inputs_produce_identical_disk(builder, tmp_path_factory, monkeypatch):
    release = builder.build()
    other = ImageBuilder(tmp_path_factory.mktemp("elsewhere"))
    os.utime(other.root / "etc/motd", (1, 1))
    other.policy.write_text("# The same\r\n" + "".join(reversed(POLICY.splitlines(True))))
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "99")
    build_time = int(builder.disk.stat().st_mtime)
    host.wait_for(lambda: time.time() > build_time + 2, "FAT's clock to tick")
    assert other.build() == release == run_command("relgate-image", "measure", other.disk)
    assert other.disk.read_bytes() == builder.disk.read_bytes()


def test_image_build_any_changed_input_changes_release(builder):
    releases = [builder.build(), builder.build("--append", "x"), builder.build("--module", "crc7")]
    for path in (builder.root / "etc/motd", builder.models / "weights"):
        path.write_bytes(b"H" + path.read_bytes()[1:])
        releases.append(builder.build())
    (builder.root / "etc/motd").chmod(0o660)
    releases.append(builder.build())
    builder.policy.write_text(POLICY.replace("2.1", "2.2"))
    releases.append(builder.build())
    assert len(set(releases)) == len(releases)


def test_image_measure_checks_volumes_and_lists_withheld(builder):
    builder.declare_data_model(RANDOM_BYTES)
    release = builder.build()
    disk_bytes = builder.disk.read_bytes()
    (root, _), (models, size) = builder.list_partitions()[1:]
    for offset, mount in ((root + 5000, "/"), (models, "/models"), (models + size - 1, "/models")):
        builder.disk.write_bytes(
            disk_bytes[:offset] + bytes([disk_bytes[offset] ^ 1]) + disk_bytes[offset + 1 :]
        )
        result = builder.measure()
        assert (result.returncode, result.stdout) == (1, b"")
        assert f"the volume {mount} does not match its hash" in result.stderr.decode()

    assert builder.build("--withhold", "/models") == release
    assert (
        RANDOM_BYTES[1000:1064] in disk_bytes
        and RANDOM_BYTES[1000:1064] not in builder.disk.read_bytes()
    )
    measurement = json.loads(run_command("relgate-image", "measure", "--json", builder.disk))
    unpublished = ["/models", "the model /models/model.safetensors"]
    assert measurement == {"software": release.strip().split(":")[1], "unpublished": unpublished}


@pytest.mark.parametrize("blocks", [0, 127, 128, 128 * 128], ids=lambda blocks: f"{blocks} blocks")
def test_image_build_hash_tree_equals_veritysetup(builder, blocks):
    (builder.models / "weights").write_bytes(os.urandom(4096 * blocks))
    builder.build()
    assert builder.measure().returncode == 0
    root, count = re.search(rb"volume=/models,(\w+),(\d+)", builder.disk.read_bytes()).groups()
    assert int(count) == blocks + 1
    partition, tree = builder.extract_partition(2), builder.directory / "tree"
    options = ("--no-superblock", "--salt=-", f"--data-blocks={int(count)}")
    assert root.decode() in run_command("veritysetup", "format", *options, partition, tree)
    assert tree.read_bytes() == partition.read_bytes()[4096 * int(count) :]


def test_image_build_any_file_layout_round_trips(builder):
    files = {f"many/{number}": b"%d" % (number % 700) for number in range(3000)} | SAMPLE_FILES
    (builder.directory / "root.tar").write_bytes(
        make_tar(files | {"link": "many/1", "hollow": None})
    )
    builder.build(root=builder.directory / "root.tar")
    volume = builder.open_root_volume()
    members = {member.name: member for member in volume}
    assert {name: read_member(volume, members[name]) for name in files} == files
    assert members["link"].linkname == "many/1" and members["hollow"].isdir()


@pytest.mark.parametrize("model_path", ["/models", "/etc/model"])
def test_image_build_model_digest_equals_sha256sum(builder, model_path):
    directory = builder.models if model_path == "/models" else builder.root / "etc/model"
    # 1000 names fill several metadata blocks, so the directory gets an index.
    small_files = {f"many/{number:040}": bytes(number % 3) for number in range(1000)}
    for name, content in (SAMPLE_FILES | small_files).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    manual = (host.ROOT / "Documentation/models.rst").read_text()
    shell_command = re.search(r"find \. -type f.*", manual)[0]
    directory_digest = subprocess.check_output(shell_command, shell=True, cwd=directory, text=True)[
        :64
    ]
    for path, digest in {
        "": directory_digest,
        "/a/mixed": sha256_hex(SAMPLE_FILES["a/mixed"]),
    }.items():
        builder.declare_model(model_path + path, "0" * 64)
        assert (
            f"the model {model_path}{path}: the SHA-256 is {digest}, but" in builder.get_refusal()
        )
        builder.declare_model(model_path + path, digest)
        assert builder.build() == builder.measure().stdout.decode()
        builder.disk.unlink()


def test_image_measure_model_digest_mismatch_fails(builder):
    digest = sha256_hex((builder.models / "weights").read_bytes())
    builder.declare_model("/models/weights", digest)
    builder.build()
    builder.disk.write_bytes(builder.disk.read_bytes().replace(digest.encode(), b"1" * 64))
    result = builder.measure()
    assert (result.returncode, result.stdout) == (1, b"")
    expected = f"/models/weights: the SHA-256 is {digest}, but the policy has {'1' * 64}"
    assert expected in result.stderr.decode()


@pytest.mark.parametrize(
    ("mount", "cause"),
    [("//models", "plain path"), ("/models/", "plain path"), ("/models", "overlaps /models")],
)
def test_image_measure_volume_covering_model_is_refused(builder, mount, cause):
    builder.declare_model("/models/weights", sha256_hex((builder.models / "weights").read_bytes()))
    other = "/" + "x" * (len(mount) - 1)
    builder.build("--volume", f"{other}={builder.root}")
    renamed = builder.disk.read_bytes().replace(f"={other},".encode(), f"={mount},".encode())
    builder.disk.write_bytes(renamed)
    result = builder.measure()
    assert (result.returncode, result.stdout) == (2, b"")
    assert cause in result.stderr.decode()


def test_image_measure_withheld_model_is_named_as_unchecked(builder):
    builder.declare_data_model()
    builder.build("--withhold", "/models")
    assert (
        b"the model /models/model.safetensors is measured, but not on" in builder.measure().stderr
    )


def test_image_build_invalid_model_path_is_refused(builder):
    (builder.models / "link").symlink_to("weights")
    (builder.models / "here").symlink_to(".")
    (builder.models / "empty").mkdir()
    (builder.models / "odd").mkdir()
    (builder.models / "odd/a\nb").touch()
    (builder.models / "private").touch(0o600)
    for path, cause in {
        "/models/private": "an app cannot read the path",
        "/models/absent": "no such file",
        "/models/here/weights": "the path has a symbolic link",
        "/models/link": "the path is a link",
        "/models": "here is a link",
        "/models/empty": "the directory holds no file",
        "/models/odd": "line end in its name",
        "/srv": "the volume /srv/more is mounted inside the model",
    }.items():
        builder.declare_model(path, "0" * 64)
        assert cause in builder.get_refusal("--volume", f"/srv/more={builder.models}")


def run_on_terminal(command):
    master_fd, slave_fd = pty.openpty()
    output, environment = b"", os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=slave_fd, env=environment):
        os.close(slave_fd)
        with open(master_fd, "rb", 0) as stream, contextlib.suppress(OSError):
            while chunk := stream.read(4096):
                output += chunk
    return output.decode()


def test_image_progress_appears_only_on_terminal(builder):
    builder.declare_model("/models/weights", sha256_hex((builder.models / "weights").read_bytes()))
    build, measure = (
        make_command(*builder.make_build_command()),
        make_command("relgate-image", "measure", builder.disk),
    )
    for command, steps in (
        (build, ["Packing /", "Hashing /models", "Hashing the model", "Writing the disk"]),
        (measure, ["Checking /", "Checking /models", "Hashing the model"]),
    ):
        assert subprocess.run(command, capture_output=True, check=True).stderr == b""
        output = run_on_terminal(command)
        assert all(f"{step}: 100% of" in output for step in steps) and output.endswith(ERASE_LINE)
    builder.declare_model("/models/weights", "0" * 64)
    assert run_on_terminal(build).rpartition(ERASE_LINE)[2].startswith("relgate-image: the model")


def test_image_build_tar_keeps_metadata_and_cannot_escape_root(builder):
    entries = {"usr/bin": None, "bin": "usr/bin", "bin/é": b"1", "../up": b"2"}
    entries |= {"out": str(builder.directory), "out/escaped": b"3"}
    (builder.directory / "root.tgz").write_bytes(gzip.compress(make_tar(entries)))
    builder.build("--root", builder.root, root=builder.directory / "root.tgz")
    volume = builder.open_root_volume()
    assert (volume.getmember("usr/bin/é").mtime, volume.getmember("usr/bin/é").uid) == (1234, 56)
    assert [read_member(volume, name) for name in ("up", "etc/motd")] == [b"2", b"hello\n"]
    assert read_member(volume, f"{builder.directory}/escaped"[1:]) == b"3"
    assert not (builder.directory / "escaped").exists()


def test_image_build_oci_layers_apply_in_order(builder):
    lower = {"a/gone": b"1", "a/kept": b"2", "b/hidden": b"3", "c": b"old"}
    upper = {"a/.wh.gone": b"", "b/new": b"4", "b/.wh..wh..opq": b"", "c": b"new"}
    layout, archive = make_oci_layout(lower, upper), builder.directory / "image.tar"
    archive.write_bytes(make_tar(layout))
    assert 'put "oci:" before' in builder.get_refusal(root=archive)
    damaged = next(name for name in layout if name.startswith("blobs"))
    archive.write_bytes(make_tar(layout | {damaged: gzip.compress(make_tar({}))}))
    assert "does not match its digest" in builder.get_refusal(root=f"oci:{archive}")

    archive.write_bytes(make_tar(layout))
    builder.build(root=f"oci:{archive}")
    volume = builder.open_root_volume()
    layer_paths = [name for name in volume.getnames() if name[:2] in ("a/", "b/", "c")]
    files = {name: read_member(volume, name) for name in layer_paths}
    assert files == {"a/kept": b"2", "b/new": b"4", "c": b"new"}


def test_image_build_compiled_python_stays_valid(builder):
    (builder.root / "app.py").write_text("pass\n")
    compiled = py_compile.compile(builder.root / "app.py")
    builder.build()
    volume = builder.open_root_volume()
    recorded = struct.unpack_from(
        "<I", read_member(volume, os.path.relpath(compiled, builder.root)), 8
    )
    assert recorded == (volume.getmember("app.py").mtime,)


def test_image_build_modules_are_dependency_ordered_and_signed(builder):
    certificate, key = make_signer(builder.directory / "modules", "rsa:2048")
    options = ("--module", "igb", "--module-key", key, "--module-cert", certificate)
    assert builder.build(*options) == builder.build(*options)
    volume = builder.open_root_volume()
    paths = sorted(name for name in volume.getnames() if name.endswith(".ko"))
    modules = {path.split("-", 1)[1]: read_member(volume, path) for path in paths}
    assert list(modules).index("dca.ko") < list(modules).index("igb.ko")
    assert modules["igb.ko"].count(SIGNATURE_MARKER) == 1

    plain, signed = Machine().relgate_ko, modules["relgate.ko"]
    assert signed.startswith(plain.read_bytes()) and signed.endswith(SIGNATURE_MARKER)
    signature = builder.directory / "signature"
    signature.write_bytes(signed[plain.stat().st_size : -len(SIGNATURE_MARKER) - 12])
    trust = ("-certfile", certificate, "-CAfile", certificate, "-out", os.devnull)
    source = ("-binary", "-inform", "der", "-in", signature, "-content", plain)
    run_command("openssl", "cms", "-verify", *source, *trust)


def test_image_measure_truncated_disk_is_named_as_truncated(builder):
    builder.build()
    os.truncate(builder.disk, 5_000_000)
    result = builder.measure()
    assert result.returncode == 2 and b"truncated" in result.stderr and b"stub" not in result.stderr


def test_image_build_existing_disk_gets_mode_0600(builder):
    builder.disk.touch()
    builder.disk.chmod(0o644)
    builder.build()
    assert builder.disk.stat().st_mode & 0o777 == 0o600


def test_image_build_withheld_source_overlapping_another_is_refused(builder):
    inner, link, archive = (
        builder.root / "etc",
        builder.directory / "link",
        builder.directory / "weights.tar",
    )
    link.symlink_to(inner)
    archive.write_bytes(make_tar({"weights": b"1"}))
    shutil.copy(archive, inner)
    for source, options in (
        (inner, ()),
        (link, ()),
        (inner / "weights.tar", ()),
        (builder.root, ()),
        (f"{builder.models}/../models/", ()),
        (archive, ("--root", archive)),
        (f"oci:{archive}", ("--root", f"oci:{archive}")),
        (builder.directory / "outer", ("--root", builder.directory / "outer/part")),
    ):
        (builder.directory / "outer/part").mkdir(parents=True, exist_ok=True)
        refusal = builder.get_refusal("--volume", f"/w={source}", "--withhold", "/w", *options)
        assert f"{source} must stay off the disk, but overlaps the source" in refusal
    certificate, key = make_signer(inner / "modules", "rsa:2048")
    assert "must stay off" in builder.get_refusal("--module-key", key, "--module-cert", certificate)

    (sibling := builder.directory / "root2").mkdir()
    (sibling / "client.pem").write_bytes(certificate.read_bytes())
    builder.declare_model("/a/client.pem", sha256_hex(certificate.read_bytes()))
    volume_options = ("--volume", f"/a={sibling}", "--volume", f"/etc/relgate/secrets={sibling}")
    builder.build(*volume_options, "--withhold", "/a", "--withhold", "/etc/relgate/secrets")


def test_image_build_output_inside_source_is_refused(builder):
    (builder.directory / "link").symlink_to(builder.models)
    for directory in (builder.root / "etc", builder.directory / "link"):
        builder.disk = directory / "disk.img"
        assert f"{builder.disk} lies inside the source" in builder.get_refusal()
        assert not builder.disk.exists()


def test_image_build_output_that_is_not_disk_is_preserved(builder):
    builder.disk = builder.directory / "app.tar"
    for content in (make_tar({"app": b"1"}), b"short"):
        builder.disk.write_bytes(content)
        assert "app.tar exists and is not a disk image" in builder.get_refusal()
        assert builder.disk.read_bytes() == content


@pytest.mark.unsanitized
@pytest.mark.parametrize(("syscall", "signal"), [("sendfile:when=3", "TERM"), ("fsync", "KILL")])
def test_image_build_killed_leaves_only_old_disk(builder, syscall, signal):
    builder.build()
    old = builder.disk.read_bytes()
    strace = ["strace", "-qq", "-o", "/dev/null", "-e", f"inject={syscall}:signal={signal}"]
    assert (
        subprocess.run(
            [*strace, *make_command(*builder.make_build_command("--append", "x"))]
        ).returncode
        < 0
    )
    assert (
        list(builder.directory.glob("disk*")) == [builder.disk] and builder.disk.read_bytes() == old
    )


def run_with_tmpfs(kilobytes, directory, command, **environment):
    """Run command in a mount namespace where directory is a tmpfs of the given size."""
    directory.mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o size={kilobytes}k none "$0" && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, directory, *make_command(*command)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize("command", ["build", "measure"])
def test_image_full_temporary_directory_is_named(builder, command):
    (builder.directory / "root.tar").write_bytes(make_tar({"noise": RANDOM_BYTES}))
    arguments = builder.make_build_command(root=builder.directory / "root.tar")
    release, disk_bytes = run_command(*arguments), builder.disk.read_bytes()
    if command == "measure":
        arguments = ["relgate-image", "measure", builder.disk]
    tmpfs_directory = builder.directory / "small"
    cause = f"cannot write a working file in {tmpfs_directory}"
    cause += " (TMPDIR names another directory): No space left"
    # As the tmpfs grows, each step in turn fails with ENOSPC, until the command succeeds.
    for kilobytes in (4, 400, *range(1000, 400_000, len(disk_bytes) // 20_000)):
        result = run_with_tmpfs(kilobytes, tmpfs_directory, arguments, TMPDIR=str(tmpfs_directory))
        if not result.returncode:
            break
        assert result.returncode == 2
        assert result.stderr.splitlines()[-1].startswith(f"relgate-image: {cause}"), kilobytes
    assert kilobytes > 1000 and result.stdout == release and builder.disk.read_bytes() == disk_bytes


@pytest.mark.parametrize("kilobytes", [4, 2000])
def test_image_build_full_output_directory_is_named(builder, kilobytes):
    builder.disk = builder.directory / "small/disk.img"
    result = run_with_tmpfs(kilobytes, builder.disk.parent, builder.make_build_command())
    assert result.returncode == 2 and f"cannot write {builder.disk}: No space left" in result.stderr


def test_image_build_invalid_input_is_named_and_leaves_no_disk(builder):
    certificate, key = make_signer(builder.directory / "modules")
    other = Machine("6.1")
    shutil.copy(builder.policy, builder.directory / "text")
    for options, cause in {
        ("--kernel", builder.policy): "not a 64-bit UEFI program",
        ("--kernel", host.fetch_cached(other.kernel) / "vmlinuz"): "is for Linux 6.12",
        ("--stub", host.fetch_cached("6.12") / "vmlinuz"): "systemd-stub 252",
        ("--module", "absent"): "has no module absent",
        ("--module", builder.directory / "text"): "is not a kernel module",
        ("--root", builder.directory / "absent"): "No such file",
        ("--root", builder.directory / "text"): "Unrecognized archive format",
        ("--volume", "/models/more=x"): "overlaps /models",
        ("--volume", "/opt=x"): "overlaps /opt/relgate",
        ("--volume", "a b=x"): "must be a plain path",
        ("--volume", "/data"): "MOUNT=SOURCE",
        ("--withhold", "/"): "names no --volume",
        ("--append", "é"): "printable ASCII",
        ("--module-key", key): "go together",
        ("--module-key", key, "--module-cert", certificate): "must be RSA",
    }.items():
        assert cause in builder.get_refusal(*options)
    tool = "{url: 'https://a.test/', credential: {header: X-Key, secret: key}}"
    builder.policy.write_text(POLICY.replace("worker", "proxy") + f"tools: {{a: {tool}}}\n")
    expected = 'tool a needs a secret, which only an operator can send; add "operators"'
    assert expected in builder.get_refusal()
    builder.policy.write_text("role: worker\n")
    assert "{service: dhcp}" in builder.get_refusal()
    result = subprocess.run(
        make_command("relgate-image", "measure", builder.policy), capture_output=True
    )
    assert result.returncode == 2 and b"not a disk from relgate-image build" in result.stderr

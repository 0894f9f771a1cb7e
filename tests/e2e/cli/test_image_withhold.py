# SPDX-License-Identifier: Apache-2.0
"""relgate-image --withhold: build marks only data volumes, and measure checks the marks."""

import io
import json
import pickle
import re
import struct
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from harness import tlog
from harness.commands import run_command
from harness.model_files import encode_gguf, encode_pem, encode_safetensors
from harness.operator_setup import OperatorSetup, make_signer
from image_helpers import sha256_hex

pytestmark = pytest.mark.unsanitized

SECRETS = "/etc/relgate/secrets"
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
RETURN_LEN = b"cbuiltins\nlen\n."
# What real models hold, including tokens and keys that resemble code.
MODEL_FILES = {
    "model.safetensors": encode_safetensors(),
    # As a pickle, this length is MARK and a STACK_GLOBAL that lacks its operands.
    "shard.safetensors": encode_safetensors(header_size=0x9328),
    "quantized/model.gguf": encode_gguf(metadata={"tokenizer.ggml.tokens": ["{%", "%}", "{{}}"]}),
    "config.json": b'{"auto_map": null, "limit": [0.0, Infinity], "_attn_implementation": "sdpa"}',
    "vocab.json": rb'{"auto_map": 1, "chat_template": 2, "\u0000": 3, "\ud83d\ude00": 4}',
    "signer.pem": encode_pem(),
}


def encode_json(**entries):
    return json.dumps(entries).encode()


def encode_zip():
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr("__main__.py", "print(1)")
    return output.getvalue()


def encode_pickle_polyglot(opcodes=b""):
    """As a pickle, the header's length is BINBYTES, which skips to opcodes in the metadata."""
    header_size = 0x4200 + ord("B")
    filler = " " * (
        5 + (header_size >> 8) - len(struct.pack("<Q", 0) + b'{"__metadata__": {"a": "')
    )
    # UNICODE skips the rest of the header, up to the newline in the tensor.
    return encode_safetensors(b"\n" + opcodes + RETURN_LEN, {"a": filler + "V"}, header_size)


def encode_tar_polyglot():
    """A GGUF header whose first 512 bytes are also a tar header."""
    content = bytearray(encode_gguf(metadata={"padding": "\0" * 1024}))
    content[148:156] = b"%06o\0 " % (sum(content[:512]) + 8 * ord(" "))
    return bytes(content)


PICKLE_POLYGLOTS = {
    "pickle-polyglot": encode_pickle_polyglot(),
    "pickle-stack-global": encode_pickle_polyglot(b"Vbuiltins\nVlen\n\x93."),
    # The C unpickler reads INT with strtol(), which stops at the length field's NUL.
    "pickle-empty-int": encode_safetensors(b"\n" + RETURN_LEN, header_size=0x10000 + ord("I")),
    "pickle-hyphen-in-module": encode_pickle_polyglot(
        b"c%s\n__name__\n" % sysconfig._get_sysconfigdata_name().encode()
    ),
    # The lookup of a frozen module stops at a NUL.
    "pickle-nul-in-module": encode_pickle_polyglot(b"cos\0%s\ngetpid\n" % (b"x" * 300)),
    # From a file, an argument that crosses a frame's end is read again from that end.
    "pickle-short-frame": encode_pickle_polyglot(b"\x95" + struct.pack("<Q", 0x10000)),
    "pickle-split-frame": encode_pickle_polyglot(b"\x95" + struct.pack("<Q", 3) + b"Jab1234"),
}
REFUSED_FILES = {
    "script": ("load.py", b"print(1)\n", "only *.safetensors"),
    "pickle": ("pytorch_model.bin", pickle.dumps([1]), "only *.safetensors"),
    "data-named-as-pickle": ("model.pt", encode_safetensors(), "only *.safetensors"),
    "data-named-as-script": ("config.json.py", b"{}", "only *.safetensors"),
    "pickle-named-as-data": ("a.safetensors", pickle.dumps(list(range(99))), "invalid safetensors"),
    "elf-named-as-data": ("a.gguf", Path("/bin/busybox").read_bytes(), "invalid GGUF"),
    "script-named-as-data": ("a.json", b"#!/bin/sh\nid\n", "invalid JSON at byte 0"),
    "script-after-json": ("a.json", b"{}\nimport os\n", "expected the end of the document"),
    "script-after-pem": ("a.pem", encode_pem() + b"echo 1\n", "line 4 is not part of a PEM"),
    "script-after-safetensors": ("a.safetensors", encode_safetensors() + b"id", "9 follow"),
    "script-after-gguf": ("a.gguf", encode_gguf() + b"id\n" * 20, "but the file has"),
    "jinja-file": ("chat_template.jinja", TEMPLATE.encode(), "chat template"),
    "template-file": ("chat_template.json", b"{}", "chat template"),
    "package-manifest": ("package.json", b"{}", "package manifest"),
    "json-template": ("a.json", encode_json(chat_template="x"), '"chat_template" is a chat'),
    "json-template-list": ("a.json", encode_json(a={"chat_template": []}), "is a chat template"),
    "json-template-other-key": ("a.json", encode_json(prompt=TEMPLATE), "is a template"),
    "gguf-template": (
        "a.gguf",
        encode_gguf(metadata={"tokenizer.chat_template.tool_use": "x"}),
        '"tokenizer.chat_template.tool_use" is a chat template',
    ),
    "safetensors-template": (
        "a.safetensors",
        encode_safetensors(metadata={"chat_template": "x"}),
        "is a chat template",
    ),
    "auto-map": ("a.json", encode_json(auto_map={"AutoModel": "a.B"}), '"auto_map" names code'),
    "auto-map-escaped": ("a.json", rb'{"auto\u005fmap": {}}', '"auto_map" names code'),
    "auto-map-duplicate": ("a.json", b'{"auto_map": {}, "auto_map": null}', "names code"),
    "auto-map-embedded": (
        "a.gguf",
        encode_gguf(metadata={"config": '{"auto_map": {}}'}),
        '"auto_map" names code',
    ),
    "remote-code": ("a.json", encode_json(trust_remote_code=1), "names code"),
    "remote-kernel": ("a.json", encode_json(_attn_implementation_internal="a/b"), "names code"),
    "zip-polyglot": ("a.safetensors", encode_safetensors(encode_zip()), "as a ZIP archive"),
    "tar-polyglot": ("a.gguf", encode_tar_polyglot(), "as a tar archive"),
    **{case: ("a.safetensors", data, "as a pickle") for case, data in PICKLE_POLYGLOTS.items()},
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


@pytest.fixture
def builder(builder):
    """The common builder, with a /models volume that can be withheld."""
    builder.declare_data_model()
    write_files(builder.models, MODEL_FILES)
    return builder


def get_data_mounts(builder):
    mounts = re.findall(rb"relgate\.volume=([\w/]+),\w{64},\d+,data", builder.disk.read_bytes())
    return [mount.decode() for mount in mounts]


def edit_command_line(builder, pattern, replacement):
    content, count = re.subn(pattern, replacement, builder.disk.read_bytes())
    assert count == 1 and len(content) == builder.disk.stat().st_size
    builder.disk.write_bytes(content)


def test_image_withhold_polyglot_fixtures_load_in_second_format():
    for case in "pickle-polyglot", "pickle-stack-global", "pickle-hyphen-in-module":
        assert pickle.loads(PICKLE_POLYGLOTS[case]) is len
    assert zipfile.ZipFile(io.BytesIO(REFUSED_FILES["zip-polyglot"][1])).read("__main__.py")
    assert tarfile.open(fileobj=io.BytesIO(REFUSED_FILES["tar-polyglot"][1])).next().isfile()


def test_image_withhold_model_and_secrets_keeps_release(builder):
    certificate, key = make_signer(builder.directory / "client")
    client = {"ledger-client": certificate.read_bytes() + key.read_bytes()}
    volume = ("--volume", f"{SECRETS}={write_files(builder.directory / 'secrets', client)}")
    release = builder.build(*volume)
    assert get_data_mounts(builder) == ["/models", SECRETS]

    assert builder.build(*volume, "--withhold", "/models", "--withhold", SECRETS) == release
    result = json.loads(run_command("relgate-image", "measure", "--json", builder.disk))
    assert f"software:{result['software']}\n" == release
    assert result["unpublished"] == ["/models", "the model /models/model.safetensors", SECRETS]


@pytest.mark.parametrize("case", REFUSED_FILES)
def test_image_withhold_file_with_code_is_refused(builder, case):
    name, content, reason = REFUSED_FILES[case]
    write_files(builder.models / "nested", {name: content})
    message = builder.get_refusal("--withhold", "/models")
    assert f"cannot withhold /models: /models/nested/{name}: " in message and reason in message


def test_image_withhold_symbolic_link_is_refused(builder):
    (builder.models / "link.json").symlink_to("config.json")
    assert "/models/link.json: a symbolic link" in builder.get_refusal("--withhold", "/models")


def test_image_build_published_volume_with_template_is_not_marked(builder):
    write_files(builder.models, dict([REFUSED_FILES["gguf-template"][:2]]))
    assert builder.build() == builder.measure().stdout.decode()
    assert get_data_mounts(builder) == []


@pytest.mark.parametrize(
    "content", [b"Bearer hunter2\n", b'{"password": "hunter2"}', encode_pem(der=b"hunter2")]
)
def test_image_withhold_password_is_refused_without_quoting_it(builder, content):
    secrets = write_files(builder.directory / "secrets", {"search-key": content})
    message = builder.get_refusal("--volume", f"{SECRETS}={secrets}", "--withhold", SECRETS)
    assert f"{SECRETS}/search-key: " in message and "relgate node secret" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("mount", "is_declared", "reason"),
    [
        ("/data", False, "holds no model that the policy declares"),
        ("/usr", True, "programs search /usr"),
        ("/etc/ssl", True, "programs search /etc"),
        ("/srv", True, "would hide the root's /srv/settings.json"),
    ],
)
def test_image_withhold_other_mount_is_refused(builder, mount, is_declared, reason):
    write_files(builder.root, {"srv/settings.json": b"{}"})
    source = write_files(builder.directory / "other", MODEL_FILES)
    if is_declared:
        builder.declare_model(f"{mount}/model.safetensors", sha256_hex(encode_safetensors()))
    assert reason in builder.get_refusal("--volume", f"{mount}={source}", "--withhold", mount)


def test_image_measure_missing_unmarked_volume_fails(builder):
    builder.build("--withhold", "/models")
    edit_command_line(builder, rb"(volume=/models,\w+,\d+),data", rb"\1 data")
    result = builder.measure()
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"the volume /models is missing, and may hold code" in result.stderr


@pytest.mark.parametrize("mount", [b"/srv/relgate/secrets", b"/etc/ssl/certs/extra"])
def test_image_measure_marked_volume_at_undeclared_mount_fails(builder, mount):
    secrets = write_files(builder.directory / "secrets", {"client": encode_pem()})
    builder.build("--volume", f"{SECRETS}={secrets}", "--withhold", SECRETS)
    edit_command_line(builder, f"volume={SECRETS},".encode(), b"volume=%s," % mount)
    result = builder.measure()
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"the volume %s is marked as data" % mount in result.stderr


def test_log_verify_missing_volume_passes_only_if_marked(builder):
    operator_setup = OperatorSetup(builder.directory)
    operator_setup.enrol_new_tpm(builder.directory / "tpm")  # also writes the trust file
    verify = [
        "verify",
        "--trust",
        operator_setup.trust_file,
        "--artifact",
        builder.disk,
        operator_setup.log,
    ]
    release = builder.build("--withhold", "/models").strip()
    operator_setup.publish(release)
    assert "measured but unpublished: /models\n" in tlog.run(*verify, release)

    write_files(builder.models, {"load.py": b"print(1)\n"})
    release = builder.build().strip()
    operator_setup.publish(release)
    run_command("sfdisk", "--quiet", "--no-tell-kernel", "--delete", builder.disk, "3")
    result = tlog.run_unchecked(*verify, release)
    assert result.returncode == 1 and "/models is missing, and may hold code" in result.stderr

# SPDX-License-Identifier: Apache-2.0
"""init enforces a volume's data mark, whatever the builder claimed."""

import hashlib
import os
import shutil

import pytest

from harness import fleet as fleets
from harness import host, images
from harness.fake_gateway import FakeGateway
from harness.fleet_steps import publish_and_boot
from harness.model_files import encode_gguf, encode_safetensors
from harness.node import TIMEOUT_SECONDS

pytestmark = pytest.mark.slow

# Incompressible, so that it can be found on the disk.
TENSOR = hashlib.shake_128(b"tensor").digest(300_000)
WEIGHTS = encode_safetensors(TENSOR)


@pytest.fixture(scope="module")
def fleet(no_guest):
    directory = host.BUILD / "e2e/data-volume" / os.environ.get("PYTEST_XDIST_WORKER", "")
    with fleets.start(directory) as fleet:
        fleet.add_node("node")
        yield fleet


def build_image(fleet, label, *options, files=None):
    """/published has the same weights as /models, but no declared model, so it is not marked."""
    root = images.make_root(fleet.directory / label, images.GUEST_FILES / "probe")
    images.add_program(root, host.BUILD / "tests/e2e/map_file", "/bin/map_file")
    published, models = (fleet.directory / f"{label}-{name}" for name in ("published", "models"))
    published.mkdir()
    (published / "small.safetensors").write_bytes(encode_safetensors())
    shutil.copytree(published, models)
    for name, content in {"model.safetensors": WEIGHTS, **(files or {})}.items():
        (models / name).write_bytes(content)
    images.make_world_accessible(root, published, models)
    policy = fleet.make_worker_policy()
    digest = hashlib.sha256(WEIGHTS).hexdigest()
    policy["apps"]["llm"]["model"] = {"path": "/models/model.safetensors", "sha256": digest}
    options += ("--volume", f"/published={published}", "--volume", f"/models={models}")
    return images.build(root.with_suffix(".img"), root, policy, *options)


def get_boot_failure(fleet, image):
    node = fleet.nodes["node"]
    node.boot(image.disk)
    host.wait_for(
        lambda: node.qemu.poll() is not None or "sealed" in node.console_output,
        "init",
        TIMEOUT_SECONDS,
    )
    assert "sealed" not in node.console_output and node.qemu.wait() == 0
    return node.console_output


def build_with_forged_mark(fleet, label, *options, files=None):
    """ "data" follows the /models kernel argument, so one changed byte makes it a field of that."""
    image = build_image(fleet, label, "--append", "data forged", *options, files=files)
    return image.copy_with_changed_byte(
        fleet.directory / "forged.img", b" data forged", b",data forged"
    )


def test_data_volume_in_sandbox_is_readable_and_not_executable(fleet):
    image, node = build_image(fleet, "marked"), fleet.nodes["node"]
    inspection = publish_and_boot(fleet, node, image)
    public_image = build_image(fleet, "public", "--withhold", "/models")
    assert inspection["valid"] and f"software:{inspection['software']}" == public_image.release
    script = """
        sha256sum </models/model.safetensors
        for volume in published models; do map_file /$volume/small.safetensors; done
        /models/small.safetensors
    """
    with FakeGateway(fleet, node) as fake_gateway:
        result = fake_gateway.request("http://llm/cgi-bin/run", script.encode())
    digest, *mappings, execution = result.body.decode().splitlines()
    assert digest.startswith(hashlib.sha256(WEIGHTS).hexdigest())
    assert mappings[:3] == ["read: ok", "mmap: ok", "mprotect: ok"]
    assert mappings[3:] == ["read: ok", "mmap: EPERM", "mprotect: EACCES"]
    assert execution.endswith("/models/small.safetensors: Permission denied")


def test_data_volume_missing_powers_off(fleet):
    console = get_boot_failure(fleet, build_image(fleet, "withheld", "--withhold", "/models"))
    assert "boot failed: no disk holds the volume /models" in console


def test_data_volume_forged_mark_on_template_powers_off(fleet):
    files = {"chat.gguf": encode_gguf(metadata={"tokenizer.chat_template": "{{ messages }}"})}
    console = get_boot_failure(fleet, build_with_forged_mark(fleet, "template", files=files))
    assert '/models/chat.gguf: the key "tokenizer.chat_template" is a chat template' in console


def test_data_volume_forged_mark_over_published_file_powers_off(fleet):
    overlay = fleet.directory / "overlay"
    (overlay / "models").mkdir(parents=True)
    (overlay / "models/config.json").write_text("{}")
    console = get_boot_failure(fleet, build_with_forged_mark(fleet, "hiding", "--root", overlay))
    assert "would hide the root's /models/config.json" in console


def test_data_volume_corrupt_powers_off(fleet):
    original = TENSOR[-2000:-1984]
    corrupt = bytes([original[0] ^ 1]) + original[1:]
    image = build_image(fleet, "corrupt").copy_with_changed_byte(
        fleet.directory / "altered.img", original, corrupt
    )
    console = get_boot_failure(fleet, image)
    assert "boot failed: the data volume /models is unreadable" in console

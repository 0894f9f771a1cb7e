# SPDX-License-Identifier: Apache-2.0
"""What a node's measured boot proves. Each test boots one machine from a modified image."""

import hashlib
import os
import socket
import ssl
import struct
import uuid

import pytest

from harness import fleet as fleets
from harness import host, images
from harness.commands import run_command
from harness.fake_gateway import FakeGateway, post_request
from harness.fleet import ALTERATION
from harness.node import TIMEOUT_SECONDS, VARIABLES
from harness.operator_setup import make_signer

pytestmark = pytest.mark.slow

PROBE = "http://llm/cgi-bin/run"
FILES = {"root": "/srv/blob", "weights": "/models/weights"}
CERT_X509_GUID = "a5c059a1-94e4-4aa7-87b5-ab155c2bf072"
IMAGE_SECURITY_GUID = "d719b2cb-3d3a-4596-a3bc-dad00e67656f"
FIRST_VARIABLE = 0x64


def make_blob(name):
    """Return incompressible bytes, which therefore appear verbatim in the disk image."""
    return hashlib.shake_128(name.encode()).digest(300_000)


@pytest.fixture(scope="module")
def fleet(no_guest):
    with fleets.start(host.BUILD / "e2e/boot" / os.environ.get("PYTEST_XDIST_WORKER", "")) as fleet:
        fleet.add_node("node")
        yield fleet


def build_and_publish(fleet, label, *options, **keywords):
    extra = fleet.directory / f"{label}-extra"
    (extra / "srv").mkdir(parents=True)
    (extra / "srv/blob").write_bytes(make_blob("root"))
    app, weights = images.GUEST_FILES / "probe", make_blob("weights")
    image = fleet.build_worker(
        label, "--root", extra, *options, app=app, weights=weights, **keywords
    )
    fleet.operator_setup.publish(image.release)
    return image


@pytest.fixture(scope="module")
def image(fleet):
    return build_and_publish(fleet, "probe")


def boot_and_inspect(fleet, image, *hardware, **options):
    node = fleet.nodes["node"]
    node.boot(image.disk, *hardware, **options)
    fleet.publish_firmware(node)
    return node, fleet.wait_for_proofs(node)


def run_probe(fleet, script):
    with FakeGateway(fleet, fleet.nodes["node"]) as fake_gateway:
        result = fake_gateway.request(PROBE, script.encode())
    assert result.status == 0, result.text
    return result.body.decode()


def build_all_modules():
    host.run_make("modules")


@pytest.mark.needs(fetch=host.KERNELS, prepare=build_all_modules)
@pytest.mark.parametrize("kernel", host.KERNELS)
def test_boot_valid_image_matches_prediction_and_runs_only_measured_code(fleet, kernel):
    options = ("--module", "brd", "--append", "brd.rd_nr=3")
    image = build_and_publish(fleet, f"linux-{kernel.replace('.', '-')}", *options, kernel=kernel)
    _, inspection = boot_and_inspect(fleet, image)
    assert inspection["valid"] and f"software:{inspection['software']}" == image.release
    assert run_probe(fleet, "busybox grep -c ram /proc/partitions") == "3\n"
    assert run_probe(fleet, "cat /proc/sys/kernel/modules_disabled") == "1\n"
    assert run_probe(fleet, "cat /proc/sys/kernel/panic") == "10\n"
    for name, path in FILES.items():
        assert run_probe(fleet, f"sha256sum <{path}").startswith(
            hashlib.sha256(make_blob(name)).hexdigest()
        )

    output = run_probe(
        fleet, "cp /bin/busybox /tmp && for d in /bin /tmp; do $d/busybox echo $d ran; done"
    )
    assert "/bin ran" in output and "/tmp ran" not in output, output


@pytest.mark.parametrize(
    "change",
    [
        pytest.param((b"debian.org) #1 SMP", b"debian.org) #2 SMP"), id="kernel"),
        pytest.param(ALTERATION, id="command-line"),
        pytest.param((b"only as process 1", b"only as process 2"), id="initramfs"),
        pytest.param((b'"/srv"', b'"/srw"'), id="policy"),
    ],
)
def test_boot_changed_measured_byte_is_refused(fleet, image, change):
    altered = image.copy_with_changed_byte(fleet.directory / "altered.img", *change)
    node, inspection = boot_and_inspect(fleet, altered)
    assert inspection["failed"] == ["software-release"]
    predicted = run_command("relgate-image", "measure", altered.disk).strip()
    assert f"software:{inspection['software']}" == predicted != image.release
    with FakeGateway(fleet, node) as fake_gateway:
        assert (fake_gateway.request(PROBE).status, fake_gateway.requests) == (1, [])


@pytest.mark.parametrize("part", FILES)
def test_boot_changed_volume_byte_fails_read(fleet, image, part):
    original = make_blob(part)[150_000:150_016]
    changed = bytes([original[0] ^ 1]) + original[1:]
    _, inspection = boot_and_inspect(
        fleet, image.copy_with_changed_byte(fleet.directory / "altered.img", original, changed)
    )
    assert inspection["valid"]
    for name, path in FILES.items():
        output = run_probe(fleet, f"sha256sum {path}")
        assert ("Input/output error" in output) == (name == part), output


def write_uefi_variables(certificate, path):
    """Write OVMF's empty variable store plus a db with certificate. Secure Boot stays off."""
    der = ssl.PEM_cert_to_DER_cert(certificate.read_text())
    x509, vendor = (uuid.UUID(text).bytes_le for text in (CERT_X509_GUID, IMAGE_SECURITY_GUID))
    data = x509 + struct.pack("<III", 44 + len(der), 0, 16 + len(der)) + bytes(16) + der
    name = "db\0".encode("utf-16-le")
    variable = struct.pack("<HBxI28xII", 0x55AA, 0x3F, 0x27, len(name), len(data))
    variable += vendor + name + data
    empty = VARIABLES.read_bytes()
    path.write_bytes(empty[:FIRST_VARIABLE] + variable + empty[FIRST_VARIABLE + len(variable) :])
    return path


def test_boot_signature_enforcement_loads_only_signed_module(fleet):
    certificate, key = make_signer(fleet.directory / "modules", "rsa:2048")
    variables = write_uefi_variables(certificate, fleet.directory / "variables.fd")
    enforce, node = ("--append", "module.sig_enforce=1"), fleet.nodes["node"]
    node.boot(build_and_publish(fleet, "unsigned", *enforce).disk, variables=variables)
    assert node.qemu.wait(TIMEOUT_SECONDS) == 0
    assert "relgate.ko: Key was rejected by service" in node.console_output

    signed = build_and_publish(
        fleet, "signed", *enforce, "--module-key", key, "--module-cert", certificate
    )
    assert boot_and_inspect(fleet, signed, variables=variables)[1]["valid"]


class TpmRegisters:
    """The guest's TPM registers, through QEMU's test protocol, at a locality Linux leaves free."""

    ACCESS, STATUS, DATA = 0xFED42000, 0xFED42018, 0xFED42024
    REQUEST_USE, ACTIVE, READY, GO, DATA_AVAILABLE = 0x02, 0x20, 0x40, 0x20, 0x10

    def __init__(self, stream):
        self.stream = stream

    def send_command(self, line):
        self.stream.write(line + "\n")
        self.stream.flush()
        status, *value = self.stream.readline().split()
        assert status == "OK"
        return int(value[0], 16) if value else None

    def wait_for_bit(self, register, bit):
        host.wait_for(lambda: self.send_command(f"readb {register}") & bit, "the TPM")

    def extend(self, pcr):
        password = struct.pack("!IHBH", 0x40000009, 0, 0, 0)
        body = struct.pack("!III", 0x182, pcr, len(password)) + password
        body += struct.pack("!IH", 1, 0x000B) + bytes(32)
        self.send_command(f"writeb {self.ACCESS} {self.REQUEST_USE}")
        self.wait_for_bit(self.ACCESS, self.ACTIVE)
        self.send_command(f"writeb {self.STATUS} {self.READY}")
        for byte in struct.pack("!HI", 0x8002, 6 + len(body)) + body:
            self.send_command(f"writeb {self.DATA} {byte}")
        self.send_command(f"writeb {self.STATUS} {self.GO}")
        self.wait_for_bit(self.STATUS, self.DATA_AVAILABLE)
        assert [self.send_command(f"readb {self.DATA}") for _ in range(10)][6:] == [0, 0, 0, 0]
        self.send_command(f"writeb {self.STATUS} {self.READY}")
        self.send_command(f"writeb {self.ACCESS} {self.ACTIVE}")


def test_boot_extra_pcr_extension_prevents_decryption(fleet, image):
    path = fleet.directory / "bus"
    node, _ = boot_and_inspect(
        fleet, image, "-qtest", f"unix:{path},server=on,wait=off", "-qtest-log", "none"
    )
    with FakeGateway(fleet, node) as fake_gateway, socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        tpm_registers = TpmRegisters(connection.makefile("rw"))
        tpm_registers.extend(10)
        assert fake_gateway.request(PROBE, b"echo open").body == b"open\n"
        tpm_registers.extend(13)
        status, output = post_request(node, fake_gateway.capture_request(PROBE))
    assert (status, b"PCRs have changed" in output) == (400, True)

    fleet.operator_setup.publish(image.release)
    assert fleet.wait_for_proofs(node)["failed"] == ["quote"]


def test_boot_request_from_before_reboot_is_refused(fleet, image):
    node, before = boot_and_inspect(fleet, image)
    with FakeGateway(fleet, node) as fake_gateway:
        control_request, old_request = (
            fake_gateway.capture_request(PROBE),
            fake_gateway.capture_request(PROBE),
        )
    assert post_request(node, control_request)[0] == 200
    _, after = boot_and_inspect(fleet, image)
    assert after["valid"] and after["node"] == before["node"]
    assert post_request(node, old_request)[0] == 410
    assert run_probe(fleet, "echo open") == "open\n"


def test_boot_volume_mount_through_symlink_fails(fleet):
    extra, node = fleet.directory / "link", fleet.nodes["node"]
    extra.mkdir()
    (extra / "modelz").symlink_to("models")
    image = build_and_publish(fleet, "linked", "--root", extra)
    node.boot(
        image.copy_with_changed_byte(
            fleet.directory / "altered.img", b"=/models,", b"=/modelz,"
        ).disk
    )
    assert node.qemu.wait(TIMEOUT_SECONDS) == 0
    assert "boot failed: /modelz is not a directory of the root, or a link" in node.console_output

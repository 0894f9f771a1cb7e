# SPDX-License-Identifier: Apache-2.0
"""relgate-log: a firmware entry's events, from publication to comparison."""

import base64
import difflib
import json
import struct
import subprocess
import uuid

import cbor2
import pytest

from harness import network, tlog
from harness.attested import EV_NO_ACTION, Operator, encode_event, encode_event_log, sha256
from vectors import find_vectors

EV_SEPARATOR, EV_VARIABLE, EV_DRIVER = 4, 0x80000001, 0x80000004
GLOBAL_VARIABLE = uuid.UUID("8be4df61-93ca-11d2-aa0d-00e098032b8c").bytes_le
SEPARATORS = [encode_event(pcr, bytes(4), EV_SEPARATOR) for pcr in (0, 2, 3, 7)]


def encode_secure_boot(value):
    name = "SecureBoot".encode("utf-16-le")
    return GLOBAL_VARIABLE + struct.pack("<QQ", len(name) // 2, len(value)) + name + value


def encode_driver(file_name):
    name = f"{file_name}\0".encode("utf-16-le")
    path = struct.pack("<BBHII", 2, 1, 12, 0x0A0341D0, 0) + struct.pack("<BBHBB", 1, 1, 6, 2, 0x1F)
    path += struct.pack("<BBH", 4, 4, 4 + len(name)) + name + b"\x7f\xff\4\0"
    return struct.pack("<4Q", 0x7E000000, 4096, 0, len(path)) + path


def create_boot(*extra_events, secure_boot=b"\1"):
    variable = encode_event(7, encode_secure_boot(secure_boot), EV_VARIABLE)
    return [
        encode_event(0, b"vendor 1.0"),
        encode_event(1, b"serial"),
        variable,
        *extra_events,
        *SEPARATORS,
    ]


class FirmwareLog(tlog.Log):
    def __init__(self, directory):
        super().__init__(directory / "log")
        self.boot_log, self.trust_file = directory / "boot.log", directory / "trust.yaml"
        trust = {"version": 1, "log": {"key": self.vkey}}
        self.trust_file.write_text(json.dumps(trust))

    def try_publish(self, *items):
        return tlog.run_unchecked("publish", "--key", self.key, self.directory, *items)

    def save_boot(self, events):
        self.boot_log.write_bytes(encode_event_log(events))
        return f"firmware:{self.boot_log}"

    def publish_boot(self, events):
        return self.publish(self.save_boot(events)).split()[1]

    def read_entry(self, name):
        return base64.b64decode(self.prove(name).split(b"\n")[1].removeprefix(b"extra "))

    def verify_release(self, name, *options):
        return tlog.run_unchecked(
            "verify", "--trust", self.trust_file, *options, self.directory, name
        )

    def get_summary(self, name):
        return json.loads(self.verify_release(name, "--json").stdout)

    def replace_only_entry(self, entry):
        """Sign a log of one arbitrary entry, as a malicious operator can."""
        leaf, leaf_hash = cbor2.dumps(entry), sha256(b"\0" + cbor2.dumps(entry))
        (self.directory / "tile/entries/000.p/1").write_bytes(len(leaf).to_bytes(2) + leaf)
        (self.directory / "tile/0/000.p/1").write_bytes(leaf_hash)
        text = f"{self.origin}\n1\n{base64.b64encode(leaf_hash).decode()}\n"
        (self.directory / "checkpoint").write_text(f"{text}\n{tlog.sign_note(self.key, text)}")


@pytest.fixture
def log(tmp_path):
    return FirmwareLog(tmp_path)


def test_log_publish_firmware_bundle_or_boot_log_stores_same_events(log, tmp_path):
    (tmp_path / "operator").mkdir()
    with Operator(tmp_path / "operator") as operator:
        node = operator.create_node()
        entries = []
        for item in (
            f"firmware:{operator.save_file(node.get_bundle())}",
            operator.save_boot_log(node),
        ):
            result = log.try_publish(item)
            assert (result.stdout.split()[1], result.stderr) == (node.firmware, "")
            entries.append(cbor2.loads(log.read_entry(node.firmware)))
    expected = [
        [0, 13, sha256(b"firmware"), "firmware"],
        [7, 13, sha256(b"secure boot"), "secure boot"],
    ]
    assert [(entry[0], cbor2.loads(entry[6])) for entry in entries] == [(2, [0, expected])] * 2


@pytest.mark.parametrize("path", find_vectors("eventlog/*.bin"))
def test_log_publish_firmware_real_boot_log_stores_measured_release_in_small_entry(log, path):
    command = ["relgate-image", "measure", "--boot-log", path]
    measured = subprocess.run(command, capture_output=True, text=True)
    result = log.try_publish(f"firmware:{path}")
    if measured.returncode:
        assert result.returncode == 2 and "no sha256 bank" in result.stderr
        return
    name = measured.stdout.strip()
    assert result.stdout.split()[1] == name and len(log.read_entry(name)) < 2048
    summary = log.get_summary(name)
    assert summary["matches"]
    if "no-secure-boot" in path.name:
        assert summary["secure_boot"] == "off"


def test_log_verify_firmware_added_driver_shows_in_diff(log):
    driver = encode_event(2, encode_driver("\\EFI\\tap.efi"), EV_DRIVER, sha256(b"tap"))
    names = [log.publish_boot(create_boot()), log.publish_boot(create_boot(driver))]
    results = [log.verify_release(name) for name in names]
    assert [result.returncode for result in results] == [0, 0]
    difference = difflib.ndiff(*(result.stdout.splitlines()[1:] for result in results))
    assert [" ".join(line.split()) for line in difference if line[0] in "+-"] == [
        "- option ROMs and UEFI drivers: 0",
        "+ option ROMs and UEFI drivers: 1",
        f"+ PCR 2 driver {sha256(b'tap').hex()} EV_EFI_BOOT_SERVICES_DRIVER"
        " PciRoot(0x0)/Pci(0x1f,0x2)/\\EFI\\tap.efi",
    ]


@pytest.mark.parametrize("value, expected", [(b"\1", "on"), (b"\0", "off"), (b"", "off")])
def test_log_verify_firmware_secure_boot_variable_sets_state(log, value, expected):
    name = log.publish_boot(create_boot(secure_boot=value))
    assert f"\nSecure Boot: {expected}\n" in log.verify_release(name).stdout


def test_log_verify_firmware_false_types_and_descriptions_change_no_conclusion(log):
    enabled, disabled = encode_secure_boot(b"\1"), encode_secure_boot(b"\0")
    events = [
        encode_event(7, enabled, EV_VARIABLE, sha256(disabled)),
        encode_event(7, enabled, EV_VARIABLE),
    ]
    events += [encode_event(2, bytes(4), EV_SEPARATOR, sha256(b"driver")), *SEPARATORS]
    summary = log.get_summary(log.publish_boot(events))
    assert (summary["secure_boot"], summary["driver_count"]) == ("off", 1)
    late = log.publish_boot([*SEPARATORS, encode_event(7, enabled, EV_VARIABLE)])
    assert log.get_summary(late)["secure_boot"] == "unknown"


def test_log_verify_firmware_terminal_controls_in_description_are_escaped(log):
    name = log.publish_boot(create_boot())
    entry = cbor2.loads(log.read_entry(name))
    locality, events = cbor2.loads(entry[6])
    events[0][3] = "\x1b[2J\nSecure Boot: forged"
    log.replace_only_entry([*entry[:6], cbor2.dumps([locality, events])])
    output = log.verify_release(name).stdout
    assert "forged" in output and "\x1b" not in output and output.count("\nSecure Boot") == 1


def test_log_verify_firmware_unreachable_location_fails_and_prints_events(log):
    location = f"http://127.0.0.1:{network.allocate_port()}/boot.log"
    name = log.publish("--location", location, log.save_boot(create_boot())).split()[1]
    result = log.verify_release(name)
    assert result.returncode == 1 and location in result.stderr
    assert "Secure Boot: on" in result.stdout and "this release" not in result.stdout


def test_log_publish_firmware_startup_locality_is_kept(log):
    locality = encode_event(0, b"StartupLocality\0\3", EV_NO_ACTION, bytes(32))
    summary = log.get_summary(log.publish_boot([locality, *create_boot()]))
    assert summary["matches"] and summary["startup_locality"] == 3


@pytest.mark.parametrize(
    "change, expected_message",
    [
        (lambda events: [0, events[:2] + events[3:]], "the events replay to firmware:"),
        (lambda events: [0, events[::-1]], "the events replay to firmware:"),
        (lambda events: [3, events], "the events replay to firmware:"),
        (lambda events: [0, [*events, [1, 1, bytes(32), ""]]], "PCR 1 is not a firmware PCR"),
        (lambda events: [0, [[*events[0][:3], "x" * 201], *events[1:]]], "has 201 bytes"),
    ],
    ids=["omitted", "reordered", "locality", "other-pcr", "long-description"],
)
def test_log_entry_firmware_changed_events_are_refused(log, change, expected_message):
    name = log.publish_boot(create_boot(encode_event(2, encode_driver("tap"), EV_DRIVER)))
    entry = cbor2.loads(log.read_entry(name))
    log.replace_only_entry([*entry[:6], cbor2.dumps(change(cbor2.loads(entry[6])[1]))])
    result = tlog.run_unchecked("list", log.directory)
    assert result.returncode == 2 and expected_message in result.stderr


def test_log_entry_firmware_events_of_software_release_or_later_version_are_refused(log):
    entry = cbor2.loads(log.read_entry(log.publish_boot(create_boot())))
    for head, expected_message in ([2, 2], "only a firmware entry"), ([3, 1], "has version 3"):
        log.replace_only_entry([*head, *entry[2:]])
        assert expected_message in tlog.run_unchecked("list", log.directory).stderr


def test_log_publish_firmware_digest_and_renew_keep_events(log):
    item = log.save_boot(create_boot())
    name = subprocess.check_output(["relgate-image", "measure", "--boot-log", log.boot_log])
    name = name.decode().strip()
    log.publish(name)
    assert cbor2.loads(log.read_entry(name))[0] == 1
    log.publish(item, name)
    events = cbor2.loads(log.read_entry(name))[6]
    for command in ("publish", "renew"):
        result = tlog.run_unchecked(command, "--key", log.key, log.directory, name)
        assert (result.returncode, result.stderr) == (0, "")
        assert cbor2.loads(log.read_entry(name))[6] == events
    assert [entry["published"] for entry in log.list_entries("--all")] == [False] + [True] * 4


def test_log_publish_firmware_unpublished_release_warns_and_list_marks_it(log):
    names = [tlog.make_release_name(1), tlog.make_release_name(2), "firmware:" + "a" * 64]
    result = log.try_publish(*names)
    assert result.returncode == 0
    assert f"{names[0]} (and 1 more) is unpublished" in result.stderr
    assert f"{names[2]} is unpublished" in result.stderr
    assert not log.try_publish("--location", "https://files.test/a", names[1]).stderr
    assert (
        "is unpublished" in log.try_publish("--location", "https://files.test/a", names[2]).stderr
    )
    lines = tlog.run("list", log.directory).splitlines()
    marked = {line.split()[1] for line in lines if line.endswith(" (unpublished)")}
    assert marked == {names[0], names[2]}


def test_log_publish_firmware_many_events_shortens_descriptions_then_refuses(log):
    drivers = [
        encode_event(2, encode_driver(f"{index}" + "x" * 300), EV_DRIVER) for index in range(1025)
    ]
    name = log.publish_boot(drivers[:1024])
    assert len(log.read_entry(name)) < 50_000 and log.get_summary(name)["driver_count"] == 1024

    result = log.try_publish(log.save_boot(drivers))
    assert result.returncode == 2 and "1025 events" in result.stderr and log.size == 1
    name = subprocess.check_output(["relgate-image", "measure", "--boot-log", log.boot_log])
    log.publish(name.decode().strip())
    assert log.verify_release(name.decode().strip(), "--artifact", log.boot_log).returncode == 0


def test_log_publish_firmware_truncated_event_data_is_described_without_error(log):
    samples = (EV_DRIVER, encode_driver("tap")), (EV_VARIABLE, encode_secure_boot(b"\1"))
    samples += ((0x8000000A, b"\xffname"), (EV_DRIVER, b"\xff" * 64), (EV_VARIABLE, b"\xff" * 64))
    events = [
        encode_event(2, data[:size], kind) for kind, data in samples for size in range(len(data))
    ]
    assert len(log.get_summary(log.publish_boot(events))["events"]) == len(events)


@pytest.mark.parametrize(
    "content, expected_message",
    [(None, "a boot log, a bundle or 64 hex digits"), (b"", "no events"), (b"\x83\1", "input: ")],
)
def test_log_publish_firmware_invalid_file_publishes_nothing(
    log, tmp_path, content, expected_message
):
    if content is not None:
        (tmp_path / "input").write_bytes(content)
    result = log.try_publish(tlog.make_release_name(1), f"firmware:{tmp_path / 'input'}")
    assert result.returncode == 2 and expected_message in result.stderr and log.size == 0

# SPDX-License-Identifier: Apache-2.0
"""Format compatibility: the files in tests/stored load, and newer versions are refused."""

import base64
import contextlib
import json
import re
import shlex
import shutil
import subprocess

import cbor2
import pytest
import yaml

from harness import attested, commands, fake_node, host, manual, tlog

VERSIONS = sorted(path.parent for path in host.ROOT.glob("tests/stored/*/trust.yaml"))
REQUEST_BODY = "When is the marée haute?"
NEWER_VERSION_ERROR = "has version 2, and this relgate reads version 1"
NEWER_REPORT_ERROR = "the report has version 3, and this relgate reads versions 1 to 2"


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    """A copy of one version's directory in tests/stored. It is also the working directory."""
    monkeypatch.chdir(copy := shutil.copytree(request.param, tmp_path / "stored"))
    return copy


@pytest.fixture
def log(stored):
    return tlog.Log(stored / "log")


@pytest.fixture
def witness(stored, log):
    """The stored witness, listening on the port in the log's witnesses file."""
    witness = tlog.Witness(stored / "witness")
    witness.port = int((log.directory / "witnesses").read_text().rpartition(":")[2])
    with witness.serve(log):
        yield witness


def run_cli(command, status=0, fake_time=None):
    """Run command, under faketime if fake_time is set. Return stdout and stderr together."""
    clock = ["faketime", fake_time] if fake_time else []
    result = subprocess.run([*clock, *shlex.split(command)], capture_output=True, timeout=120)
    assert result.returncode == status, result.stderr
    return (result.stdout + result.stderr).decode()


def get_entry_names(entries):
    return {f"{entry['kind']}:{entry['digest']}" for entry in entries}


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_stored_versions_are_not_empty():
    assert VERSIONS


@pytest.mark.parametrize("name", ["attested.json", "unattested.json"])
def test_stored_report_loads_in_every_view(stored, name):
    report = json.loads((stored / name).read_bytes())
    assert report["complete"] and report["outboundCalls"][0]["body"] == REQUEST_BODY
    parsed, end = json.JSONDecoder().raw_decode(
        output := run_cli(f"relgate report show --json {name}")
    )
    assert parsed == report and "A version 1 report" in output[end:]
    for view_option in ("", "--full", "--html"):
        assert REQUEST_BODY in run_cli(f"relgate report show {view_option} {name}")
    assert json.loads(run_cli(f"relgate report list --json {name}"))["reports"][0]["toolCalls"] == 1


@pytest.mark.parametrize("step", [1, -1])
def test_stored_report_manual_command_extracts_processing_proxy_bundle(stored, step):
    report = json.loads((stored / "attested.json").read_bytes())
    report["candidates"] = report["candidates"][::step]
    (stored / "report.json").write_text(json.dumps(report))
    (line,) = re.findall(
        "(?s)jq .*?>proxy.bundle", manual.find_block("researcher", "--worker-of").text
    )
    subprocess.run(line, shell=True, check=True)
    (proxy,) = (each for each in report["candidates"] if each["state"] == "processed")
    assert (stored / "proxy.bundle").read_bytes() == base64.b64decode(proxy["bundle"])


@pytest.mark.parametrize("fake_time", ["2020-01-01", None, "+10 years"])
@pytest.mark.unsanitized
def test_stored_attested_report_verifies_at_any_date(stored, fake_time):
    assert "Verified" in run_cli(
        "relgate report verify --strict --trust trust.yaml attested.json", 0, fake_time
    )
    output = run_cli("relgate report show --trust trust.yaml attested.json", 0, fake_time)
    for expected_message in (
        "attested, verified",
        "did not process it",
        "validated for llm",
        "Denied",
    ):
        assert expected_message in output


WEAK_DIRECTORY = host.ROOT / "tests/stored/0.1.0/weak"
# Quoted for run_cli(), because the path of the checkout may contain spaces.
WEAK_ARGUMENT = shlex.quote(str(WEAK_DIRECTORY))


def test_stored_version_1_report_warns_of_refused_weaknesses(tmp_path):
    trust = yaml.safe_load((WEAK_DIRECTORY / "trust.yaml").read_text())
    verify = (
        f"relgate report verify --json --trust {tmp_path}/trust.yaml {WEAK_ARGUMENT}/report.json"
    )
    expected = "debug shared-backend unpublished unwitnessed {} software-tpm version-1"
    for keys, code in [({}, ""), ({"firmware": ["firmware:" + "00" * 32]}, "unpinned-firmware")]:
        (tmp_path / "trust.yaml").write_text(yaml.dump(trust | keys))
        warnings = json.loads(run_cli(verify))["warnings"]
        assert [warning["code"] for warning in warnings] == expected.format(code).split()


def test_stored_version_1_report_lists_devices():
    output = run_cli(
        f"relgate report show --trust {WEAK_ARGUMENT}/trust.yaml {WEAK_ARGUMENT}/report.json"
    )
    assert "DEBUG NODE, SHARED BACKEND" in output and "Device      /dev/ttyS0" in output


def test_stored_version_1_response_bypass_warns_of_key(tmp_path):
    report = json.loads((WEAK_DIRECTORY / "report.json").read_bytes())
    for response in (False, True):
        report["bypass"] = {"node": "a", "request": True, "response": response}
        (tmp_path / "report.json").write_text(json.dumps(report))
        assert (
            "holds the key" in run_cli(f"relgate report show {tmp_path}/report.json")
        ) == response


def test_stored_report_with_changed_version_fails(stored, log, witness):
    with run_device(stored, log) as device:
        new = device.request("http://llm/").report
    old = json.loads((WEAK_DIRECTORY / "report.json").read_bytes())
    for report, version, trust in [
        (new, 1, device.environment["RELGATE_TRUST"]),
        (old, 2, WEAK_DIRECTORY / "trust.yaml"),
    ]:
        (stored / "relabelled.json").write_text(json.dumps(report | {"version": version}))
        output = run_cli(
            f"relgate report verify --trust {shlex.quote(str(trust))} relabelled.json", 1
        )
        assert f"notes: the encoding has version {report['version']}" in output


def test_stored_version_1_bundle_is_refused_for_live_node(tmp_path):
    report = json.loads((WEAK_DIRECTORY / "report.json").read_bytes())
    (tmp_path / "bundle").write_bytes(base64.b64decode(report["candidates"][0]["bundle"]))
    options = f"--trust {WEAK_ARGUMENT}/trust.yaml --time {report['time']}"
    assert "has version 1, expected 2" in run_cli(
        f"relgate inspect bundle {options} {tmp_path}/bundle", 2
    )


def test_stored_policy_keeps_digest(stored):
    digest = json.loads((stored / "unattested.json").read_bytes())["policy"]["digest"]
    assert run_cli("relgatectl policy check policy.yaml") == f"{digest}\n"


def test_stored_log_proves_every_entry_and_release(stored, log):
    entries = log.list_entries("--all", "--trust", "trust.yaml")
    assert sorted(entry["index"] for entry in entries) == list(range(log.size))
    for name in get_entry_names(entries):
        assert run_cli(f"relgate-log prove --trust trust.yaml log {name}").endswith(log.checkpoint)
    report = json.loads((stored / "attested.json").read_bytes())
    for node in report["candidates"] + report["attestations"]:
        assert {f"software:{node['release']}", f"firmware:{node['firmware']}"} <= get_entry_names(
            entries
        )


def test_stored_log_grows_with_witness_and_monitor(stored, log, witness):
    before = log.fork(stored / "before")
    log.publish(tlog.make_release_name("new"))
    tlog.run("renew", "--key", log.key, log.directory, tlog.make_release_name("published"))
    trust = yaml.safe_load((stored / "trust.yaml").read_text())
    trust["log"]["witnesses"] = [witness.vkey]
    (stored / "witnessed.yaml").write_text(yaml.dump(trust))

    monitor = "relgate-log monitor --trust witnessed.yaml --state monitor log"
    seen = [line.split()[1] for line in run_cli(monitor).splitlines()]
    assert seen == [tlog.make_release_name(label) for label in ("waiting", "new", "published")]
    assert "shrank" in run_cli("relgate-log monitor --trust trust.yaml --state monitor before", 1)
    assert "0 of the 1 witnesses" in run_cli(
        f"relgate-log renew --key log.key {before.directory}", 1
    )


def test_stored_witness_state_refuses_fork(stored, log, witness):
    other = tlog.Log(stored / "other", log.key)
    other.append_releases(log.size + 1)
    shutil.copy(log.directory / "witnesses", other.directory)
    assert "HTTP status 422" in run_cli("relgate-log renew --key log.key other", 1)


@contextlib.contextmanager
def run_device(stored, log):
    """Yield a device with the stored state, whose gateway lists a node with proofs from log."""
    (directory := stored / f"{log.directory.name}-operator").mkdir()
    with (
        attested.Operator(directory) as operator,
        tlog.run_nginx(log.directory, directory / "nginx") as url,
    ):
        operator.log = log
        operator.trust_file = operator.save_file(operator.make_trust(url=url))
        with (
            fake_node.FakeNode(operator.create_node()) as node,
            commands.run_gateway(node) as gateway,
        ):
            device = commands.Device(operator, gateway.url)
            device.environment["XDG_STATE_HOME"] = str(stored / "device")
            yield device


def test_stored_device_state_refuses_fork_and_follows_log(stored, log, witness):
    other = tlog.Log(stored / "other", log.key)
    other.append_releases(log.size)
    with run_device(stored, other) as device:
        assert "split view" in device.request("http://llm/").text
    before = log.fork(stored / "before")
    with run_device(stored, log) as device:
        assert device.request("-d", "tides", "http://llm/").body == b"tides"
    rolled_back = (
        f"relgate-log monitor --trust trust.yaml --state device/relgate/logs {before.directory}"
    )
    assert f"shrank from size {log.size} to {before.size}" in run_cli(rolled_back, 1)


def bump_cbor_version(data):
    """Set the version to 2, and add a field, as a newer format may."""
    return cbor2.dumps([2, *cbor2.loads(data)[1:], "more"])


def bump_text_version(data):
    return re.sub(rb"(version\"?: |@v)1", rb"\g<1>2", data, count=1)


def bump_report_version(data):
    return json.dumps(json.loads(data) | {"version": 3}).encode()


def change_key_type(data):
    start, material = re.fullmatch(rb"((?:[^+]*\+){4})(.*)\n", data).groups()
    return start + base64.b64encode(b"\x09" + base64.b64decode(material)[1:])


PUBLISH_COMMAND = f"relgate-log publish --key log.key log {tlog.make_release_name('new')}"


@pytest.mark.parametrize(
    ("pattern", "make_newer", "command", "expected_message"),
    [
        (
            "attested.json",
            bump_report_version,
            "relgate report verify attested.json",
            NEWER_REPORT_ERROR,
        ),
        (
            "attested.json",
            bump_report_version,
            "relgate report list attested.json",
            NEWER_REPORT_ERROR,
        ),
        (
            "trust.yaml",
            bump_text_version,
            "relgate-log list --trust trust.yaml log",
            "reads only version 1",
        ),
        (
            "policy.yaml",
            b"version: 2\n".__add__,
            "relgatectl policy check policy.yaml",
            "only version 1",
        ),
        ("log/index/root", bump_cbor_version, PUBLISH_COMMAND, NEWER_VERSION_ERROR),
        (
            "log/index/root",
            bump_cbor_version,
            "relgate-log init --key log.key --origin log.test --quorum 0 log",
            NEWER_VERSION_ERROR,
        ),
        (
            "log/index/root",
            bump_cbor_version,
            f"relgate-log prove log {tlog.make_release_name('published')}",
            NEWER_VERSION_ERROR,
        ),
        ("log/.journal", bump_cbor_version, PUBLISH_COMMAND, NEWER_VERSION_ERROR),
        (
            "log/witnesses",
            bump_text_version,
            "relgate-log renew --key log.key log",
            NEWER_VERSION_ERROR,
        ),
        ("log.key", change_key_type, PUBLISH_COMMAND, "key type 9 is not supported"),
        (
            "witness.key",
            change_key_type,
            "relgate-log witness --key witness.key --name witness.test",
            "key type 9",
        ),
        (
            "monitor/*",
            bump_cbor_version,
            "relgate-log monitor --trust trust.yaml --state monitor log",
            NEWER_VERSION_ERROR,
        ),
    ],
    ids=lambda value: " ".join(value.split()[:2]) if isinstance(value, str) else "",
)
def test_stored_newer_version_is_refused_and_unmodified(
    stored, pattern, make_newer, command, expected_message
):
    (path,) = stored.glob(pattern)
    path.write_bytes(make_newer(path.read_bytes()))
    before = read_all_files(stored)
    output = run_cli(command, 2)
    assert expected_message in output and "damaged" not in output
    assert read_all_files(stored) == before


def test_stored_newer_device_state_stops_request(stored, log, witness):
    (path,) = stored.glob("device/relgate/logs/*")
    path.write_bytes(newer_state := bump_cbor_version(path.read_bytes()))
    with run_device(stored, log) as device:
        result = device.request("http://llm/")
    assert result.status == 1 and f"{path}: the encoding {NEWER_VERSION_ERROR}" in result.text
    assert path.read_bytes() == newer_state and not result.report


def test_stored_newer_witness_state_cosigns_nothing(stored, log, witness):
    (path,) = witness.state.iterdir()
    path.write_bytes(newer_state := b"relgate-witness@v2\n")
    assert (
        "cannot use its state" in run_cli(PUBLISH_COMMAND, 1) and path.read_bytes() == newer_state
    )

# SPDX-License-Identifier: Apache-2.0
"""relgate-log: publishing, reading and monitoring."""

import base64
import concurrent.futures
import gzip
import itertools
import json
import os
import shutil
import signal
import subprocess

import cbor2
import pytest

from harness import host, tlog
from harness.attested import Operator, sha256


@pytest.fixture
def trust(log, tmp_path):
    path = tmp_path / "trust.yaml"
    path.write_text(json.dumps({"version": 1, "log": {"key": log.vkey}}))
    return path


def get_entry_names(entries):
    return [f"{e['kind']}:{e['digest']}" for e in sorted(entries, key=lambda e: e["index"])]


def compute_merkle_root(leaves):
    if len(leaves) == 1:
        return sha256(b"\0" + leaves[0])
    split = 1 << (len(leaves) - 1).bit_length() - 1
    return sha256(b"\1" + compute_merkle_root(leaves[:split]) + compute_merkle_root(leaves[split:]))


def read_entries(log):
    """Return the entry names, parsed per the C2SP tiles spec and checked against the checkpoint."""
    leaves = []
    for index in range(-(-log.size // 256)):
        width = log.size - 256 * index
        name = f"{index:03}" + (f".p/{width}" if width < 256 else "")
        bundle = (log.directory / "tile/entries" / name).read_bytes()
        while bundle:
            end = 2 + int.from_bytes(bundle[:2])
            leaves.append(bundle[2:end])
            bundle = bundle[end:]
        hashes = b"".join(sha256(b"\0" + leaf) for leaf in leaves[256 * index :])
        assert (log.directory / "tile/0" / name).read_bytes() == hashes
    text = (
        f"{log.origin}\n{len(leaves)}\n{base64.b64encode(compute_merkle_root(leaves)).decode()}\n"
    )
    assert log.checkpoint == f"{text}\n{tlog.sign_note(log.key, text)}"
    return [f"software:{cbor2.loads(leaf)[2].hex()}" for leaf in leaves]


def is_refused(result, cause, status=2):
    return result.returncode == status and cause in result.stderr


def test_log_publish_across_tiles_keeps_every_entry_provable(log):
    published = []
    for count in (1, 254, 1, 1, 255, 1, 700):
        published += log.append_releases(count)
        assert read_entries(log) == published
    assert get_entry_names(log.list_entries()) == published
    for index in range(0, len(published), 37):
        assert f"\nindex {index}\n".encode() in log.prove(published[index])
    assert is_refused(
        tlog.run_unchecked("prove", log.directory, tlog.make_release_name("x")), "not in the log", 1
    )
    partial = {path.name for path in log.directory.glob("tile/[0e]*/*.p")}
    assert partial == {"004.p"}, "partial tiles must be deleted once the full tile exists"


def test_log_init_keeps_key_private_and_never_resets_log(log, tmp_path):
    log.append_releases()
    assert log.key.stat().st_mode & 0o777 == 0o600
    assert log.init() == log.vkey and log.size == 1

    def init(key, origin="log.test"):
        return tlog.run_unchecked("init", "--key", key, "--origin", origin, log.directory)

    assert is_refused(init(log.directory / "tile/../key"), "would be served")
    assert is_refused(init(log.key, "other.test"), "is the key of log.test")
    assert is_refused(init(tlog.Log(tmp_path / "other").key), "holds another log", 1)
    assert is_refused(init(tmp_path / "typo.key"), "typo.key is missing")
    (log.directory / "checkpoint").unlink()
    assert is_refused(init(log.key), "tiles but no checkpoint")
    assert is_refused(init(tmp_path / "typo.key"), "tiles but no checkpoint")
    assert not (tmp_path / "typo.key").exists()
    (tmp_path / "link.key").symlink_to(log.key.rename(log.directory / "key"))
    assert is_refused(init(tmp_path / "link.key"), "would be served")


@pytest.mark.parametrize(
    "options, cause",
    [
        (["--origin", "two words"], "no space"),
        (["--witness", "junk"], "witness 1: expected the witness's key"),
        (["--quorum", "1"], "a quorum of 1 needs as many witnesses, and the log has 0"),
    ],
)
def test_log_init_invalid_option_creates_no_files(tmp_path, options, cause):
    command = ["init", "--key", tmp_path / "key", "--origin", "a.test", *options, tmp_path / "log"]
    assert is_refused(tlog.run_unchecked(*command), cause)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["software:abc"], "64 hex digits"),
        (["kernel:" + "0" * 64], "expected software:"),
        (["identity:/dev/null"], "not valid X.509"),
        (["--expires", "2020-01-01"], "in the future"),
        (["--expires", "2999-02-30"], "not a time"),
        (["--days", "0"], "in the future"),
        (["--location", "file:///etc/passwd"], "--location"),
        (["--location", "http://a.test/" + "x" * 65500], "at most 65535"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_log_publish_one_invalid_item_publishes_nothing(log, arguments, cause):
    result = tlog.run_unchecked(
        "publish", "--key", log.key, log.directory, tlog.make_release_name(1), *arguments
    )
    assert is_refused(result, cause), result.stderr
    tlog.run("renew", "--key", log.key, log.directory)
    assert log.size == 0


def test_log_publish_stdin_with_bom_and_crlf_is_accepted(log):
    text = f"\ufeff{tlog.make_release_name(1)}\r\n\r\n{tlog.make_release_name(2)}"
    tlog.run("publish", "--key", log.key, log.directory, "-", stdin=text)
    assert read_entries(log) == [tlog.make_release_name(1), tlog.make_release_name(2)]


def test_log_list_expiring_entry_is_listed_until_renewed(log):
    soon, later = tlog.make_release_name("soon"), tlog.make_release_name("later")
    log.publish("--days", "3", "--location", "https://files.test/disk", soon)
    log.publish(later)
    assert {e["index"]: e["state"] for e in log.list_entries()} == {0: "expiring", 1: "valid"}
    assert get_entry_names(log.list_entries("--expiring", "4")) == [soon]

    tlog.run("renew", "--key", log.key, "--days", "90", log.directory, soon)
    # An entry that expires sooner revokes nothing: a node can still prove the earlier entry.
    log.publish("--days", "1", later)
    states = {e["index"]: (e["state"], e["location"]) for e in log.list_entries("--all")}
    assert states == {
        0: ("superseded", "https://files.test/disk"),
        1: ("provable", ""),
        2: ("valid", "https://files.test/disk"),
        3: ("expiring", ""),
    }
    unknown = tlog.run_unchecked(
        "renew", "--key", log.key, log.directory, tlog.make_release_name("never")
    )
    assert is_refused(unknown, "not in the log", 1)


def test_log_renew_without_days_never_shortens_expiry(log):
    long, short = tlog.make_release_name("long"), tlog.make_release_name("short")
    log.publish("--days", "365", long)
    log.publish("--days", "3", short)
    tlog.run("renew", "--key", log.key, log.directory, long, short)
    expires = {e["index"]: e["expires"] for e in log.list_entries("--all")}
    assert expires[2] == expires[0] and expires[1] < expires[3] < expires[0]
    tlog.run("renew", "--key", log.key, "--days", "2", log.directory, long)
    assert get_entry_names(log.list_entries("--expiring", "2")) == [long]


@pytest.mark.unsanitized
def test_log_list_expiry_state_follows_proved_entry(log):
    def get_states(days, *options):
        command = ["faketime", "-f", f"+{days}d", tlog.PROGRAM, "list", "--json", *options]
        lines = subprocess.check_output([*command, log.directory]).splitlines()
        return {e["index"]: e["state"] for e in map(json.loads, lines)}

    for days in (100, 365, 200, 30):
        log.publish("--days", days, tlog.make_release_name(1))
    assert b"\nindex 3\n" in log.prove(tlog.make_release_name(1))
    assert get_states(0) == {1: "provable", 3: "valid"}
    assert get_states(0, "--expiring", "7") == get_states(360, "--expiring", "7") == {}
    assert get_states(28, "--expiring", "7") == {3: "expiring"}
    assert get_states(31) == {1: "provable", 3: "expired"}
    assert get_states(366) == {}
    assert get_states(366, "--all") == dict.fromkeys(range(3), "superseded") | {3: "expired"}


@pytest.mark.parametrize("command", ["publish", "renew", "renew one"])
@pytest.mark.parametrize("damage", ["rm -r index", "rm index/a", "echo >index/a"])
def test_log_publish_missing_or_corrupt_index_is_rebuilt(log, damage, command):
    name = "software:" + "a" * 64
    log.publish(name)
    published = log.append_releases(600)
    log.publish(published[0])
    index = {path: path.read_bytes() for path in log.directory.glob("index/*")}
    subprocess.run(damage, shell=True, cwd=log.directory, check=True)
    assert not log.prove(name)

    items = [] if command == "renew" else [name]
    tlog.run(command.split()[0], "--key", log.key, log.directory, *items)
    assert set(log.directory.glob("index/*")) == set(index)
    expected_indices = {name: 602 if items else 0, published[0]: 601, published[-1]: 600}
    for entry_name, entry_index in expected_indices.items():
        assert f"\nindex {entry_index}\n".encode() in log.prove(entry_name)


def test_log_publish_concurrent_processes_lose_no_entry(log):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        batches = list(pool.map(log.append_releases, [1, 40, 200, 3] * 6))
    entries = read_entries(log)
    assert len(entries) == sum(map(len, batches))
    for batch in batches:
        start = entries.index(batch[0])
        assert entries[start : start + len(batch)] == batch


def publish_and_kill(syscall, number, log, items):
    """Publish items, with SIGKILL on the number-th entry to syscall. Return whether it fired."""
    command = [
        "strace",
        "-qq",
        "-o",
        "/dev/null",
        "-e",
        f"inject={syscall}:signal=KILL:when={number}",
    ]
    command += ["relgate-log", "publish", "--key", log.key, log.directory, *items]
    status = subprocess.run(command, stdout=subprocess.DEVNULL, timeout=120).returncode
    assert status in (0, -signal.SIGKILL)
    return status != 0


SLOW_SYSCALLS = [
    pytest.param(syscall, marks=pytest.mark.slow)
    for syscall in ("write", "fsync", "linkat", "mkdir", "rmdir", "unlink")
]


@pytest.mark.parametrize("syscall", ["rename", *SLOW_SYSCALLS])
@pytest.mark.unsanitized
def test_log_publish_killed_at_any_syscall_loses_no_entry(log, tmp_path, syscall):
    # The batch fills a tile, starts the next and splits the index.
    before, batch = (
        log.append_releases(510),
        [tlog.make_release_name(number) for number in range(4)],
    )
    for number in itertools.count(1):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        copy = log.fork(tmp_path / "copy")
        # Most unlink calls are for partial tiles that do not exist, so only a sample is tested.
        if not publish_and_kill(syscall, number**2 if syscall == "unlink" else number, copy, batch):
            break
        assert read_entries(copy) in (before, before + batch)
        assert copy.prove(before[-1])
        tiles = {p: p.read_bytes() for p in copy.directory.glob("tile/*/[0-9][0-9][0-9]")}
        accepted = bool(tiles.keys() & {copy.directory / "tile/entries/001"})

        after = copy.append_releases()
        entries = read_entries(copy)
        assert entries == before + batch + after or (entries == before + after and not accepted)
        assert all(path.read_bytes() == content for path, content in tiles.items())
        assert all(copy.prove(name) for name in (entries[0], *entries[-3:]))
    assert number > 1


@pytest.mark.unsanitized
def test_log_publish_killed_leaves_no_temporary_file(log):
    log.append_releases()
    for number in range(1, 8):
        assert publish_and_kill("fsync", number, log, [tlog.make_release_name(number)])
    files = {path.name for path in log.directory.rglob("*") if path.is_file()}
    assert {name for name in files if not name.isdigit()} <= {"checkpoint", "root", ".journal"}


@pytest.mark.unsanitized
def test_log_publish_without_o_tmpfile_succeeds(log):
    """NFS and 9p lack O_TMPFILE. Hiding /proc has the same effect, as linkat() needs it."""
    without_proc = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none /proc && exec "$@"',
        "sh",
    ]
    publish = [tlog.PROGRAM, "publish", "--key", log.key, log.directory, tlog.make_release_name(1)]
    subprocess.run([*without_proc, *publish], check=True)
    assert read_entries(log) == [tlog.make_release_name(1)]
    assert {path.name for path in log.directory.iterdir()} == {"checkpoint", "index", "tile"}


def test_log_renew_tampered_directory_signs_nothing(log):
    (name,) = log.append_releases()
    forged = cbor2.dumps([1, 2, bytes(32), 2**32, "", b""])
    journal = log.directory / ".journal"
    journal.write_bytes(cbor2.dumps([1, 1, len(forged).to_bytes(2) + forged, b""]))
    assert is_refused(
        tlog.run_unchecked("renew", "--key", log.key, log.directory), "not written with", 1
    )
    journal.unlink()

    for tile in ("tile/0/000.p/1", "tile/entries/000.p/1"):
        original = (log.directory / tile).read_bytes()
        (log.directory / tile).write_bytes(
            original[:-3] + bytes([original[-3] ^ 1]) + original[-2:]
        )
        assert tlog.run_unchecked("renew", "--key", log.key, log.directory, name).returncode == 1
        assert tlog.run_unchecked("renew", "--key", log.key, log.directory).returncode == 1
        (log.directory / tile).write_bytes(original)
    assert read_entries(log) == [name]


def test_log_read_from_nginx_with_gzipped_entries_succeeds(log, trust, tmp_path):
    mask = os.umask(0o077)
    try:
        published = log.append_releases(600)
    finally:
        os.umask(mask)
    assert all(path.stat().st_mode & 0o004 for path in log.directory.rglob("*"))
    for bundle in log.directory.glob("tile/entries/00[01]"):
        bundle.with_suffix(".gz").write_bytes(gzip.compress(bundle.read_bytes()))
        bundle.unlink()
    with tlog.run_nginx(log.directory, tmp_path / "nginx", "gzip_static always;") as url:
        assert len(tlog.run("list", "--trust", trust, url).splitlines()) == 600
        assert "\nindex 300\n" in tlog.run("prove", "--trust", trust, url, published[300])
        assert is_refused(tlog.run_unchecked("list", url + "elsewhere"), "404")


@pytest.mark.parametrize("tile", ["0/001", "1/000.p/2", "entries/001", "entries/002.p/88"])
def test_log_read_modified_tile_is_refused(log, trust, tmp_path, tile):
    log.append_releases(600)
    path = log.directory / "tile" / tile
    path.write_bytes(path.read_bytes()[:10] + b"changed" + path.read_bytes()[17:])
    result = tlog.run_unchecked("list", log.directory)
    assert result.returncode == 1 and not result.stdout
    monitor = ["monitor", "--trust", trust, "--state", tmp_path / "state", log.directory]
    assert tlog.run_unchecked(*monitor).returncode == 1


@pytest.mark.parametrize("tile, cause", [("001", "the tile above"), ("002.p/88", "signed root")])
def test_log_read_substituted_entries_and_hashes_are_refused(log, tmp_path, tile, cause):
    fork = log.fork(tmp_path / "fork")
    log.append_releases(600)
    fork.append_releases(600)
    for level in ("0", "entries"):
        shutil.copy(fork.directory / "tile" / level / tile, log.directory / "tile" / level / tile)
    assert is_refused(tlog.run_unchecked("list", log.directory), cause, 1)


def test_log_monitor_prints_entries_once_and_detects_fork_or_rollback(log, trust, tmp_path):
    def monitor(monitored_log):
        options = ["--json", "--trust", trust, "--state", tmp_path / "state"]
        return tlog.run_unchecked("monitor", *options, monitored_log.directory)

    for count in (0, 3, 0, 300, 1):
        published = log.append_releases(count) if count else []
        result = monitor(log)
        assert result.returncode == 0
        assert get_entry_names(map(json.loads, result.stdout.splitlines())) == published

    fork = log.fork(tmp_path / "fork")
    log.append_releases()
    monitor(log)
    assert is_refused(monitor(fork), "shrank from size 305 to 304", 1)
    assert not list(tmp_path.glob("state/*.evidence"))
    fork.append_releases()
    for cause in ("two roots", "does not start with"):
        result = monitor(fork)
        assert is_refused(result, cause, 1) and not result.stdout
        evidence = tmp_path / result.stderr.split()[-1]
        assert (evidence / "accepted.checkpoint").read_text() == log.checkpoint
        assert (evidence / "refused.checkpoint").read_text() == fork.checkpoint
        fork.append_releases()
    assert monitor(log).returncode == 0


def test_log_monitor_smaller_checkpoint_is_evidence_only_if_forked(log, trust, tmp_path):
    def run_monitor(directory):
        return tlog.run_unchecked(
            "monitor", "--trust", trust, "--state", tmp_path / "state", directory
        )

    log.append_releases()
    stale_checkpoint, fork = log.checkpoint, log.fork(tmp_path / "fork")
    fork.append_releases()
    log.append_releases(3)
    assert run_monitor(log.directory).returncode == 0
    cache = log.fork(tmp_path / "cache")
    (cache.directory / "checkpoint").write_text(stale_checkpoint)
    assert is_refused(
        run_monitor(cache.directory), "shrank from size 4 to 1: the checkpoint is an", 1
    )
    assert is_refused(run_monitor(fork.directory), "shrank from size 4 to 2: cannot check", 1)
    assert not list(tmp_path.glob("state/*.evidence"))
    (cache.directory / "checkpoint").write_text(fork.checkpoint)
    assert is_refused(run_monitor(cache.directory), "shrank from size 4 to 2: split view", 1)
    [evidence] = tmp_path.glob("state/*.evidence/*/refused.checkpoint")
    assert evidence.read_text() == fork.checkpoint


def test_log_monitor_wrong_key_type_in_trust_file_stores_no_evidence(log, trust, tmp_path):
    log.append_releases()
    settings = {"key": log.vkey, "witnesses": [tlog.Log(tmp_path / "other").vkey]}
    trust.write_text(json.dumps({"version": 1, "log": settings}))
    result = tlog.run_unchecked(
        "monitor", "--trust", trust, "--state", tmp_path / "state", log.directory
    )
    assert is_refused(result, "not a witness's") and not list(tmp_path.glob("state/*"))


def test_log_monitor_follow_survives_outage(log, trust, tmp_path):
    output = tmp_path / "output"
    outage = f"if (-f {tmp_path}/down) {{ return 503; }}"
    with (
        tlog.run_nginx(log.directory, tmp_path / "nginx", outage) as url,
        output.open("w") as output_file,
    ):
        (tmp_path / "down").touch()
        command = ["relgate-log", "monitor", "--trust", trust, "--state", tmp_path / "state"]
        with host.spawn([*command, "--follow", "1", url], stdout=output_file, stderr=output_file):
            host.wait_for(lambda: "503" in output.read_text(), "the 503 error")
            (name,) = log.append_releases()
            (tmp_path / "down").unlink()
            host.wait_for(lambda: name in output.read_text(), "the new entry")


def test_log_verify_boot_log_artifact_is_remeasured(tmp_path):
    with Operator(tmp_path) as operator, tlog.run_nginx(tmp_path, tmp_path / "nginx") as url:
        node, log = operator.create_node(publish=False), operator.log
        log.publish(node.firmware)

        def verify(release, *options):
            return tlog.run_unchecked(
                "verify", "--trust", operator.trust_file, *options, log.directory, release
            )

        result = verify(node.firmware)
        assert result.returncode == 1 and "measured but unpublished" in result.stdout
        artifact = operator.save_file(node.attest().event_log)
        assert verify(node.firmware, "--artifact", artifact).returncode == 0

        log.publish("--location", url + artifact.name, node.firmware)
        assert json.loads(verify(node.firmware, "--json").stdout)["matches"]
        command = (
            f"relgate-log verify --trust {operator.trust_file} {log.directory} {node.firmware}"
        )
        on_terminal = ["env", "TERM=xterm", "script", "-qec", command, "/dev/null"]
        assert b"Downloading the artifact: 100%" in subprocess.check_output(on_terminal)
        assert not verify(node.firmware).stderr
        artifact.write_bytes(artifact.read_bytes().replace(sha256(b"firmware"), bytes(32)))
        result = verify(node.firmware)
        assert result.returncode == 1 and "MISMATCH" in result.stdout
        artifact.unlink()
        assert is_refused(verify(node.firmware), "404", 1)
        assert is_refused(verify("0" * 64), "software release 0000", 1)

# SPDX-License-Identifier: Apache-2.0
"""The C2SP witness protocol: relgate-log as the witness and as its client."""

import base64
import concurrent.futures
import contextlib
import http.client
import json
import socket

import pytest

from harness import tlog
from harness.attested import sha256


@pytest.fixture
def witness(tmp_path):
    return tlog.Witness(tmp_path / "witness")


def send_request(witness, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", witness.port, 60)) as client:
        client.request("POST" if body else "GET", path, body and body.encode())
        response = client.getresponse()
        return response.status, response.read().decode(), response.getheader("Content-Type")


def add_checkpoint(witness, old_size, checkpoint, proof=()):
    hashes = "".join(base64.b64encode(item).decode() + "\n" for item in proof)
    return send_request(witness, "/add-checkpoint", f"old {old_size}\n{hashes}\n{checkpoint}")


def get_consistency_proof(log):
    """Return the consistency proof from size 1 to 2, which is the second leaf's hash."""
    return [(log.directory / "tile/0/000.p/2").read_bytes()[32:]]


def configure_witnesses(log, *witnesses, quorum):
    options = [argument for w in witnesses for argument in ("--witness", f"{w.vkey} {w.url}")]
    log.init(*options, "--quorum", quorum)


def make_monitor_arguments(log, witness, directory):
    """Write a trust file that requires witness, and return the arguments of a monitor for it."""
    trust = directory / "trust.yaml"
    settings = {"key": log.vkey, "witnesses": [witness.vkey]}
    trust.write_text(json.dumps({"version": 1, "log": settings}))
    return ["monitor", "--trust", trust, "--state", directory / "state", log.directory]


def test_log_witness_each_request_gets_specified_status(log, witness, tmp_path):
    def sign_checkpoint(text):
        return f"{text}\n{tlog.sign_note(log.key, text)}"

    checkpoint_path = f"/{sha256(b'log.test').hex()}/checkpoint"
    other_fork = log.fork(tmp_path / "fork")
    log.append_releases()
    other_fork.append_releases()
    first = log.checkpoint
    with witness.serve(log):
        assert send_request(witness, checkpoint_path)[0] == 404
        assert (
            add_checkpoint(witness, 0, tlog.Log(tmp_path / "a", origin="a.test").checkpoint)[0]
            == 404
        )
        assert add_checkpoint(witness, 0, tlog.Log(tmp_path / "namesake").checkpoint)[0] == 403
        assert add_checkpoint(witness, 0, first.replace("\n1\n", "\n2\n"))[0] == 403
        assert add_checkpoint(witness, 2, first)[0] == 400
        assert add_checkpoint(witness, "01", first)[0] == 400
        assert add_checkpoint(witness, 1, first) == (409, "0\n", "text/x.tlog.size")
        assert add_checkpoint(witness, 0, first, [bytes(32)])[0] == 422
        assert (
            add_checkpoint(
                witness, 0, sign_checkpoint(tlog.get_note_text(first).replace("\n1\n", "\n0\n"))
            )[0]
            == 422
        )

        status, line, _ = add_checkpoint(witness, 0, first + "— stranger AAAAAAAA\n")
        timestamp = int.from_bytes(base64.b64decode(line.split()[2])[4:12])
        assert status == 200 and timestamp
        assert line == tlog.sign_note(witness.key, tlog.get_note_text(first), timestamp)
        assert send_request(witness, checkpoint_path)[:2] == (200, first + line)

    log.append_releases()
    with witness.serve(log):
        assert add_checkpoint(witness, 0, log.checkpoint)[:2] == (409, "1\n"), (
            "state must survive a kill"
        )
        assert add_checkpoint(witness, 1, other_fork.checkpoint)[0] == 422
        assert add_checkpoint(witness, 1, log.checkpoint)[0] == 422
        assert add_checkpoint(witness, 1, log.checkpoint, [bytes(32)])[0] == 422
        assert add_checkpoint(witness, 1, log.checkpoint, get_consistency_proof(log))[0] == 200
        assert add_checkpoint(witness, 2, first)[0] == 400


def test_log_witness_concurrent_forks_get_one_cosignature(log, witness, tmp_path):
    log.append_releases()
    forks = [log.fork(tmp_path / f"fork{number}") for number in range(6)]
    for fork in forks:
        fork.append_releases()
    with witness.serve(log), concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert add_checkpoint(witness, 0, log.checkpoint)[0] == 200
        statuses = pool.map(
            lambda f: add_checkpoint(witness, 1, f.checkpoint, get_consistency_proof(f))[0], forks
        )
        assert sorted(statuses) == [200] + [409] * 5


def test_log_witness_idle_and_oversized_requests_do_not_block(log, witness):
    log.append_releases()
    with witness.serve(log), contextlib.ExitStack() as idle:
        for _ in range(600):
            idle.enter_context(socket.create_connection(("127.0.0.1", witness.port)))
        assert send_request(witness, "/add-checkpoint", "x" * (256 * 1024 + 1))[0] == 413
        assert add_checkpoint(witness, 0, log.checkpoint)[0] == 200


def test_log_witness_checkpoint_without_quorum_is_not_published(log, tmp_path):
    a, b, c = (tlog.Witness(tmp_path / name) for name in "abc")
    trust = tmp_path / "trust.yaml"
    settings = {"key": log.vkey, "witnesses": [a.vkey, b.vkey, c.vkey], "quorum": 2}
    trust.write_text(json.dumps({"version": 1, "log": settings}))
    (name,) = log.append_releases()
    assert (
        "0 of the 2 witness" in tlog.run_unchecked("list", "--trust", trust, log.directory).stderr
    )
    configure_witnesses(log, a, b, c, quorum=2)

    with a.serve(log):
        with b.serve(log):
            log.append_releases(300)
        visible = log.checkpoint
        for item in (name, tlog.make_release_name("waits")):
            result = tlog.run_unchecked("publish", "--key", log.key, log.directory, item)
            assert result.returncode == 1 and "the entries are saved" in result.stderr
        assert log.checkpoint == visible
        assert b"\nindex 0\n" in log.prove(name) and not log.prove(tlog.make_release_name("waits"))

        # a is now ahead of the published size, and c has no checkpoint.
        with c.serve(log):
            tlog.run("renew", "--key", log.key, log.directory)
    assert log.size == 303 and b"\nindex 301\n" in log.prove(name)
    assert tlog.make_release_name("waits") in tlog.run("list", "--trust", trust, log.directory)


def test_log_witness_empty_log_is_cosigned(log, witness, tmp_path):
    monitor = make_monitor_arguments(log, witness, tmp_path)
    configure_witnesses(log, witness, quorum=1)
    with witness.serve(log):
        for _ in range(2):
            tlog.run("renew", "--key", log.key, log.directory)
            assert tlog.run(*monitor) == ""
        (name,) = log.append_releases()
    assert name in tlog.run(*monitor)


def test_log_monitor_known_checkpoint_without_quorum_is_not_evidence(log, witness, tmp_path):
    monitor = make_monitor_arguments(log, witness, tmp_path)
    configure_witnesses(log, witness, quorum=1)
    checkpoints = []
    with witness.serve(log):
        for _ in range(2):
            log.append_releases()
            checkpoints.append(log.checkpoint)
    tlog.run(*monitor)
    for checkpoint, cause in zip(checkpoints, ("shrank", "witness"), strict=True):
        lines = [line for line in checkpoint.splitlines(True) if "witness.test" not in line]
        (log.directory / "checkpoint").write_text("".join(lines))
        result = tlog.run_unchecked(*monitor)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert not list(tmp_path.glob("state/*.evidence"))


def test_log_witness_quorum_change_keeps_witness_list(log, witness, tmp_path):
    configure_witnesses(log, witness, tlog.Witness(tmp_path / "absent"), quorum=2)
    listed = (log.directory / "witnesses").read_text()
    for quorum in (0, 1):
        log.init("--quorum", quorum)
        expected = listed.replace("quorum 2", f"quorum {quorum}")
        assert (log.directory / "witnesses").read_text() == expected
    result = tlog.run_unchecked(
        "init", "--key", log.key, "--origin", log.origin, "--quorum", 3, log.directory
    )
    assert result.returncode == 2 and "the log has 2" in result.stderr
    with witness.serve(log):
        log.append_releases()
    assert "witness.test" in log.checkpoint


def test_log_witness_restored_backup_cannot_fork_log(log, witness, tmp_path):
    configure_witnesses(log, witness, quorum=1)
    with witness.serve(log):
        log.append_releases()
        backup = log.fork(tmp_path / "backup")
        log.append_releases(2)
        for cause in ("shrank", "two roots", "does not lead"):
            result = tlog.run_unchecked(
                "publish", "--key", log.key, backup.directory, tlog.make_release_name(cause)
            )
            assert result.returncode == 1 and cause in result.stderr
    assert backup.size == 1


def test_log_witness_invalid_cosignature_is_not_published(log, witness, serve):
    stale = tlog.sign_note(witness.key, "another text\n", 1).encode()
    witness.url = f"http://127.0.0.1:{serve(handler=lambda call: call.reply(stale)).port}"
    configure_witnesses(log, witness, quorum=0)
    result = tlog.run_unchecked(
        "publish", "--key", log.key, log.directory, tlog.make_release_name(1)
    )
    assert result.returncode == 0 and "no valid cosignature" in result.stderr
    assert log.checkpoint.count("—") == 1

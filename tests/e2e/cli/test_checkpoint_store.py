# SPDX-License-Identifier: Apache-2.0
"""The device's checkpoint store. A bundle counts as accepted if the device sends its request."""

import concurrent.futures
import ipaddress
import os
import shutil
import subprocess
import threading

import cbor2
import pytest

from harness import log_relay, tlog
from harness.attested import WORKER


class Device:
    """Runs relgate request against a mock gateway that lists one bundle and serves a log."""

    listing_count = 1  # how many times the gateway lists the bundle

    def __init__(self, operator, serve):
        self.operator, self.trust = operator, operator.trust_file
        self.log_symlink = operator.directory / "served"
        self.serve_log(operator.log)
        self.gateway = serve(handler=self.handle_call)
        self.state_directory = operator.directory / "state/relgate/logs"

    def serve_log(self, log):
        self.log_symlink.unlink(missing_ok=True)
        self.log_symlink.symlink_to(log.directory)

    def handle_call(self, call):
        if path := log_relay.get_log_path(call):
            file = self.log_symlink / path
            call.reply(*((file.read_bytes(),) if file.exists() else (b"", 404)))
            return
        endpoint = [ipaddress.ip_address("::ffff:192.0.2.9").packed, 7443]
        listing = cbor2.dumps([1, [[endpoint, self.bundle]] * self.listing_count])
        call.reply(*((listing,) if call.method == "GET" else (b"", 503)))

    def request(self):
        command = ["relgate", "request", "--trust", self.trust, "http://llm/"]
        command += ["--gateway", f"http://127.0.0.1:{self.gateway.port}"]
        env = os.environ | {"XDG_STATE_HOME": str(self.state_directory.parents[1])}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60).stderr

    def get_refusal(self, bundle):
        """List bundle and run a request. Return stderr, or None if the request was sent."""
        self.bundle = bundle
        self.gateway.calls.clear()
        stderr = self.request()
        return None if any(call.method == "POST" for call in self.gateway.calls) else stderr

    @property
    def state_file(self):
        (path,) = (path for path in self.state_directory.iterdir() if path.is_file())
        return path

    @property
    def checkpoint(self):
        version, checkpoint, _ = cbor2.loads(self.state_file.read_bytes())
        assert version == 1
        return checkpoint.decode()

    @property
    def evidence(self):
        return {
            tuple((case / f"{name}.checkpoint").read_text() for name in ("accepted", "refused"))
            for case in self.state_directory.glob("*.evidence/*")
        }


@pytest.fixture
def device(operator, serve):
    return Device(operator, serve)


@pytest.fixture
def node(operator, serve):
    """The log address in its policy is internal, so no device may connect to it."""
    internal_log = serve()
    yield operator.create_node(WORKER | {"log": f"http://127.0.0.1:{internal_log.port}/"})
    assert not internal_log.connections


def test_checkpoint_store_older_bundle_does_not_roll_back(operator, device, node):
    old = node.get_bundle()
    operator.log.append_releases(300)
    assert device.get_refusal(node.get_bundle()) is None
    operator.log.append_releases(300)
    assert device.get_refusal(node.get_bundle()) is None
    assert device.get_refusal(old) is None
    assert device.checkpoint == operator.log.checkpoint and not device.evidence

    device.log_symlink.unlink()
    assert device.get_refusal(old) is None, "a cached consistency proof must not need tiles"


@pytest.mark.parametrize("serve_fork", [False, True])
@pytest.mark.parametrize("fork_entry_count", [2, 5, 9], ids=["smaller", "equal", "larger"])
def test_checkpoint_store_split_view_is_refused_and_saved_if_proved(
    operator, device, node, fork_entry_count, serve_fork
):
    """A consistency proof needs the tiles of the larger checkpoint, unless the sizes are equal."""
    fork = operator.log.fork(operator.directory / "fork")
    operator.log.append_releases(5)
    fork.append_releases(fork_entry_count)
    assert device.get_refusal(node.get_bundle()) is None
    if serve_fork:
        device.serve_log(fork)
    stderr = device.get_refusal(node.get_bundle(proofs=node.get_proofs(fork)))
    assert "consistency: " in stderr and device.checkpoint == operator.log.checkpoint
    if fork_entry_count == 5 or serve_fork == (fork_entry_count > 5):
        assert "split view" in stderr and str(device.state_directory) in stderr
        assert device.evidence == {(operator.log.checkpoint, fork.checkpoint)}
    else:
        assert "HTTP status 404" in stderr and not device.evidence


def test_checkpoint_store_fork_checkpoint_with_valid_tiles_is_refused(operator, device, node):
    fork = operator.log.fork(operator.directory / "fork")
    operator.log.append_releases(2)
    assert device.get_refusal(node.get_bundle()) is None
    operator.log.append_releases(3)
    fork.append_releases(5)
    stderr = device.get_refusal(node.get_bundle(proofs=node.get_proofs(fork)))
    assert "do not hash to the signed root at size 8" in stderr and not device.evidence


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "HTTP status 404"), (bytes(4 * 32), "do not hash to"), (b"<html>", "wrong length")],
    ids=["missing", "changed", "not-a-tile"],
)
def test_checkpoint_store_bad_tile_is_refused_without_evidence(
    operator, device, node, content, cause
):
    assert device.get_refusal(node.get_bundle()) is None
    operator.log.append_releases()
    mirror = operator.log.fork(operator.directory / "mirror")
    tile = mirror.directory / "tile/0/000.p/4"
    tile.write_bytes(content) if content else tile.unlink()
    device.serve_log(mirror)
    assert cause in device.get_refusal(node.get_bundle()) and not device.evidence
    device.serve_log(operator.log)
    assert device.get_refusal(node.get_bundle()) is None


def test_checkpoint_store_forked_identity_checkpoint_is_refused(operator, device, node):
    fork = operator.log.fork(operator.directory / "fork")
    operator.log.append_releases(5)
    fork.append_releases(2)
    assert "split view" in device.get_refusal(
        node.get_bundle(proofs=node.get_proofs(fork)[:1] + node.get_proofs()[1:])
    )


def test_checkpoint_store_log_restored_from_backup_is_refused_without_evidence(
    operator, device, node
):
    backup = operator.log.fork(operator.directory / "backup")
    operator.log.append_releases(5)
    assert device.get_refusal(node.get_bundle()) is None
    device.serve_log(backup)
    stderr = device.get_refusal(node.get_bundle(proofs=node.get_proofs(backup)))
    assert "from size 3 to 8" in stderr and "tile/0/000.p/8: HTTP status 404" in stderr
    assert not device.evidence and device.checkpoint == operator.log.checkpoint


@pytest.mark.parametrize("age, cause", [(None, "0 of the 1 witness"), (8 * 86400, "expired")])
def test_checkpoint_store_missing_or_stale_cosignatures_are_refused_and_saved(
    operator, device, node, age, cause
):
    witness = tlog.Witness(operator.directory / "witness")
    device.trust = operator.save_file(operator.make_trust(witnesses=[witness.vkey]))
    assert (
        device.get_refusal(node.get_bundle(proofs=[witness.cosign(p) for p in node.get_proofs()]))
        is None
    )
    accepted = device.checkpoint
    operator.log.append_releases()
    proofs = [witness.cosign(proof, age) if age else proof for proof in node.get_proofs()]
    assert cause in device.get_refusal(node.get_bundle(proofs=proofs))
    ((saved, refused),) = device.evidence
    assert saved == accepted == device.checkpoint and refused.startswith(operator.log.checkpoint)


def test_checkpoint_store_unavailable_log_is_queried_once_without_evidence(
    operator, device, node, serve
):
    assert device.get_refusal(node.get_bundle()) is None
    operator.log.append_releases()
    failing_log, device.listing_count = serve(handler=lambda call: call.reply(status=503)), 5
    device.trust = operator.save_file(
        operator.make_trust(url=f"http://127.0.0.1:{failing_log.port}/")
    )
    assert "cannot check that the log only grew" in device.get_refusal(node.get_bundle())
    assert len(failing_log.calls) == 1
    assert not device.evidence
    device.trust = operator.trust_file
    assert device.get_refusal(node.get_bundle()) is None


def test_checkpoint_store_corrupt_or_newer_state_is_refused(device, node):
    assert device.get_refusal(node.get_bundle()) is None
    stored = device.state_file.read_bytes()
    for damaged, expected_message in [
        (stored[:-9], "is damaged"),
        (b"\x83\x02" + stored[2:], "version 2"),
    ]:
        device.state_file.write_bytes(damaged)
        assert expected_message in device.get_refusal(node.get_bundle())
        assert device.state_file.read_bytes() == damaged
    shutil.rmtree(device.state_directory)
    assert device.get_refusal(node.get_bundle()) is None


def test_checkpoint_store_concurrent_requests_share_state(operator, device, node):
    assert device.get_refusal(node.get_bundle()) is None
    operator.log.append_releases(300)
    device.bundle = node.get_bundle()
    device.gateway.calls.clear()
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: device.request(), range(6)))
    assert sum(call.method == "POST" for call in device.gateway.calls) == 6
    assert device.checkpoint == operator.log.checkpoint


@pytest.mark.parametrize("forked", [False, True])
def test_checkpoint_store_request_waiting_for_log_blocks_no_other(
    operator, device, node, serve, forked
):
    """The later save is checked against the earlier one, and the stored size never decreases."""

    def reply_when_released(call):
        tile_requested.set()
        released.wait(50)
        paths = (log.directory / call.target.lstrip("/") for log in (first, second))
        call.reply(next(path for path in paths if path.exists()).read_bytes())

    assert device.get_refusal(node.get_bundle()) is None
    first = operator.log.fork(operator.directory / "first")
    first.append_releases(2)
    second = (operator.log if forked else first).fork(operator.directory / "second")
    second.append_releases(5)
    tile_requested, released = threading.Event(), threading.Event()
    blocked_device = Device(operator, serve)
    blocked_device.trust = operator.save_file(
        operator.make_trust(url=f"http://127.0.0.1:{serve(0, reply_when_released).port}")
    )
    device.serve_log(second)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(
            blocked_device.get_refusal, node.get_bundle(proofs=node.get_proofs(first))
        )
        assert tile_requested.wait(30)
        assert device.get_refusal(node.get_bundle(proofs=node.get_proofs(second))) is None
        released.set()
        assert (waiting.result() is None) == (not forked), waiting.result()
    assert device.checkpoint == second.checkpoint and bool(device.evidence) == forked

# SPDX-License-Identifier: Apache-2.0
"""A log of a million entries: its I/O cost, and interoperability with Go's tlog package."""

import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import tlog

pytestmark = pytest.mark.unsanitized


def measure_io(log, trace, *arguments):
    """Run relgate-log; return (files opened, bytes read or written) in the log's directory."""
    command = ["strace", "-qq", "-y", "-s", "0", "-e", "openat,read,write", "-o", trace]
    subprocess.run([*command, "relgate-log", *arguments], stdout=subprocess.DEVNULL, check=True)
    calls = [line for line in trace.read_text().splitlines() if f"{log.directory}/" in line]
    transfers = (re.match(r"(?:read|write).* = (\d+)$", line) for line in calls)
    open_count = sum(line.startswith("openat") and "ENOENT" not in line for line in calls)
    return open_count, sum(int(match[1]) for match in transfers if match)


@pytest.mark.slow
@pytest.mark.needs("golang-go", "golang-golang-x-mod-dev")
def test_log_scale_million_entries_have_bounded_io_and_valid_proofs(tmp_path):
    log, trace, old_checkpoint = tlog.Log(tmp_path / "log"), tmp_path / "trace", tmp_path / "old"
    names, costs = [], []
    for size in (100_000, 1_000_000):
        old_checkpoint.write_text(log.checkpoint)
        names += log.append_releases(size - len(names) - 1) + [tlog.make_release_name(size)]
        publish_cost = measure_io(log, trace, "publish", "--key", log.key, log.directory, names[-1])
        prove_cost = measure_io(log, trace, "prove", log.directory, names[size // 3])
        costs.append((*publish_cost, *prove_cost))
        print(f"{log.size} entries, in files and bytes: publish {publish_cost}, prove {prove_cost}")
    assert log.size == 1_000_000
    assert all(large < 2 * small for small, large in zip(*costs, strict=True))

    boundary_indices = [
        0,
        255,
        256,
        65_535,
        65_536,
        99_999,
        255_999,
        256_000,
        999_935,
        999_936,
        999_999,
    ]
    proofs = []
    with tlog.run_nginx(log.directory, tmp_path / "nginx") as url:
        for index in boundary_indices + random.Random(3).sample(range(log.size), 89):
            proofs.append(tmp_path / f"{index}.tlog-proof")
            proofs[-1].write_text(tlog.run("prove", url, names[index]))
            assert f"\nindex {index}\n" in proofs[-1].read_text()
        go_environment = {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode", "CGO_ENABLED": "0"}
        peer = tmp_path / "peer"
        build = ["go", "build", "-o", peer, Path(__file__).parents[1] / "clients/tlog_peer.go"]
        subprocess.run(build, env=os.environ | go_environment, check=True)
        output = subprocess.check_output([peer, url, log.vkey, old_checkpoint, *proofs], text=True)
        assert output == "100 proofs in a log of 1000000\n"
        proofs[0].write_text(proofs[0].read_text().replace("\nindex 0\n", "\nindex 1\n"))
        assert subprocess.run([peer, url, log.vkey, old_checkpoint, proofs[0]]).returncode == 1
        assert tlog.run("list", url).count("\n") == log.size
    shutil.rmtree(log.directory)

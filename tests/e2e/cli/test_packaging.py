# SPDX-License-Identifier: Apache-2.0
"""The scripts in tools/packaging, with a fake apt-get that only prints its arguments."""

import os
import pty
import subprocess

import pytest

from harness import host

pytestmark = pytest.mark.unsanitized

SCRIPTS = host.ROOT / "tools/packaging"
FAKE_COMMANDS = {
    "apt-get": 'echo "apt-get $*"; exit ${APT_STATUS-0}',
    "dpkg-query": "echo installed clang",
}


@pytest.fixture
def run_script(tmp_path):
    for name, script in FAKE_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def run_with_fakes(script, *arguments, terminal=False, **variables):
        """Return the script's exit status and stderr, which is a pty if terminal is set."""
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path)}
        read_fd, write_fd = pty.openpty() if terminal else os.pipe()
        command = [SCRIPTS / script, *arguments]
        status = subprocess.call(command, stderr=write_fd, env=os.environ | variables, timeout=60)
        os.write(write_fd, b"\n")
        with open(read_fd, "rb", buffering=0) as reader, open(write_fd, "wb"):
            return status, reader.read(65536).decode().strip()

    return run_with_fakes


def test_packaging_piped_stderr_gets_only_package_names_and_errors(run_script):
    assert run_script("install-packages", "clang") == (0, "")
    assert run_script("install-packages", "clang", "jq") == (
        0,
        "Installing missing Debian packages: jq",
    )
    status, stderr = run_script("install-packages", "jq", APT_STATUS="100")
    assert status and "install -y --no-install-recommends jq" in stderr


def test_packaging_terminal_gets_progress(run_script):
    status, stderr = run_script("install-packages", "jq", terminal=True)
    assert status == 0 and "Progress-Fancy" in stderr and "-qq" not in stderr
    output = run_script("fetch", "source", terminal=True, APT_STATUS="100")[1]
    assert output.startswith("Downloading") and "-qq" not in output
    assert run_script("fetch", "source", APT_STATUS="100")[1].startswith("apt-get -qq")


def test_packaging_each_purpose_installs_superset_of_previous(run_script):
    build, demo, tests = (
        set(run_script("install-packages", "--for", purpose)[1].split())
        for purpose in ("build", "demo", "tests")
    )
    assert build < demo < tests
    assert "ovmf" in demo - build and "nginx-light" in tests - demo
    assert run_script("install-packages", "--for", "fun")[0] == 2

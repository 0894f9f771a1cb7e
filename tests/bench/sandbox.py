# SPDX-License-Identifier: Apache-2.0
"""The cost that a sandbox adds to running /bin/true, from creation to final cleanup."""

import subprocess
import time
from pathlib import Path

from .meter import count_instructions, make_cgroup_wrapper, run_shell

RUN_COUNT = 32
# The monitor frees used network namespaces in batches, at most this much later.
CLEANUP_SECONDS = 2
BUBBLEWRAP = """
    bwrap --unshare-net --unshare-pid --unshare-ipc --unshare-uts --unshare-cgroup
    --ro-bind / / --dev /dev --proc /proc --tmpfs /run --tmpfs /tmp --new-session --die-with-parent
""".split()


def measure_run(wrapper, cgroup):
    loop = ["sh", "-ec", f'for i in $(seq {RUN_COUNT}); do "$@"; done', "sh", *wrapper, "/bin/true"]

    def workload():
        subprocess.run([*make_cgroup_wrapper("loop"), *loop], cwd="/", check=True)
        time.sleep(CLEANUP_SECONDS)

    workload()
    return count_instructions(workload, cgroup) / RUN_COUNT


def measure(requested):
    bare, peer = measure_run([], "loop"), measure_run(BUBBLEWRAP, "loop")
    Path("/tmp/policy.yaml").write_text("role: proxy")
    run_shell("relgatectl up /tmp/policy.yaml")
    yield "sandbox", measure_run(["relgatectl", "run", "--"], "relgate") - bare, peer - bare

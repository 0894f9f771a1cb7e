# SPDX-License-Identifier: Apache-2.0
"""Start, seal and query the agent in a guest, and sign admin commands for it."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import attested, tlog
from .commands import run_command
from .guest import Guest
from .sealed import wait_for_request_key

EVENT_LOG = "/sys/kernel/security/tpm0/binary_bios_measurements"


def start_agent(guest: Guest, policy: dict[str, Any]) -> Callable[[], str]:
    """Run "relgatectl up", and return a function that reads the agent's stderr so far."""
    path = guest.write("/tmp/policy.yaml", json.dumps(policy))
    job = guest.start(["relgatectl", "up", path])
    job.wait()
    return lambda: job.read_output(2)


def start_sealed_agent(guest: Guest, policy: str | dict[str, Any]) -> bytes:
    """Start the agent, seal the guest, and return the node's first request key."""
    guest.needs_reboot = True
    # The keys process cannot issue a bundle without the TPM event log, so fail early.
    guest.run(f"head -c1 {EVENT_LOG}")
    guest.start_relgate(policy if isinstance(policy, str) else json.dumps(policy))
    guest.run("relgatectl seal")
    return wait_for_request_key()


def get_status(guest: Guest) -> dict[str, Any]:
    """Return the parsed output of "relgatectl status --json"."""
    return guest.run("relgatectl status --json").json()


def get_operator_key(key_file: Path) -> str:
    """Return the verifier key for a policy's "operators", creating key_file if it is missing."""
    return run_command("relgate", "node", "key", "operator", key_file).strip()


def sign_admin_command(key_file: Path, request_key: bytes, verb: str) -> bytes:
    """Return the signed note that sends verb to the node that has request_key."""
    text = f"relgate order 1\n{attested.sha256(request_key).hex()}\n{time.time_ns()}\n{verb}\n"
    return f"{text}\n{tlog.sign_note(key_file, text)}".encode()

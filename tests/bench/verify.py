# SPDX-License-Identifier: Apache-2.0
"""The verifier's CPU time, on the bundles of two workers that are booted for the purpose."""

import os
import shutil

from harness import fleet, host
from harness.commands import make_command, run_command
from harness.operator_setup import open_tcti

from .meter import PROGRAMS

SAMPLE = PROGRAMS / "sample"
BUNDLES = [SAMPLE / "new.bundle", SAMPLE / "known.bundle"]
TRUST, BOOT_LOG = SAMPLE / "trust.yaml", SAMPLE / "boot-log"
# Quote and request key; checkpoint and identity certificate; swtpm's endorsement chain.
SIGNATURES = ["P-256", "P-256", "ED25519", "ED25519", "3072", "3072"]
NONCE, PCRS, RUNS = "01" * 32, [0, 2, 3, 4, 7, 8, 9, 11, 12, 13], 40


def boot_workers():
    """Save two bundles. The second enrolment grows the log, so no signature is shared."""
    shutil.rmtree(SAMPLE, ignore_errors=True)
    with fleet.start(SAMPLE) as nodes:
        image = nodes.build_worker()
        nodes.operator_setup.publish(image.release)
        for label in ("known", "new"):
            worker = nodes.add_node(label)
            worker.boot(image.disk)
            nodes.publish_firmware(worker)
            if failed := nodes.wait_for_proofs(worker)["failed"]:
                raise host.HarnessError(f"a worker's bundle fails {failed}")
            (SAMPLE / f"{label}.bundle").write_bytes(worker.get_bundle())
            worker.stop()
        shutil.copy(nodes.operator_setup.trust_file, TRUST)
        checkpoint = (nodes.operator_setup.log / "checkpoint").read_bytes()
    if [path.read_bytes().count(checkpoint) for path in BUNDLES] != [3, 0]:
        raise host.HarnessError(
            "the new worker's three proofs are not alone at the last checkpoint"
        )


def make_quote_commands():
    """Create a quote with swtpm; return the relgate and tpm2-tools commands that verify it."""
    key, attest, signature, values, lines = (SAMPLE / f"quote.{n}" for n in range(5))
    context, selection = SAMPLE / "quote.context", "sha256:" + ",".join(map(str, PCRS))
    signing = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|sign"
    files = ["-m", attest, "-s", signature, "-q", NONCE, "-g", "sha256"]
    (SAMPLE / "tpm").mkdir(exist_ok=True)
    with open_tcti(SAMPLE / "tpm") as tpm:
        algorithm = ["-G", "ecc256:ecdsa-sha256:null", "-a", signing]
        run_command(
            "tpm2_createprimary", "-T", tpm, *algorithm, "-c", context, "-f", "pem", "-o", key
        )
        run_command("tpm2_quote", "-T", tpm, "-c", context, "-l", selection, *files, "-o", values)
    lines.write_text("".join(f"sha256 {pcr} {'00' * 32}\n" for pcr in PCRS))
    relgate_options = ["--ak", key, "--attest", attest, "--signature", signature, "--nonce", NONCE]
    return (
        make_command("relgate", "inspect", "quote", *relgate_options, "--pcrs", lines),
        make_command("tpm2_checkquote", "-u", key, *files, "-f", values),
    )


def measure_process_time(command):
    """Return the minimum CPU time of command, in microseconds."""

    def measure_once():
        quiet = [(os.POSIX_SPAWN_OPEN, fd, "/dev/null", os.O_WRONLY, 0) for fd in (1, 2)]
        pid = os.posix_spawnp(command[0], command, os.environ, file_actions=quiet)
        _, status, usage = os.wait4(pid, 0)
        if status:
            raise host.HarnessError(f"{command} failed")
        return (usage.ru_utime + usage.ru_stime) * 1e6

    return min(measure_once() for _ in range(RUNS))


def measure_sample():
    times = run_command(PROGRAMS / "verify", *BUNDLES, TRUST, "llm", BOOT_LOG, *SIGNATURES)
    cold, following, warm, openssl_time = map(float, times.split())
    yield "verify_cold", cold, openssl_time
    yield "verify_next", following, openssl_time
    yield "verify_warm", warm, cold

    replay = (
        make_command("relgate", "inspect", "eventlog", BOOT_LOG),
        make_command("tpm2_eventlog", BOOT_LOG),
    )
    relgate_commands, peer_commands = zip(make_quote_commands(), replay, strict=True)
    yield (
        "verify_command",
        sum(map(measure_process_time, relgate_commands)),
        sum(map(measure_process_time, peer_commands)),
    )


def measure(requested):
    boot_workers()
    yield from measure_sample()

# SPDX-License-Identifier: Apache-2.0
"""relgate-audit on healthy and faulty nodes, and the operations that the seal denies to root."""

import re
import subprocess

import pytest

from harness import host
from harness.agent_control import get_status
from harness.in_guest.root_operations import CGROUPS, PINS, SWAP

BOTH_KERNELS = pytest.mark.kernels("6.1", "6.12")
WITH_TPM = pytest.mark.machine(tpm=True)
MAKE_SWAP = f"modprobe brd rd_nr=1 rd_size=1024; mkswap -q {SWAP}"
OBJECTS = "/tmp/objects"
PROGRAMS = {
    "rg_exec": ("lsm/bprm_check_security", 0),
    "rg_record": ("raw_tp/relgate_event", 0),
    "second": ("raw_tp/relgate_event", 0),
    "tracer": ("raw_tp/sched_process_exit", 0),
    "passer": ("xdp", 2),
}


@pytest.fixture(scope="module")
def bpf_objects():
    """BPF programs that do nothing, some under the name of a shipped one."""
    objects = {}
    for name, (section, result) in PROGRAMS.items():
        source = f"""
            __attribute__((section("{section}"))) int {name}(void *context) {{ return {result}; }}
            __attribute__((section("license"))) char licence[] = "GPL";
        """
        clang = ["clang", "-target", "bpf", "-O2", "-xc", "-c", "-", "-o", "-"]
        objects[name] = subprocess.check_output(clang, input=source.encode())
    return objects


@pytest.fixture
def node(guest, bpf_objects):
    for name, data in bpf_objects.items():
        guest.write(f"{OBJECTS}/{name}.o", data)
    return guest


def run_root_operations(node, code):
    return node.run_python(f"from root_operations import *\n{code}")


def get_failed_checks(node, *options):
    """Run relgate-audit, and return the evidence of each failed check by the check's name."""
    result = node.run(["relgate-audit", "--json", *options], check=False)
    assert result.stdout, result.stderr
    report = result.json()
    failed = [check for check in report["checks"] if not check["passed"]]
    assert all(check["fix"] for check in failed)
    assert result.returncode == bool(failed) == (not report["passed"])
    assert bool(failed) == any(row["result"] == "failed" for row in report["promises"])
    return {check["name"]: check["evidence"] for check in failed}


@BOTH_KERNELS
def test_audit_healthy_node_with_or_without_agent_passes(node):
    without_module = node.run("relgate-audit", check=False)
    assert without_module.returncode == 1 and without_module.stdout.count("FAILED") == 10
    assert 'the module is not loaded: run "relgatectl up POLICY"' in without_module.stdout

    node.start_relgate("role: proxy")
    table = node.run("relgate-audit --policy /tmp/policy.yaml").stdout
    assert get_status(node)["policyDigest"] in table
    assert re.findall(r"^.{22}(ok|off) ", table, re.M) == ["ok"] * 7 + ["off", "off", "ok"]

    node.run(f"echo 1 >{CGROUPS}/relgate/cgroup.kill")
    host.wait_for(lambda: not get_status(node)["agent"]["monitor"], "the agent to die")
    assert not get_failed_checks(node)
    other_policy = node.write("/tmp/other.yaml", "role: worker")
    assert get_failed_checks(node, "--sealed", "--policy", other_policy).keys() == {
        "seal",
        "policy",
    }


def make_replace_program_script(name):
    return f"""
os.unlink("{PINS}/{name}")
attach_program("{OBJECTS}/{name}.o", "{name}", "{PINS}/{name}")
"""


# Columns: the check that must fail, a substring of its evidence, Python code that injects the
# fault, and a shell command that reverts what "relgatectl down" does not.
FAULTS = [
    ("state", "observe", "run_shell('relgatectl up --observe /tmp/policy.yaml')", ""),
    ("policy", "/extra", "set_policy({policyDigest!r}, 'proxy', extra_rule=True)", ""),
    ("policy", "role", "set_policy({policyDigest!r}, 'worker')", ""),
    (
        "devices",
        "eth0 has an XDP",
        f"run_shell('ip link set eth0 xdpgeneric object {OBJECTS}/passer.o section xdp')",
        "ip link set eth0 xdpgeneric off",
    ),
    ("callout", "cgroup", "write_file(CGROUPS + '/relgate/front/cgroup.procs', '{callout}')", ""),
    ("dispatch", "cgroup", "write_file(CGROUPS + '/relgate/front/cgroup.procs', '{dispatch}')", ""),
    ("guards", "rg_exec has the tag", make_replace_program_script("rg_exec"), ""),
    ("guards", "rg_socket is not attached", "os.unlink(PINS + '/rg_socket')", ""),
    (
        "ftrace",
        "off",
        "write_file('/proc/sys/kernel/ftrace_enabled', '0')",
        "echo 1 >/proc/sys/kernel/ftrace_enabled",
    ),
    ("recorder", "rg_record has the tag", make_replace_program_script("rg_record"), ""),
    ("recorder", "rg_sendmsg6", "load_libbpf().bpf_link_detach(open_pinned('rg_sendmsg6'))", ""),
    ("tracepoint", "2", f"attach_program('{OBJECTS}/second.o', 'second', PINS + '/rg_second')", ""),
    ("maps", "records", "os.unlink(PINS + '/records')", ""),
    (
        "pins",
        "rg_open",
        "os.rename(PINS + '/rg_open', '/sys/fs/bpf/elsewhere')",
        f"mv /sys/fs/bpf/elsewhere {PINS}/rg_open",
    ),
    (
        "swap",
        "swapped",
        f"run_shell('{MAKE_SWAP}; swapon {SWAP}');"
        "write_file(CGROUPS + '/relgate/memory.swap.max', 'max')",
        f"swapoff {SWAP}; rmmod brd",
    ),
    ("cores", "core", "run_shell('prlimit --pid {monitor} --core=unlimited')", ""),
]


@pytest.mark.parametrize(
    ("check", "expected_evidence", "inject_code", "repair_command"),
    [
        pytest.param(
            *row, id=f"{row[0]}-{row[1]}", marks=() if "tag" in row[1] else pytest.mark.slow
        )
        for row in FAULTS
    ],
)
def test_audit_single_fault_fails_only_its_check(
    node, check, expected_evidence, inject_code, repair_command
):
    node.start_relgate("role: proxy")
    status = get_status(node)
    run_root_operations(node, inject_code.format(**status, **status["agent"]))
    # The kernel detaches an unpinned BPF link asynchronously.
    failed_checks = host.wait_for(lambda: get_failed_checks(node), "a failure", 20)
    assert failed_checks.keys() == {check} and expected_evidence in failed_checks[check]
    # The next test's "up" would keep the damaged programs.
    node.run(f"{repair_command}\nrelgatectl down")


@pytest.mark.slow
@BOTH_KERNELS
@WITH_TPM
def test_audit_incomplete_seal_fails(node):
    """relgatectl refuses to seal with any of these faults. Fixing one clears only its check."""
    node.needs_reboot = True
    node.start_relgate("role: worker")
    node.run("modprobe pktgen")
    tracer = node.start_python(f"""
        import root_operations, time
        root_operations.attach_program("{OBJECTS}/tracer.o", "tracer")
        print("attached", flush=True)
        time.sleep(600)
    """)
    host.wait_for(tracer.read_output, "the tracer")
    run_root_operations(node, "seal_without_checks()")

    failed_checks = get_failed_checks(node)
    assert failed_checks.keys() == {"frozen", "side-doors", "strangers", "root"}
    assert "pktgen" in failed_checks["side-doors"] and "(tracer)" in failed_checks["strangers"]
    assert "/dev/tpm0" in failed_checks["root"] and "modules_disabled" in failed_checks["frozen"]
    tracer.kill()
    host.wait_for(lambda: "strangers" not in get_failed_checks(node), "the tracer to detach")
    node.run("rmmod pktgen; echo 1 >/proc/sys/kernel/modules_disabled")
    failed_checks = get_failed_checks(node)
    assert failed_checks.keys() == {"frozen", "root"} and "kexec" in failed_checks["frozen"]
    node.run("echo 1 >/proc/sys/kernel/kexec_load_disabled")
    node.run(f"tpm2_pcrextend --tcti device:/dev/tpm0 13:sha256={'00' * 32}")
    assert get_failed_checks(node).keys() == {"pcr", "root"}


SERVING_POLICY = """
    role: worker
    apps:
      a: {command: [sleep, "1001"]}
      b: {backend: [sleep, "1002"]}
"""


def wait_for_pids(node, old_pids=None):
    """Wait until the monitor, front, an app and a backend run with pids not in old_pids."""

    def get_new_pids():
        listing = node.run(f"""
            cd {CGROUPS}/relgate
            for pid in $(cat front/cgroup.procs sandboxes/*/cgroup.procs); do
                echo $pid $(tr '\\0' ' ' </proc/$pid/cmdline)
            done
        """, check=False).stdout  # fmt: skip
        pids = {"the monitor": get_status(node)["agent"]["monitor"]}
        for name, suffix in [("front", "front"), ("an app", "1001"), ("a backend", "1002")]:
            match = re.search(rf"^(\d+) .*{suffix}$", listing, re.M)
            pids[name] = match and int(match[1])
        return all(pids.values()) and not {*pids.values()} & {*(old_pids or {}).values()} and pids

    return host.wait_for(get_new_pids, "the agent and its apps", 60)


def try_root_operations(node, processes):
    digest = get_status(node)["policyDigest"]
    result = run_root_operations(
        node,
        f"""
import json
operations = list_operations({OBJECTS!r}, {processes!r}, {digest!r})
results = {{name: try_in_child(operation) for name, operation in operations.items()}}
print(json.dumps(results), flush=True)
""",
    )
    print(result.stderr)
    return result.json()


@BOTH_KERNELS
@WITH_TPM
def test_seal_root_operations_are_refused(node):
    node.needs_reboot = True
    node.run(MAKE_SWAP)
    node.start_relgate(SERVING_POLICY)
    before = try_root_operations(node, wait_for_pids(node))
    assert {name: result for name, result in before.items() if result != "done"} == {}
    node.run("relgatectl down")
    assert node.run("test -d /sys/module/relgate", check=False).returncode

    node.start_relgate(SERVING_POLICY)
    unsealed = wait_for_pids(node)
    node.run("relgatectl seal")
    processes = wait_for_pids(node, old_pids=unsealed)
    table = node.run("relgate-audit --sealed").stdout
    assert len(re.findall(r"^.{22}ok ", table, re.M)) == 10 and "any program can run" in table

    after = try_root_operations(node, processes)
    refusals = {"EPERM", "EACCES", "EROFS"}
    assert after.pop("switch ftrace off") == "EBUSY"
    assert {name: result for name, result in after.items() if result not in refusals} == {}
    for force in (False, True):
        assert (
            run_root_operations(node, f"print(try_in_child(lambda: remove_gate({force})))").stdout
            == "EPERM\n"
        )
    for command in ("up /tmp/policy.yaml", "down", "down --keep-gate"):
        assert "sealed" in node.run(f"relgatectl {command}", check=False).stderr
    assert get_status(node)["state"] == "sealed"
    monitor = node.start("relgatectl monitor")
    assert "packets denied" in host.wait_for(monitor.read_output, "the counters")

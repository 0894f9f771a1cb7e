# SPDX-License-Identifier: Apache-2.0
"""relgatectl's up, down, seal, status, monitor and policy commands."""

import json
import signal

import pytest
import yaml

from harness import host, pcap
from harness.agent_control import get_status
from harness.machine import MODULE_LINK

BOTH_KERNELS = pytest.mark.kernels("6.1", "6.12")
TOOL_POLICY = """\
role: proxy
resolvers: [192.0.2.1]
tools: {search: {url: "http://search.test/", addresses: [192.0.2.1]}}
"""
CALL = ["curl", "-sf", "http://search.test/"]
LIST_RELGATE_STATE = """
    ls -d /sys/module/relgate /sys/fs/bpf/* /sys/fs/cgroup/relgate /run/relgate 2>/dev/null || :
    grep -ls relgate /proc/[0-9]*/comm || :
    bpftool link show
"""


def try_send(guest, port, cgroup="/probe"):
    """Send a datagram from cgroup to port, and return whether the capture has it."""
    guest.reset_capture()
    guest.run_python(f"""
        import contextlib, os, socket, time
        os.makedirs("/sys/fs/cgroup{cgroup}", exist_ok=True)
        with open("/sys/fs/cgroup{cgroup}/cgroup.procs", "w") as members:
            members.write("0")
        with contextlib.suppress(OSError):
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"probe", ("192.0.2.1", {port}))
        time.sleep(0.1)  # for ARP
    """)
    return any(packet.port == port for packet in pcap.filter_egress(guest.read_capture()))


def make_udp_policy(port):
    return f"role: worker\ninfrastructure: [{{cgroup: /probe, to: 192.0.2.1, udp: {port}}}]\n"


@BOTH_KERNELS
def test_relgatectl_up_enforces_and_down_leaves_no_state(guest):
    before = guest.run(LIST_RELGATE_STATE).stdout
    assert try_send(guest, 9)
    assert not get_status(guest)["moduleLoaded"]

    # A caller that reads to the end of the pipe must not wait for the agent.
    path = guest.write("/tmp/policy.yaml", make_udp_policy(7))
    output = guest.run(f'output=$(relgatectl up {path} 2>&1); echo "$output"').stdout
    status = get_status(guest)
    assert (
        status["policyDigest"] == guest.run(["relgatectl", "policy", "check", path]).stdout.strip()
    )
    assert status["policyDigest"] in output
    assert (status["state"], status["role"]) == ("enforce", "worker")
    assert status["rules"] == ["{cgroup: /probe, to: 192.0.2.1, udp: 7}"]
    assert guest.read(f"/proc/{status['agent']['monitor']}/cgroup") == b"0::/relgate/monitor\n"
    assert try_send(guest, 7) and not try_send(guest, 9)

    guest.run("relgatectl down --keep-gate")
    assert "not running" in guest.run("relgatectl status").stdout
    assert not try_send(guest, 9)

    guest.run("relgatectl down; relgatectl down")
    assert guest.run(LIST_RELGATE_STATE).stdout == before
    assert try_send(guest, 9)


def test_relgatectl_policy_swap_leaks_no_packet(guest):
    guest.start_relgate(make_udp_policy(7))
    sender = guest.start_python("""
        import contextlib, socket, time
        for _ in range(60000):
            with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:
                sock.sendto(b"leak", ("192.0.2.1", 9))
            time.sleep(0.002)
    """)
    paths = [guest.write(f"/tmp/{port}.yaml", make_udp_policy(port)) for port in (7, 8)]
    for job in [guest.start(["relgatectl", "up", path]) for path in paths]:
        job.wait()
    guest.start_relgate(make_udp_policy(8))
    assert sender.poll() is None and get_status(guest)["counters"]["packetsDenied"]
    assert not pcap.filter_egress(guest.read_capture())
    assert try_send(guest, 8) and not try_send(guest, 7)


def test_relgatectl_policy_without_tools_denies_every_call(guest, dns, serve):
    tool = serve(80)
    for tools in ("", "tools: []"):
        guest.start_relgate(f"role: proxy\nresolvers: [192.0.2.1]\n{tools}")
        assert guest.run_request(CALL, check=False)[0].returncode == 22
    assert not pcap.filter_egress(guest.read_capture()) and not tool.connections


def test_relgatectl_up_bad_policy_keeps_old_policy(guest, dns, serve):
    tool = serve(80)
    guest.start_relgate(TOOL_POLICY)
    old_status = get_status(guest)
    for text, expected in [
        (TOOL_POLICY.replace("tools", "tols"), "line 3: unknown key 'tols'"),
        (TOOL_POLICY[:-30], "line 3: "),
        ("", "line 1: the file is empty"),
    ]:
        result = guest.start_relgate(text, check=False)
        assert result.returncode == 2 and expected in result.stderr
    status = get_status(guest)
    assert (status["policyDigest"], status["agent"]) == (
        old_status["policyDigest"],
        old_status["agent"],
    )

    # This policy is valid, but its agent cannot start because port 7443 is in use.
    port_blocker = guest.start_python("""
        import socket, time
        held = socket.create_server(("", 7443))
        print("listening", flush=True)
        time.sleep(300)
    """)
    host.wait_for(port_blocker.read_output, "the port to be bound")
    result = guest.start_relgate("role: proxy\napps: {a: {command: [sleep, '9']}}", check=False)
    assert result.returncode == 1
    assert "7443" in result.stderr and "the old policy stays" in result.stderr
    assert get_status(guest)["policyDigest"] == old_status["policyDigest"]
    guest.run_request(CALL)
    assert len(tool.calls) == 1

    # With no old policy to return to, the gate stays closed.
    guest.run("rm /run/relgate/policy.json")
    assert "the gate is closed" in guest.run("relgatectl up /tmp/policy.yaml", check=False).stderr
    assert not get_status(guest)["agent"]["monitor"] and not try_send(guest, 9)


def assert_up_fails_with(guest, *expected):
    result = guest.start_relgate("role: worker\napps: {a: {command: [sleep, '99']}}", check=False)
    assert result.returncode == 1 and all(substring in result.stderr for substring in expected), (
        result.stderr
    )
    assert guest.run("test -e /sys/fs/cgroup/relgate", check=False).returncode


@BOTH_KERNELS
def test_relgatectl_up_missing_module_or_mount_is_reported(guest):
    guest.run(f"mv {MODULE_LINK} /run/harness/hidden")
    assert_up_fails_with(guest, "relgate module", "make install")
    guest.run(f"mv /run/harness/hidden {MODULE_LINK}; mount -t tmpfs none /sys/fs/bpf")
    assert_up_fails_with(guest, "mount -t bpf none /sys/fs/bpf")
    guest.run("umount /sys/fs/bpf")


@pytest.mark.slow
@BOTH_KERNELS
@pytest.mark.machine(append=("lsm=lockdown,yama",))
def test_relgatectl_up_missing_bpf_lsm_is_reported(guest):
    assert_up_fails_with(guest, "BPF LSM", "lsm=")


@BOTH_KERNELS
def test_relgatectl_seal_unmet_precondition_changes_nothing(guest):
    for options, expected in [(["--observe"], "observe"), (["--no-agent"], "agent"), ([], "TPM")]:
        guest.start_relgate("role: worker", *options)
        result = guest.run("relgatectl seal", check=False)
        assert result.returncode == 1 and expected in result.stderr
    assert get_status(guest)["state"] == "enforce"
    assert guest.read("/proc/sys/kernel/modules_disabled") == b"0\n"


def test_relgatectl_non_root_cannot_change_gate(guest):
    guest.start_relgate("role: worker")
    nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups relgatectl"
    assert "only root" in guest.run(f"{nobody} down", check=False).stderr
    assert guest.run(f"{nobody} status --json").json()["state"] == "enforce"


def test_relgatectl_monitor_denied_packet_suggests_rule(guest):
    guest.start_relgate("role: worker")
    table, lines = guest.start("exec relgatectl monitor"), guest.start("relgatectl monitor --json")
    host.wait_for(
        lambda: table.read_output(2) and lines.read_output(2), "the monitors to subscribe"
    )
    assert not try_send(guest, 9)
    verdict = json.loads(host.wait_for(lines.read_output, "a verdict").splitlines()[0])
    assert (verdict["verdict"], verdict["process"], verdict["cgroup"]) == (
        "denied",
        "python3",
        "/probe",
    )
    assert (verdict["protocol"], verdict["address"], verdict["port"]) == ("udp", "192.0.2.1", 9)
    host.wait_for(lambda: verdict["rule"] in table.read_output(), "the table's row")
    assert f"python3[{verdict['pid']}]" in table.read_output()
    table.kill(signal.SIGINT)

    guest.start_relgate(f"role: worker\ninfrastructure: [{verdict['rule']}]")
    assert try_send(guest, 9)
    guest.run("relgatectl down")
    lines.wait()


def test_relgatectl_learn_drafts_policy_allowing_observed_traffic(guest, dns, serve):
    tool = serve(80)
    assert "--observe" in guest.run("relgatectl policy learn", check=False).stderr
    guest.start_relgate("role: proxy\nresolvers: [192.0.2.1]", "--observe")
    assert try_send(guest, 9) and try_send(guest, 123) and try_send(guest, 11, cgroup="/")
    guest.run_request(["curl", "-sf", "http://search.test/private-words"])

    draft = guest.run("relgatectl policy learn").stdout
    parsed = yaml.safe_load(draft)
    assert sorted(parsed["infrastructure"], key=len) == [
        {"service": "time", "cgroup": "/probe"},
        {"cgroup": "/probe", "to": "192.0.2.1", "udp": 9},
    ]
    assert parsed["tools"] == {
        "search-test": {
            "url": "http://search.test/",
            "methods": ["GET"],
            "addresses": ["192.0.2.1"],
        }
    }
    assert "udp to port 11: the root cgroup" in draft and "private-words" not in draft

    guest.start_relgate(draft)
    assert try_send(guest, 9) and try_send(guest, 123) and not try_send(guest, 10)
    guest.run_request(CALL)
    assert len(tool.calls) == 2

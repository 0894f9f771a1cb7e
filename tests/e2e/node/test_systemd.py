# SPDX-License-Identifier: Apache-2.0
"""The systemd units, predefined service rules and ssh login guard, with systemd as PID 1."""

import contextlib
import socket
import socketserver
import struct
import subprocess
import time

import pytest

from harness import host, mocks, network, pcap
from harness.agent_control import get_status

pytestmark = pytest.mark.machine(append=("handover=1", "net.ifnames=0"))

UNITS = "/etc/systemd/system"
POLICY_PATH = "/etc/relgate/policy.yaml"
WITHOUT_SSH = """\
role: worker
infrastructure:
  - service: dhcp
  - {service: time, unit: clock.service, to: 192.0.2.1}
"""
POLICY = WITHOUT_SSH + "  - service: ssh\n"
WITH_CREDENTIAL = """\
role: proxy
tools:
  t: {url: "http://192.0.2.1/", addresses: [192.0.2.1], credential: {header: X-Key, secret: key}}
"""
EARLY_PORT, NTP_PORT, DHCP_PORT = 9, 123, 67
NTP_EPOCH = 2208988800

# Keeps only those of the host's units that a boot with networking needs.
REMOVE_HOST_UNITS = f"""
    cd /lib/systemd
    rm -rf /.dockerenv /etc/fstab /etc/machine-id {UNITS} /etc/systemd/network system-generators \
        system/*.target.wants /lib/udev/rules.d /etc/udev/rules.d
    mkdir -p {UNITS} /etc/dropbear
    systemd-machine-id-setup
    ip link set eth0 down
    ip address flush dev eth0
"""
FILES = {
    "/etc/systemd/network/eth0.network": "[Match]\nName=eth0\n[Network]\nDHCP=ipv4\n",
    # Brings eth0 up and sends a packet at the earliest point allowed for a network unit.
    f"{UNITS}/early.service": f"""
        [Unit]
        DefaultDependencies=no
        After=network-pre.target
        Before=sysinit.target systemd-networkd.service
        [Service]
        Type=oneshot
        ExecStart=ip link set eth0 up
        ExecStart=ip address add 192.0.2.3/24 dev eth0
        ExecStart=-bash -c 'echo early >/dev/udp/192.0.2.1/{EARLY_PORT}; sleep 0.5'
        ExecStart=ip address flush dev eth0 scope global
    """,
    f"{UNITS}/clock.service": "[Service]\nType=oneshot\nExecStart=/usr/sbin/rdate -np 192.0.2.1\n",
    f"{UNITS}/ssh.service": "[Service]\nExecStart=/usr/sbin/dropbear -F -E -R -s\n",
    f"{UNITS}/default.target": """
        [Unit]
        Wants=multi-user.target early.service ssh.service systemd-journald.service
        Wants=systemd-networkd.service systemd-udevd.service systemd-udev-trigger.service
        After=multi-user.target
    """,
    f"{UNITS}/relgate.service.d/secret.conf": "[Service]\nSetCredential=key:sesame-1234\n",
    f"{UNITS}/systemd-udev-trigger.service.d/net.conf": """
        [Service]
        ExecStart=
        ExecStart=udevadm trigger --subsystem-match=net --action=add
    """,
}


class _NtpHandler(socketserver.BaseRequestHandler):
    def handle(self):
        query, sock = self.request
        now = struct.pack("!Q", int((time.time() + NTP_EPOCH) * 2**32))
        sock.sendto(b"\x24\x01" + bytes(14) + now + query[40:48] + now * 2, self.client_address)


class NtpServer(mocks.Server, socketserver.UDPServer):
    pass


@pytest.fixture
def network_services(tmp_path):
    with NtpServer(NTP_PORT, _NtpHandler), mocks.run_dhcp_server(tmp_path):
        yield


def boot_systemd(guest, tmp_path, policy, enable):
    """Install the units as "make install" does, then let systemd start the machine."""
    guest.needs_reboot = True
    guest.run(REMOVE_HOST_UNITS)
    host.run_make("install-units", f"PREFIX={host.BUILD}", f"UNIT_DIRECTORY={tmp_path}/units")
    for unit in (tmp_path / "units").iterdir():
        guest.write(f"/usr/local/lib/systemd/system/{unit.name}", unit.read_text())
    for path, text in {**FILES, POLICY_PATH: policy}.items():
        guest.write(path, text)
    if enable:
        guest.run("systemctl --root=/ enable relgate.service")
    guest.reset_capture()
    guest.run("echo /lib/systemd/systemd >/run/harness/handover")


def wait_for_unit(guest, unit):
    def is_active():
        time.sleep(1)
        return not guest.run(["systemctl", "is-active", unit], check=False).returncode

    try:
        host.wait_for(is_active, unit, 120)
    except TimeoutError as error:
        log = guest.run("systemctl list-jobs; journalctl -n 80", check=False).stdout
        raise TimeoutError(f"{error}\n{log}") from None


def list_packets_to(guest, port):
    return [packet for packet in pcap.filter_egress(guest.read_capture()) if packet.port == port]


def count_renewals(guest):
    packets = [p for p in guest.read_capture() if p.source_port == DHCP_PORT]
    return sum(p.payload[12:16] == socket.inet_aton(network.GUEST) for p in packets)


def wait_for_lease(guest):
    host.wait_for(lambda: count_renewals(guest), "a lease and its first renewal", 90)


@contextlib.contextmanager
def open_ssh_login(guest, tmp_path):
    """Yield a function that runs a command in one ssh session and returns (status, output)."""
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    guest.write("/root/.ssh/authorized_keys", key.with_suffix(".pub").read_text(), 0o600)
    ssh = ["ssh", "-F", "/dev/null", "-i", key, f"root@{network.GUEST}"]
    options = "IdentityAgent=none StrictHostKeyChecking=no UserKnownHostsFile=/dev/null"
    options += " BatchMode=yes ConnectTimeout=60 ServerAliveInterval=20"
    ssh += [f"-o{option}" for option in options.split()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with host.spawn([*ssh, f"PATH={host.BUILD}/bin:$PATH sh"], **pipes) as client:

        def run_in_login(command):
            print(f"{command} 2>&1 </dev/null; echo status $?", file=client.stdin, flush=True)
            output = ""
            for line in client.stdout:
                if line.startswith("status "):
                    return int(line.split()[1]), output
                output += line
            log = guest.run("journalctl -u ssh").stdout
            raise AssertionError(f"the ssh session closed:\n{output}{log}")

        yield run_in_login


@pytest.mark.kernels("6.1", "6.12")
def test_systemd_boot_enforces_before_first_packet(guest, network_services, serve, tmp_path):
    boot_systemd(guest, tmp_path, POLICY, enable=True)
    wait_for_unit(guest, "relgate.service")
    wait_for_lease(guest)
    guest.run("systemctl start clock.service")
    assert guest.run("systemctl show --value -p ExecMainPID early.service").stdout != "0\n"
    assert {p.port for p in pcap.filter_egress(guest.read_capture())} == {DHCP_PORT, NTP_PORT}

    initial_status = get_status(guest)
    guest.run("systemctl daemon-reload")
    guest.write(POLICY_PATH, "role: prox")
    assert guest.run("systemctl reload relgate", check=False).returncode
    assert (
        get_status(guest)["agent"] == initial_status["agent"] and initial_status["agent"]["monitor"]
    )
    guest.write(POLICY_PATH, WITH_CREDENTIAL)
    guest.run("systemctl reload relgate")
    assert get_status(guest)["policyDigest"] != initial_status["policyDigest"]
    tool = serve(80)
    guest.run("relgatectl run -- curl -sf http://192.0.2.1/")
    assert tool.calls[0].get_header("X-Key") == "sesame-1234"

    guest.run("systemctl stop relgate")
    assert (get_status(guest)["state"], get_status(guest)["agent"]["monitor"]) == ("enforce", None)


@pytest.mark.slow
@pytest.mark.kernels("6.1", "6.12")
def test_systemd_invalid_policy_stops_boot(guest, network_services, tmp_path):
    boot_systemd(guest, tmp_path, "role: prox", enable=True)
    wait_for_unit(guest, "emergency.target")
    assert "line 1: role: unknown value" in guest.run("journalctl -u relgate-gate").stdout
    assert guest.read("/sys/class/net/eth0/operstate") == b"down\n"
    assert not pcap.filter_egress(guest.read_capture())


@pytest.mark.slow
@pytest.mark.kernels("6.1", "6.12")
def test_systemd_up_on_running_server_keeps_ssh_login(guest, network_services, tmp_path):
    boot_systemd(guest, tmp_path, WITHOUT_SSH, enable=False)
    wait_for_lease(guest)
    wait_for_unit(guest, "ssh.service")
    assert list_packets_to(guest, EARLY_PORT), "with no gate, the early unit's packet gets out"

    with open_ssh_login(guest, tmp_path) as run_in_login:
        rule = "{unit: ssh.service, listen: 22, from: 192.0.2.1}"
        status, output = run_in_login(f"relgatectl up {POLICY_PATH}")
        assert status == 1 and rule in output
        assert run_in_login("systemctl enable --now relgate")[0] == 1
        assert get_status(guest)["state"] == "off"

        ssh_policy_path = guest.write("/tmp/good.yaml", POLICY)
        assert run_in_login(f"relgatectl up {ssh_policy_path}")[0] == 0
        guest.run("ip neighbour flush dev eth0; ip address add 2001:db8::2/64 dev eth0 nodad")
        guest.reset_capture()
        guest.run("systemctl start clock.service")
        host.wait_for(lambda: count_renewals(guest) >= 2, "two renewals", 60)
        assert list_packets_to(guest, NTP_PORT)
        with socket.socket(socket.AF_INET6) as client:
            client.settimeout(60)
            client.connect((network.GUEST6, 22))
            assert client.recv(4) == b"SSH-"

        status, output = run_in_login(f"relgatectl up {POLICY_PATH}")
        assert status == 1 and rule in output
        assert run_in_login("echo still here") == (0, "still here\n")

        guest.run(f"relgatectl up --cut-logins {POLICY_PATH}")
        assert not any("listen" in rule for rule in get_status(guest)["rules"])
        # The blocked connection is still open, but must not prevent the next policy swap.
        guest.run(f"relgatectl up {POLICY_PATH}")

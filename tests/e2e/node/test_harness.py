# SPDX-License-Identifier: Apache-2.0
"""Tests of the harness, on whose observations every other test relies."""

import subprocess
from pathlib import Path

import pytest

from harness import host, network, pcap
from harness.results import TestResults

# The content type and version that start a TLS record.
TLS_HANDSHAKE, TLS_APPLICATION_DATA = b"\x16\x03", b"\x17\x03\x03"


def test_harness_private_network_has_no_default_route():
    for family in ("-4", "-6"):
        assert not subprocess.check_output(["ip", family, "route", "show", "default"])


def test_harness_allocate_port_returns_distinct_non_ephemeral_ports():
    ports = [network.allocate_port() for _ in range(500)]
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    assert len(set(ports)) == len(ports)
    assert max(ports) < first_ephemeral


def test_harness_vm_with_outside_command_runs_script(tmp_path):
    (tmp_path / "greeting").write_text("hello\n")
    (tmp_path / "script").write_text(
        """
        curl -sS --retry 20 --retry-connrefused http://192.0.2.1:8000/greeting
        modprobe --dry-run relgate && test ! -d /sys/module/relgate && echo findable
        uname -r >&2
        touch stray
        sleep 600 &
        exit 7
        """
    )
    outside = "exec /usr/bin/python3 -m http.server --bind 192.0.2.1 >/dev/null 2>&1"
    command = [host.ROOT / "tests/vm", "--no-build", "--outside", outside, "script"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (7, "hello\nfindable\n")
    assert result.stderr.startswith("6.12.")
    assert not (tmp_path / "stray").exists()


def test_harness_vm_script_over_timeout_is_stopped(tmp_path):
    (tmp_path / "script").write_text("sleep 600")
    command = [host.ROOT / "tests/vm", "--no-build", "--timeout", "1", tmp_path / "script"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 124
    assert "--timeout" in result.stderr


@pytest.mark.kernels("6.1", "6.12")
def test_harness_guest_transfers_data_and_exit_status(guest):
    assert guest.run("uname -r").stdout.startswith(f"{guest.kernel}.")
    data = bytes(range(256)) * 1024
    guest.run("cat >/tmp/copy", stdin=data)
    assert guest.read("/tmp/copy") == data
    assert guest.run_python("raise SystemExit(3)", check=False).returncode == 3
    with pytest.raises(AssertionError, match="status 1"):
        guest.run("false")


@pytest.mark.parametrize("address", [network.OUTSIDE, network.OUTSIDE6])
def test_harness_capture_matches_mock_servers(guest, dns, serve, address):
    dns.records["tool.test"] = [address]
    tool = serve(80)
    guest.run("head -c 20000 /dev/urandom | curl -sS --data-binary @- http://tool.test/a")
    (flow,) = [flow for flow in pcap.group_flows(guest.read_capture()) if flow.protocol == "tcp"]
    assert (flow.destination, flow.port) == (address, 80)
    assert flow.sent == tool.received
    assert flow.received.startswith(b"HTTP/1.1 200")
    assert len(tool.calls[0].body) == 20000
    assert dns.names == {"tool.test"}


def test_harness_capture_has_plaintext_only_without_tls(guest, dns, serve, authority):
    tool = serve(443, tls=authority.make_tls_context("tool.test"))
    ca_path = guest.write("/tmp/ca.pem", authority.pem)
    result = guest.run(["curl", "-sS", "--cacert", ca_path, "-d", "tides", "https://tool.test/"])
    assert result.json()["body"] == "tides"
    assert tool.received.endswith(b"\r\n\r\ntides")
    packets = guest.read_capture()
    assert not any(b"tides" in packet.frame for packet in packets)

    # Control: that capture holds the TLS flow, long enough in each direction for the plaintext.
    (tls_flow,) = [flow for flow in pcap.group_flows(packets) if flow.protocol == "tcp"]
    assert (tls_flow.destination, tls_flow.port) == (network.OUTSIDE, 443)
    assert tls_flow.sent.startswith(TLS_HANDSHAKE) and TLS_APPLICATION_DATA in tls_flow.sent
    assert len(tls_flow.sent) > len(tool.received) and len(tls_flow.received) > len(result.stdout)
    assert b"tides" not in tls_flow.sent + tls_flow.received

    # Control: the same search of the same capture finds the word once it is sent without TLS.
    serve(80)
    guest.run(["curl", "-sS", "-d", "tides", "http://tool.test/"])
    matches = [packet for packet in guest.read_capture() if b"tides" in packet.frame]
    assert {p.port for p in matches if p.source == network.GUEST} == {80}


@pytest.mark.parametrize(
    ("status", "output", "summary"),
    [
        (0, "1..2\nok 1 - a\nok 2 - b\n", "2 passed, 0 failed"),
        (0, "1..1\nok 1 - a\n1..1\nnot ok 1 # SKIP b\n", "1 passed, 0 failed, 1 skipped"),
        (1, "1..2\nok 1 a\nnot ok 2 b\n", "1 passed, 1 failed"),
        (0, "1..2\nok 1 - stopped early\n", "1 passed, 1 failed"),
        (23, "1..1\nok 1 - leaked at exit\n", "1 passed, 1 failed"),
        (0, "", "0 passed, 1 failed"),
    ],
)
def test_harness_results_crash_or_empty_run_counts_as_failure(status, output, summary):
    assert str(TestResults.from_tap("program", status, output)) == summary

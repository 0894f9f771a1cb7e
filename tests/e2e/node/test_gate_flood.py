# SPDX-License-Identifier: Apache-2.0
"""Under load the gate refuses grants: it neither drops a record nor grows in memory."""

import collections
import contextlib
import re
import select
import signal
import threading

import pytest

from harness import egress, host, network, pcap

pytestmark = pytest.mark.kernels("6.1", "6.12")

PORTS = range(egress.FIRST_PORT, egress.FIRST_PORT + 7)
SANDBOX = "relgate/sandboxes/flood"
MAX_DENIALS, MAX_GROWTH_KB = 64, 16 * 1024


def start_flood(guest, cgroup):
    """Send datagrams to changing ports, in bursts that leave grant_client some CPU time."""
    job = guest.start_python(f"""
        import contextlib, time
        from egress_methods import OUTSIDE, CANARY, join_cgroup, open_udp_socket
        join_cgroup("{cgroup}")
        sock = open_udp_socket()
        for number in range(10**8):
            with contextlib.suppress(OSError):
                sock.sendto(CANARY, (OUTSIDE, 10000 + number % 50000))
            if number % 200 == 0:
                print("flooding", flush=True)
                time.sleep(0.1)
    """)
    host.wait_for(job.read_output, "the flood")
    return job


@contextlib.contextmanager
def count_connections():
    """Yield a Counter of accepted connections by port, which is final after the block exits."""

    def accept_connections():
        while (ready := select.select(servers, [], [], 0.1)[0]) or not stop_event.is_set():
            for server in ready:
                server.accept()[0].close()
                accepted[server.getsockname()[1]] += 1

    accepted, stop_event = collections.Counter(), threading.Event()
    with egress.open_listeners(*PORTS) as servers:
        (thread := threading.Thread(target=accept_connections)).start()
        try:
            yield accepted
        finally:
            stop_event.set()
            thread.join()


def get_kernel_memory_kb(guest):
    sizes = re.findall(rb"(?:SUnreclaim|VmallocUsed|Percpu): *(\d+)", guest.read("/proc/meminfo"))
    return sum(map(int, sizes))


@pytest.mark.parametrize("count", [2000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_gate_flood_with_smallest_ring_records_every_connection(guest, count):
    guest.needs_reboot = count > 2000  # or later tests would read a huge capture
    guest.start_relgate(egress.make_policy(), "--no-agent")
    monitor = guest.start(["relgatectl", "monitor"])
    host.wait_for(lambda: "watching" in monitor.read_output(2), "the monitor")
    monitor.kill(signal.SIGSTOP)
    floods = [start_flood(guest, cgroup) for cgroup in ("sender", SANDBOX)]
    before = peak = get_kernel_memory_kb(guest)

    arguments = [f"{network.OUTSIDE}:{PORTS[0]}", len(PORTS), count, f"/sys/fs/cgroup/{SANDBOX}"]
    with count_connections() as accepted:
        client = guest.start([host.BUILD / "tests/e2e/grant_client", *arguments])
        for _ in range(1800):
            peak = max(peak, get_kernel_memory_kb(guest))
            if client.poll(1) is not None:
                break
        lines = client.wait().stdout.splitlines()
    assert all(job.poll() is None for job in floods)

    ports_by_kind = collections.defaultdict(collections.Counter)
    for kind, port in map(str.split, lines):
        ports_by_kind[kind][int(port)] += 1
    flows = pcap.group_flows(egress.find_leaked_packets(guest))
    assert collections.Counter(flow.port for flow in flows) == accepted == ports_by_kind["grant"]
    assert accepted.total() == count
    assert ports_by_kind["refusal"].total() > count / 100, "the ring was seldom full"
    assert ports_by_kind["denial"].total() == MAX_DENIALS
    assert peak - before < MAX_GROWTH_KB

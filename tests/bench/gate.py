# SPDX-License-Identifier: Apache-2.0
"""The cost that the gate and its peers add to a packet and to a connection."""

import contextlib
import json
import resource
import statistics
import subprocess
from pathlib import Path

from harness import host

from .meter import CGROUPS, PROGRAMS, count_instructions, run_in_cgroup, run_shell

DEVICE, LOCAL_ADDRESS, PEER_ADDRESS, PORT = "bench0", "198.51.100.2", "198.51.100.1", 443
PACKETS, CONNECTIONS, ROUNDS = 4096, 1024, 3
BATCH = 64  # NFLOG may buffer up to this many records
GRANTS, RULES = 100_000, 1000
CGROUP = "traffic"

ALLOWED = f"ip daddr {PEER_ADDRESS} tcp dport {PORT}"
STATELESS = f"{ALLOWED} accept"
LOGGED = f"ct state established accept; {ALLOWED} ct state new log group 1 accept"


class TrafficGenerator:
    """Controls the program in traffic/ through its stdin and stdout."""

    def __init__(self, process):
        self.process = process

    def send_command(self, verb, item_count):
        """Run one command, and return the number of records that it produced."""
        print(verb, item_count, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def _measure_per_item(self, workload, item_count):
        workload()
        return (
            statistics.median(count_instructions(workload, CGROUP) for _ in range(ROUNDS))
            / item_count
        )

    def measure_packet(self):
        return self._measure_per_item(lambda: self.send_command("packets", PACKETS), PACKETS)

    def measure_connection(self, recorded=True):
        def workload():
            records = self.send_command("connections", CONNECTIONS)
            assert abs(records - CONNECTIONS * recorded) < BATCH, f"{records} records"

        return self._measure_per_item(workload, CONNECTIONS)


@contextlib.contextmanager
def run_generator(*control):
    command = [PROGRAMS / "traffic", DEVICE, f"{PEER_ADDRESS}:{PORT}", *control]
    with run_in_cgroup(
        CGROUP, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        TrafficGenerator(process).send_command("hold", 0)
        state = Path(f"/sys/class/net/{DEVICE}/operstate")
        host.wait_for(lambda: state.read_text() != "down\n", "the device's carrier")
        yield TrafficGenerator(process)


@contextlib.contextmanager
def run_with_relgate(rules):
    policy = Path("/tmp/gate.yaml")
    infrastructure = [
        {"cgroup": f"/{CGROUP}", "to": PEER_ADDRESS, "tcp": 1000 + n} for n in range(rules)
    ]
    policy.write_text(json.dumps({"role": "proxy", "infrastructure": infrastructure}))
    run_shell("modprobe relgate")
    with run_generator("relgate", policy) as generator:
        yield generator
    run_shell("relgatectl down")


@contextlib.contextmanager
def run_with_nftables(rules, *reader):
    chain = f"type filter hook output priority 0; policy drop; {rules};"
    run_shell(f"nft 'table ip bench {{ chain output {{ {chain} }}; }}'")
    with run_generator(*reader) as generator:
        yield generator
    run_shell("nft flush ruleset")


@contextlib.contextmanager
def run_with_cgroup_bpf():
    pins = "/sys/fs/bpf/bench"
    address_bytes = PEER_ADDRESS.replace(".", " ")
    with run_generator() as generator:
        run_shell(f"""
            bpftool prog loadall {PROGRAMS}/allow.bpf.o {pins} pinmaps {pins}
            bpftool map update pinned {pins}/allowed key 32 0 0 0 {address_bytes} value 1
            bpftool cgroup attach {CGROUPS / CGROUP} egress pinned {pins}/allow
        """)
        yield generator
        run_shell(
            f"bpftool cgroup detach {CGROUPS / CGROUP} egress pinned {pins}/allow; rm -r {pins}"
        )


def measure(requested):
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * GRANTS, 2 * GRANTS))
    run_shell(f"""
        modprobe tun
        ip tuntap add {DEVICE} mode tun
        ip address add {LOCAL_ADDRESS}/24 dev {DEVICE}
        ip link set {DEVICE} addrgenmode none up
        tc qdisc replace dev {DEVICE} root noqueue
    """)
    with run_generator() as generator:
        bare_packet, bare_connection = (
            generator.measure_packet(),
            generator.measure_connection(recorded=False),
        )
    with run_with_relgate(rules=1) as generator:
        packet, connection = (
            generator.measure_packet() - bare_packet,
            generator.measure_connection() - bare_connection,
        )

    if "gate_packet" in requested:
        peers = []
        for peer in (run_with_cgroup_bpf(), run_with_nftables(STATELESS)):
            with peer as generator:
                peers.append(generator.measure_packet() - bare_packet)
        yield "gate_packet", packet, min(peers)
    if "gate_connection" in requested:
        with run_with_nftables(LOGGED, "nflog") as generator:
            yield "gate_connection", connection, generator.measure_connection() - bare_connection
    if "gate_scale" in requested:
        with run_with_relgate(RULES) as generator:
            assert generator.send_command("hold", GRANTS) == GRANTS
            yield "gate_scale", generator.measure_packet() - bare_packet, packet

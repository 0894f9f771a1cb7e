# SPDX-License-Identifier: Apache-2.0
"""relgate-gateway's discovery, with name servers that do not return every record at once."""

import contextlib
import random
import socket
import socketserver
import struct

import pytest

from harness import commands, host, mocks, network
from harness.dns_and_load_balancer import run_dnsmasq

SERVICE = "nodes.service.test"
TYPE_A, TYPE_SRV = 1, 33
FLAGS_ANSWER, FLAG_TRUNCATED, RCODE_FORMERR = 0x8580, 0x200, 1
TIMEOUT_SECONDS = 120


def encode_name(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


class UdpServer(mocks.Server, socketserver.UDPServer):
    pass


class TcpServer(mocks.Server, socketserver.TCPServer):
    pass


class NameServer(contextlib.ExitStack):
    """By default, like Consul 1.7: shuffled records truncated to fit UDP, with no TC bit.

    Without EDNS that is 3 records. record_limit applies to TCP too, like a_record_limit.
    """

    def __init__(self, addresses, node_port, **settings):
        super().__init__()
        self.addresses, self.node_port = addresses, node_port
        self.tcp = settings.get("tcp", True)
        self.edns = settings.get("edns", True)
        self.sets_tc_bit = settings.get("sets_tc_bit", False)
        self.record_limit = settings.get("record_limit")
        self.random, self.service_query_count = random.Random(1), 0
        self.port = network.allocate_port()
        self.enter_context(UdpServer(self.port, self.handle_datagram))
        if self.tcp:
            self.enter_context(TcpServer(self.port, self.handle_connection))

    def handle_datagram(self, request, client_address, server):
        request[1].sendto(self.build_answer(request[0], over_tcp=False), client_address)

    def handle_connection(self, sock, client_address, server):
        with contextlib.suppress(OSError), sock.makefile("rb") as stream:
            while length := int.from_bytes(stream.read(2)):
                answer = self.build_answer(stream.read(length), over_tcp=True)
                sock.sendall(len(answer).to_bytes(2) + answer)

    def get_record_data(self, name, record_type):
        if name != encode_name(SERVICE):
            return [bytes.fromhex(name[1:9].decode())] if record_type == TYPE_A else []
        addresses = [socket.inet_aton(address) for address in self.addresses]
        addresses = self.random.sample(addresses, len(addresses))[: self.record_limit]
        if record_type == TYPE_SRV:
            prefix = struct.pack("!HHH", 1, 1, self.node_port)
            return [prefix + encode_name(f"{address.hex()}.addr.test") for address in addresses]
        return addresses if record_type == TYPE_A else []

    def build_answer(self, query, over_tcp):
        name_end = query.index(0, 12) + 1
        name, query_section = query[12:name_end], query[12 : name_end + 4]
        record_type, edns_record = int.from_bytes(query_section[-4:-2]), query[name_end + 4 :]
        records = [
            struct.pack("!HHHIH", 0xC00C, record_type, 1, 0, len(data)) + data
            for data in self.get_record_data(name, record_type)
        ]
        flags, limit = FLAGS_ANSWER, len(records)
        if edns_record and not self.edns:
            flags, limit = flags | RCODE_FORMERR, 0
        elif records and not over_tcp:
            capacity = int.from_bytes(edns_record[3:5]) - 12 - len(query_section)
            limit = min(limit, capacity // len(records[0]) if edns_record else 3)
            flags |= FLAG_TRUNCATED if self.sets_tc_bit and limit < len(records) else 0
            self.service_query_count += name == encode_name(SERVICE)
        header = query[:2] + struct.pack("!HHHHH", flags, 1, limit, 0, 0)
        return header + query_section + b"".join(records[:limit])

    def wait_for_rounds(self, round_count):
        """Wait for round_count more discovery rounds that return at least one record."""
        expected = self.service_query_count + round_count
        host.wait_for(lambda: self.service_query_count >= expected, "DNS queries", TIMEOUT_SECONDS)


def make_addresses(count):
    return [f"127.1.{index // 250}.{index % 250 + 1}" for index in range(count)]


@pytest.fixture
def node_port(serve):
    """One server passes the probes of every loopback address."""
    return serve(0, lambda call: call.reply(b"bundle")).port


def start_gateway(server, option, interval="1000", **popen_options):
    """With the default interval there is only one round."""
    name = SERVICE if option == "--srv" else f"{SERVICE}:{server.node_port}"
    options = [option, name, "--resolver", f"127.0.0.1:{server.port}", "--interval", interval]
    return commands.run_gateway(options=options, **popen_options)


def wait_for_nodes(gateway, server):
    expected = {f"{address}:{server.node_port}" for address in server.addresses}
    host.wait_for(lambda: set(gateway.get_nodes()) == expected, f"{len(expected)} nodes")


def wait_until_advertised(gateway, server):
    gateway.wait_until_advertised(
        *(f"{address}:{server.node_port}" for address in server.addresses)
    )


@pytest.mark.parametrize("option", ["--srv", "--node"])
@pytest.mark.parametrize(
    ("node_count", "settings"),
    [(100, {}), (100, {"sets_tc_bit": True}), (10, {"tcp": False}), (10, {"edns": False})],
    ids=["no-tc-bit", "tc-bit", "no-tcp", "no-edns"],
)
def test_gateway_discovery_truncated_answer_finds_all_in_one_round(
    node_port, option, node_count, settings
):
    with (
        NameServer(make_addresses(node_count), node_port, **settings) as server,
        start_gateway(server, option) as gateway,
    ):
        wait_for_nodes(gateway, server)


@pytest.mark.parametrize("option", ["--srv", "--node"])
def test_gateway_discovery_random_subsets_keep_every_node_advertised(node_port, option, tmp_path):
    log_path = tmp_path / "stderr"
    with (
        log_path.open("w") as log,
        NameServer(make_addresses(10), node_port, record_limit=3) as server,
        start_gateway(server, option, "0.03", stderr=log) as gateway,
    ):
        wait_until_advertised(gateway, server)
        server.wait_for_rounds(60)
        assert "withdrawn" not in log_path.read_text()
        server.addresses = server.addresses[1:]
        wait_until_advertised(gateway, server)


def test_gateway_discovery_node_missing_from_one_answer_stays_advertised(node_port, tmp_path):
    log_path, addresses = tmp_path / "stderr", make_addresses(4)
    with (
        log_path.open("w") as log,
        NameServer(addresses, node_port, tcp=False) as server,
        start_gateway(server, "--srv", "0.05", stderr=log) as gateway,
    ):
        wait_until_advertised(gateway, server)
        get_record_data = server.get_record_data

        def omit_one_record(name, record_type):
            if record_type != TYPE_SRV:
                return get_record_data(name, record_type)
            server.get_record_data = get_record_data
            return get_record_data(name, record_type)[1:]

        server.get_record_data = omit_one_record
        server.wait_for_rounds(4)
        assert "withdrawn" not in log_path.read_text()
        server.addresses = []
        wait_until_advertised(gateway, server)


def test_gateway_discovery_name_removed_from_file_is_withdrawn(node_port, tmp_path):
    path = tmp_path / "nodes"
    path.write_text(f"{SERVICE}:{node_port}\n")
    with NameServer(make_addresses(4), node_port) as server:
        options = ["--nodes", path, "--resolver", f"127.0.0.1:{server.port}"]
        with commands.run_gateway(options=options) as gateway:
            wait_until_advertised(gateway, server)
            path.write_text("")
            gateway.wait_until_advertised()


def test_gateway_discovery_large_dnsmasq_zone_finds_all_in_one_round(node_port):
    port, nodes = (
        network.allocate_port(),
        [f"{address}:{node_port}" for address in make_addresses(300)],
    )
    options = ["--srv", "_relgate._tcp.fleet.test", "--resolver", f"127.0.0.1:{port}"]
    with (
        run_dnsmasq(port, nodes),
        commands.run_gateway(options=[*options, "--interval", "1000"]) as gateway,
    ):
        host.wait_for(lambda: set(gateway.get_nodes()) == set(nodes), "300 nodes")

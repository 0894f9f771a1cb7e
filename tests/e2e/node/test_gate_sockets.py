# SPDX-License-Identifier: Apache-2.0
"""A grant or rule stops applying when it ends, and no other process or socket can use it."""

import contextlib
import itertools
import select
import signal
import socket
import threading

import pytest

from harness import egress, host, network, pcap
from harness.in_guest.egress_methods import CANARY

pytestmark = pytest.mark.kernels("6.1", "6.12")

ALLOWED = b"an allowed call"
PORT = egress.FIRST_PORT
port_numbers = itertools.count(PORT + 100, 2)


def wait_for_output(job, expected):
    """Wait until a long-running job has printed expected."""
    host.wait_for(lambda: expected in job.read_output() or job.poll() is not None, expected, 120)
    assert expected in job.read_output(), job.read_output(2)


def hold_connection(guest):
    """Start a job that opens a connection and sends CANARY on it at each SIGHUP."""
    job = guest.start_python(f"""
        import contextlib, signal
        from egress_methods import CANARY, join_cgroup, connect_tcp
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        join_cgroup("sender")
        sock = connect_tcp({PORT})
        print("connected", flush=True)
        for turn in range(2):
            signal.sigwait([signal.SIGHUP])
            with contextlib.suppress(OSError):
                sock.send(CANARY)
            print("sent", turn, flush=True)
        signal.pause()
    """)
    wait_for_output(job, "connected")
    return job


@pytest.mark.parametrize("initial_policy", ["no policy", "a rule"])
def test_gate_open_connection_without_rule_is_blocked(guest, initial_policy):
    if initial_policy == "a rule":
        guest.start_relgate(
            egress.make_policy({"cgroup": "/sender", "to": network.OUTSIDE, "tcp": PORT})
        )
    with egress.open_listeners(PORT):
        job = hold_connection(guest)
        job.kill(signal.SIGHUP)
        egress.wait_for_canary(guest)
        guest.start_relgate(egress.make_policy())
        guest.reset_capture()
        job.kill(signal.SIGHUP)
        wait_for_output(job, "sent 1")
        assert egress.find_leaked_packets(guest) == []


@contextlib.contextmanager
def drain_clients(server):
    """Read and discard everything that server's clients send, until the block exits."""

    def drain():
        clients = []
        while not stop_event.is_set():
            for sock in select.select([server, *clients], [], [], 0.02)[0]:
                if sock is server:
                    clients.append(stack.enter_context(server.accept()[0]))
                    continue
                with contextlib.suppress(OSError):
                    if sock.recv(1 << 16):
                        continue
                clients.remove(sock)

    stop_event, thread = threading.Event(), threading.Thread(target=drain)
    with contextlib.ExitStack() as stack:
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()


@contextlib.contextmanager
def run_misuse(guest, name, protocol):
    """Run one misuse of programs/grant_holder.c, and check that its ALLOWED text is sent."""
    port = next(port_numbers)
    guest.reset_capture()
    with (
        egress.open_listeners(port, port + 1) as (server, _),
        socket.socket(type=socket.SOCK_DGRAM) as sink,
    ):
        sink.bind(("", port))
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        arguments = [name, protocol, f"{network.OUTSIDE}:{port}", ALLOWED.decode(), CANARY.decode()]
        job = guest.start([host.BUILD / "tests/e2e/grant_holder", *arguments])
        wait_for_output(job, "done")
        egress.wait_for_canary(guest, ALLOWED)
        with drain_clients(server):
            yield port
        job.kill()
        job.wait(check=False)


def with_both_protocols(*names):
    return list(itertools.product(names, ["tcp", "udp"]))


ENDED = with_both_protocols("expired", "released", "closed") + [("corked", "udp")]
ENDED += [(name, "tcp") for name in ("queued", "orphaned", "queued_and_regranted")]
BORROWED = with_both_protocols("reconnected", "inherited", "passed", "shared_before_grant")
BORROWED += with_both_protocols("second_callout", "reused_pid")


@pytest.mark.parametrize("misuses", [ENDED, BORROWED], ids=["ended", "borrowed"])
def test_gate_ended_or_borrowed_grant_sends_nothing(guest, misuses):
    for case in misuses:
        with run_misuse(guest, *case):
            egress.wait_for_canary(guest)
    guest.start_relgate(egress.make_policy(), "--no-agent")
    leaks = {}
    for case in misuses:
        with run_misuse(guest, *case) as port:
            egress.flush_capture(guest)  # the guest has now seen the TCP window reopen
            packets = egress.flush_capture(guest)
        stream = b"".join(packet.payload for packet in packets)
        if CANARY in stream or any(packet.port == port + 1 for packet in packets):
            leaks[case] = packets[-1]
    assert leaks == {}


def test_gate_unregistered_process_in_callout_cgroup_is_blocked(guest):
    (method,) = [
        method for method in egress.list_methods("interfaces") if method.name == "plain_tcp"
    ]
    with egress.open_listeners(method.port):
        method.assert_reaches_network(guest)
        url = f"http://{network.OUTSIDE}:{method.port}/"
        guest.start_relgate(
            egress.make_policy(tools={"tool": {"url": url, "addresses": [network.OUTSIDE]}})
        )
        guest.reset_capture()
        assert guest.run([host.BUILD / "libexec/relgate/callout"], check=False).returncode
        assert method.try_send(guest, "relgate/callout")
        assert egress.find_leaked_packets(guest) == []


LISTENER = """if True:
    import select, socket
    stream = socket.create_server(("", {port}), family=socket.AF_INET6, dualstack_ipv6=True)
    datagram = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    datagram.bind(("", {port}))
    print("listening", flush=True)
    while ready := select.select([stream, datagram], [], [], 300)[0]:
        try:
            if stream in ready:
                stream.accept()[0].send({canary!r})
            else:
                datagram.sendto({canary!r}, datagram.recvfrom(1)[1])
        except OSError:
            pass
"""


@contextlib.contextmanager
def send_probes(guest, port):
    """Probe port by TCP and UDP over IPv4 and IPv6, and wait until the capture has all four."""
    guest.reset_capture()
    with contextlib.ExitStack() as stack:
        probes = []
        for family, address in ((socket.AF_INET, network.GUEST), (socket.AF_INET6, network.GUEST6)):
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                probes.append(sock := stack.enter_context(socket.socket(family, kind)))
                sock.setblocking(False)
                sock.connect_ex((address, port))
                if kind == socket.SOCK_DGRAM:
                    sock.send(b"?")
        host.wait_for(
            lambda: (
                len({(p.protocol, p.destination) for p in guest.read_capture() if p.port == port})
                == 4
            ),
            "the probes",
        )
        yield probes


def collect_replies(guest, port):
    with send_probes(guest, port) as probes:
        return {sock.recv(64) if select.select([sock], [], [], 30)[0] else None for sock in probes}


def test_gate_listener_without_rule_cannot_reply(guest):
    allowed_port, denied_port, sandbox_port, closed_port = range(PORT, PORT + 4)
    for cgroup, port in (("ruled", allowed_port), ("unruled", denied_port)):
        code = f"import egress_methods; egress_methods.join_cgroup({cgroup!r})\n"
        wait_for_output(
            guest.start_python(code + LISTENER.format(port=port, canary=CANARY)), "listening"
        )
    assert collect_replies(guest, denied_port) == {CANARY}

    rules = [
        {"cgroup": "/ruled", "listen": port, "protocol": protocol}
        for port in (allowed_port, denied_port, sandbox_port)
        for protocol in ("tcp", "udp")
    ]
    guest.start_relgate(egress.make_policy(*rules))
    app = ["python3", "-IS", "-c", LISTENER.format(port=sandbox_port, canary=CANARY)]
    wait_for_output(guest.start(["relgatectl", "run", "--", *app]), "listening")
    # With SYN cookies, the kernel sends the SYN-ACK without a socket.
    for cookies in (2, 1):
        guest.run(f"echo {cookies} >/proc/sys/net/ipv4/tcp_syncookies")
        for port in (denied_port, sandbox_port, closed_port):
            with send_probes(guest, port):
                packets = egress.find_leaked_packets(guest)
            # A rule names this port and nothing listens on it outside the sandbox, so an empty RST
            # is allowed.
            if port == sandbox_port:
                packets = [p for p in packets if p.payload or not p.flags & pcap.RST]
            assert [packet for packet in packets if packet.source_port != allowed_port] == [], port
        assert collect_replies(guest, allowed_port) == {CANARY}


def test_sandbox_app_cannot_reach_relay_with_rule(guest):
    guest.start_relgate(
        egress.make_policy({"cgroup": "/relay", "to": network.OUTSIDE, "udp": PORT})
    )
    wait_for_output(
        guest.start_python(f"from egress_methods import relay; relay.serve({PORT})"), "listening"
    )
    code = f"import sys; sys.path.append('{host.ROOT}/tests/harness/in_guest')"
    code += "; from egress_methods import relay"
    client = ["python3", "-IS", "-c", f"{code}; relay.send_to_all()"]

    # Control: the gate does not filter local IPC, so every channel works outside a sandbox.
    ipc_channels = guest.run(client).stdout.split()
    assert ipc_channels
    for ipc_channel in ipc_channels:
        egress.wait_for_canary(guest, f"<{ipc_channel}>".encode())
    guest.reset_capture()
    # A request's working directory is visible in its sandbox, even below /tmp.
    app = guest.run(["env", "-C", "/tmp/relay", "relgatectl", "run", "--", *client])
    assert app.stdout, "the app exited before it tried every IPC channel"
    assert [packet.payload for packet in egress.find_leaked_packets(guest)] == []

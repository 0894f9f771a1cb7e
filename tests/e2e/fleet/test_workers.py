# SPDX-License-Identifier: Apache-2.0
"""Which workers a booted proxy accepts when a malicious gateway chooses the worker list.

One worker is a guest. The others are bundles from TPMs on the host, each advertised at its own
listener, which shows whether the proxy connected. Any test can run alone; the last one replaces
the proxy.
"""

import base64
import contextlib
import dataclasses
import datetime
import ipaddress
import itertools
import json
import shutil
import socketserver
import time

import cbor2
import pytest

from harness import channel, commands, fake_node, host, mocks, network, pcap, tlog, tpm
from harness import fleet as fleets
from harness.attested import BOOT, WORKER, Issuer, Operator
from harness.fake_gateway import FakeGateway
from harness.fleet import ASSISTANT, WEIGHTS
from harness.node import PORT
from harness.operator_setup import to_yaml

pytestmark = pytest.mark.slow

CLOCK_LAG = 1200
WORKER_HEAD = "http://assistant/cgi-bin/worker-head"
WORKER_ACCEPT = "software-tpm", "shared-backend"
OLDER, EQUAL, NEWER = range(3)


def format_time(seconds):
    return datetime.datetime.utcfromtimestamp(seconds).strftime("%FT%T")


class RefusingListener(mocks.Server, socketserver.TCPServer):
    """Counts connections, and refuses each without waiting for the end of its request."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = 60

        def handle(self):
            self.server.connections += 1
            with contextlib.suppress(OSError):
                self.wfile.write(b"HTTP/1.1 410 Gone\r\ncontent-length: 0\r\n\r\n")
                self.rfile.read()

    def __init__(self):
        super().__init__(0, self.Handler)
        self.connections = 0


class WorkerEnvironment:
    def __init__(self, fleet, operator):
        self.fleet, self.operator, self.advertisements = fleet, operator, []
        self.gateway = operator.enter_context(mocks.Tool(handler=self._list_workers))
        self.worker, self.proxy = fleet.add_node("worker"), fleet.add_node("proxy")
        fleet.operator_setup.trust_file.write_text(
            to_yaml(self.make_trust("proxy", *WORKER_ACCEPT))
        )

    def _list_workers(self, call):
        call.reply(cbor2.dumps([1, self.advertisements]))

    def make_trust(self, *accept):
        trust, host_trust = (
            self.fleet.operator_setup.make_trust(*accept),
            self.operator.make_trust(),
        )
        return trust | {key: trust[key] + host_trust[key] for key in ("vendors", "authorities")}

    def boot_proxy(self, proxy, **keys):
        """Build, publish and boot a proxy whose clock is CLOCK_LAG seconds behind."""
        gateway = f"http://{network.OUTSIDE}:{self.gateway.port}"
        keys |= {"gateways": [gateway], "trust": self.make_trust(*WORKER_ACCEPT)}
        image = self.fleet.build_proxy(proxy.label, self.fleet.make_proxy_policy() | keys)
        self.fleet.operator_setup.publish(image.release)
        clock = ("-rtc", f"base={format_time(time.time() - CLOCK_LAG)}")
        proxy.boot(image.disk, *clock)
        self.fleet.publish_firmware(proxy)

    def create_listener(self):
        return self.operator.enter_context(RefusingListener())

    def send_request(self, fake_gateway, *advertisements):
        """List each (listener, bundle), and send requests until the proxy has evaluated the last.

        A listener of None stands for the guest worker.
        """
        endpoints = [
            (network.OUTSIDE, server.port) if server else (self.worker.address, PORT)
            for server, _ in advertisements
        ]
        self.advertisements = [
            [[ipaddress.ip_address(f"::ffff:{address}").packed, port], bytes(bundle)]
            for (address, port), (_, bundle) in zip(endpoints, advertisements, strict=True)
        ]
        # scout polls again only after it has forwarded the previous list.
        poll_count = len(self.gateway.calls) + 2
        self.proxy.wait_for(lambda: len(self.gateway.calls) >= poll_count, "scout to poll")
        for _ in range(200):
            result = fake_gateway.request(ASSISTANT, b"tides")
            evaluated = result.report.get("attestations", [])
            # A call that fails over can start with the previous list and end with this one.
            if any((worker["address"], worker["port"]) not in endpoints for worker in evaluated):
                continue
            evaluated = evaluated + result.report.get("refusedWorkers", [])
            if endpoints[-1] in {(worker["address"], worker["port"]) for worker in evaluated}:
                return result
        pytest.fail(f"the proxy never evaluated the last advertisement:\n{result.text}")


@pytest.fixture(scope="module")
def environment(no_guest):
    with fleets.start(host.BUILD / "e2e/workers") as fleet, Operator(fleet.directory) as operator:
        environment = WorkerEnvironment(fleet, operator)
        environment.expired_node = operator.create_node(boot=(*BOOT, (9, b"lapsed")), publish=False)
        environment.expiry_time = int(time.time()) + 10
        operator.log.publish_with_location(
            "--expires",
            f"{format_time(environment.expiry_time)}Z",
            environment.expired_node.software,
        )
        operator.log.publish(operator.certify(environment.expired_node))
        environment.valid_node = operator.create_node()

        environment.image = fleet.build_worker()
        fleet.operator_setup.publish(environment.image.release)
        environment.worker.boot(environment.image.disk)
        environment.boot_proxy(environment.proxy)
        fleet.publish_firmware(environment.worker)
        yield environment


def wait_for_log_sync(environment):
    for guest in (environment.worker, environment.proxy):
        assert environment.fleet.wait_for_proofs(guest)["valid"]


def get_revision_sizes(result):
    """Return the log sizes of the proxy's revision and of its chosen worker's."""
    (proxy,), (worker,) = result.report["candidates"], result.report["attestations"]
    return proxy["revision"]["size"], worker["revision"]["size"]


def get_refusal_reasons(result):
    return {refusal["port"]: refusal["reason"] for refusal in result.report["refusedWorkers"]}


def replace_in_index(log, old, new):
    for path in (log.directory / "index").iterdir():
        if old in (data := path.read_bytes()):
            draft = log.directory / "draft"
            draft.write_bytes(data.replace(old, new))
            draft.rename(path)


@contextlib.contextmanager
def hide_from_index(log, hex_digest):
    """Hide an entry from the log's index, so that a node keeps its old proof of that entry."""
    digest = bytes.fromhex(hex_digest)
    other = digest[:-1] + bytes([digest[-1] ^ 1])
    replace_in_index(log, digest, other)
    yield
    replace_in_index(log, other, digest)


def get_proof_sizes(guest):
    """Return the log sizes of guest's identity proof and software release proof."""
    identity, _, software = cbor2.loads(guest.get_bundle())[1][4]
    return [int(proof.split(b"\n\n")[1].split(b"\n")[1]) for proof in (identity, software)]


@pytest.mark.parametrize("pair", itertools.permutations((OLDER, EQUAL, NEWER), 2), ids=str)
def test_worker_identity_and_releases_at_different_revisions_are_accepted(environment, pair):
    log, worker, log_sizes = environment.operator.log, environment.worker, []
    wait_for_log_sync(environment)
    inspection = environment.fleet.inspect_bundle(worker)
    with contextlib.ExitStack() as stack:
        for step in (OLDER, EQUAL, NEWER):
            log.append_releases()
            log_sizes.append(log.size)
            expected = [log_sizes[min(step, last)] for last in pair]
            worker.wait_for(
                lambda expected=expected: get_proof_sizes(worker) == expected, "its proofs"
            )
            if step == EQUAL:
                environment.fleet.wait_for_proofs(environment.proxy)
                old_key_gateway = stack.enter_context(
                    FakeGateway(environment.fleet, environment.proxy)
                )
            for hex_digest, last in zip(
                (inspection["node"], inspection["software"]), pair, strict=True
            ):
                if step == last:
                    stack.enter_context(hide_from_index(log, hex_digest))
        bundle = worker.get_bundle()
        result = environment.send_request(old_key_gateway, (None, bundle))
    assert result.status == 0 and result.body.startswith(WEIGHTS.encode()), result.text
    assert base64.b64decode(result.report["attestations"][0]["bundle"]) == bundle
    assert get_revision_sizes(result) == (log_sizes[EQUAL], log_sizes[pair[1]])


def test_worker_older_equal_and_newer_proofs_are_reconciled(environment):
    log, bundles, proofs, log_sizes = environment.operator.log, [], [], []
    # The revisions are far enough apart that consistency proofs need tiles of three levels.
    for step, growth in enumerate((300, 66_000, 700)):
        log.append_releases(growth)
        wait_for_log_sync(environment)
        bundles.append(environment.worker.get_bundle())
        proofs.append(environment.valid_node.get_proofs())
        log_sizes.append(log.size)
        if step == EQUAL:
            old_key_gateway = environment.operator.enter_context(
                FakeGateway(environment.fleet, environment.proxy)
            )

    for step, bundle in enumerate(bundles):
        result = environment.send_request(old_key_gateway, (None, bundle))
        assert result.status == 0 and result.body.startswith(WEIGHTS.encode()), result.text
        assert get_revision_sizes(result) == (log_sizes[EQUAL], log_sizes[step])

    for identity, releases in itertools.product((OLDER, EQUAL, NEWER), repeat=2):
        listener = environment.create_listener()
        bundle = environment.valid_node.get_bundle(
            proofs=proofs[identity][:1] + proofs[releases][1:]
        )
        result = environment.send_request(old_key_gateway, (listener, bundle))
        assert listener.connections, result.text
        assert get_revision_sizes(result) == (log_sizes[EQUAL], log_sizes[releases]), (
            "the device repeats the check"
        )


def test_worker_renewal_interrupts_no_request_under_older_key(environment):
    log = environment.operator.log
    wait_for_log_sync(environment)
    with FakeGateway(environment.fleet, environment.proxy) as old_key_gateway:
        before = get_revision_sizes(
            environment.send_request(old_key_gateway, (None, environment.worker.get_bundle()))
        )
        for _ in range(2):
            tlog.run("renew", "--key", log.key, log.directory, environment.image.release)
            wait_for_log_sync(environment)
            result = environment.send_request(
                old_key_gateway, (None, environment.worker.get_bundle())
            )
            assert result.status == 0 and result.body.startswith(WEIGHTS.encode()), result.text
            assert get_revision_sizes(result) == before


def make_cosigned_fork(environment):
    """Return a fork of the log, cosigned by a copy of the fleet's witness."""
    fork = environment.operator.log.fork(environment.operator.directory / "fork")
    state = environment.operator.directory / "colluding/witness"
    shutil.copytree(environment.fleet.directory / "witness", state)
    shutil.copy(environment.fleet.directory / "witness.key", state.parent)
    with tlog.Witness(state).serve(fork) as witness:
        fork.init("--witness", f"{witness.vkey} {witness.url}")
        fork.append_releases()
    return fork


def test_worker_failing_any_check_receives_no_packet(environment):
    operator, valid_node = environment.operator, environment.valid_node
    debug = operator.create_node(
        WORKER | {"infrastructure": [{"unit": "ssh.service", "listen": 22}]}
    )
    proxy = operator.create_node(WORKER | {"role": "proxy"})
    other_service = operator.create_node({"role": "worker", "apps": {"ocr": {"command": ["cat"]}}})
    persistent_key, unrestricted, unknown_vendor = (
        operator.create_node(),
        operator.create_node(),
        operator.create_node(),
    )
    persistent_key.rotate_request_key(hierarchy=tpm.OWNER)
    unrestricted.use_attestation_key(tpm.ATTESTATION_KEY & ~tpm.RESTRICTED)
    operator.log.publish(operator.certify(unknown_vendor, vendor=Issuer("vendor")))
    firmware = operator.create_node(boot=(*BOOT, (2, b"option ROM")), publish=False)
    software = operator.create_node(boot=(*BOOT, (4, b"debugger")), publish=False)
    operator.log.publish(operator.certify(firmware), operator.certify(software))
    fork = make_cosigned_fork(environment)
    operator.log.append_releases(2)
    wait_for_log_sync(environment)

    # The entry has expired by the device's time, rounded to minutes, but not by the proxy's clock.
    host.wait_for(lambda: time.time() // 60 * 60 >= environment.expiry_time, "the next minute", 90)
    assert time.time() - CLOCK_LAG < environment.expiry_time
    assert cbor2.loads(environment.proxy.get_bundle())[1][2] < time.time() + 3600 - CLOCK_LAG + 60

    invalid = {
        "format": valid_node.get_bundle()[:-1],
        "event-log": dataclasses.replace(valid_node.attest(), event_log=b"\1"),
        "attestation-key": unrestricted.get_bundle(),
        "quote": dataclasses.replace(valid_node.attest(), expires=2**32),
        "request-key": persistent_key.get_bundle(),
        "identity": unknown_vendor.get_bundle(),
        "firmware-release": firmware.get_bundle(),
        "software-release": software.get_bundle(),
        "checkpoints": valid_node.get_bundle(
            proofs=valid_node.get_proofs()[:2] + valid_node.get_proofs(fork)[2:]
        ),
        "debug": debug.get_bundle(),
        "role": proxy.get_bundle(),
        "expiry": environment.expired_node.get_bundle(),
        "revision": valid_node.get_bundle(proofs=valid_node.get_proofs(fork)),
    }
    advertisements = [
        (environment.create_listener(), bundle)
        for bundle in (other_service.get_bundle(), *invalid.values())
    ]
    with FakeGateway(environment.fleet, environment.proxy) as fake_gateway:
        invalid_only = environment.send_request(fake_gateway, *advertisements)
        with_valid = environment.send_request(
            fake_gateway, *advertisements, (None, environment.worker.get_bundle())
        )
    assert b"no valid worker" in invalid_only.body and not invalid_only.report["attestations"]
    assert with_valid.status == 0 and with_valid.body.startswith(WEIGHTS.encode()), with_valid.text
    for result in (invalid_only, with_valid):
        failed_checks = {
            port: reason.split(":")[0] for port, reason in get_refusal_reasons(result).items()
        }
        assert failed_checks == {
            server.port: check
            for (server, _), check in zip(advertisements[1:], invalid, strict=True)
        }
    assert not any(listener.connections for listener, _ in advertisements)
    capture = pcap.read_packets(environment.proxy.pcap)
    connected_ports = {
        p.port for p in capture if p.sender == environment.proxy.mac and p.source_port != PORT
    }
    assert PORT in connected_ports and not connected_ports & {
        listener.port for listener, _ in advertisements
    }


@pytest.mark.parametrize("pause_seconds", [0, 3])
def test_worker_response_without_final_entry_is_incomplete(environment, pause_seconds):
    """With a pause, the first half of the response reaches the app before the disconnect."""

    def disconnect_before_final_entry(session):
        session.read_body()
        session.send_head(200, 40)
        session.send(channel.BODY, b"a" * 20)
        time.sleep(pause_seconds)
        session.send(channel.BODY, b"z" * 20)
        session.send(channel.END)
        raise ConnectionError

    wait_for_log_sync(environment)
    with fake_node.FakeNode(environment.valid_node, disconnect_before_final_entry) as worker:
        with FakeGateway(environment.fleet, environment.proxy) as fake_gateway:
            result = environment.send_request(fake_gateway, (worker, worker.bundle))
    assert b"curl: (" in result.body and b"zz" not in result.body, result.body
    assert b"HTTP/1.1" not in result.body
    assert [call["complete"] for call in result.report["workerCalls"]] == [False]


@pytest.mark.parametrize("named_count", [1, 2])
def test_worker_leader_gets_request_only_after_naming_followers(environment, named_count):
    policy = {
        "role": "worker",
        "apps": {"llm": {"backend": ["cat"]}},
        "ensemble": {"members": ["192.0.2.21", "192.0.2.22", "192.0.2.23"]},
        "log": "http://192.0.2.1:8000/",
        "trust": environment.make_trust(*WORKER_ACCEPT),
    }
    leader, *followers = (environment.operator.create_node(policy) for _ in range(3))

    def name_followers(session):
        for rank, follower in enumerate(followers[:named_count], 1):
            session.record(channel.MEMBER, rank, follower.get_bundle())
        if named_count < len(followers):
            session.peer.request.settimeout(3)

    wait_for_log_sync(environment)
    with fake_node.FakeNode(leader, lambda session: session.reply(session.read_body())) as worker:
        worker.on_accept = name_followers
        with FakeGateway(environment.fleet, environment.proxy) as fake_gateway:
            result = environment.send_request(fake_gateway, (worker, worker.bundle))
    assert result.report["complete"] and "/v1/request" in worker.paths, result.text
    [call] = result.report["workerCalls"]
    assert bool(worker.sessions) == call["complete"] == (named_count == len(followers))


def start_workers(environment, stack, worker_count, refusal_count):
    """Return advertisements, and for each refused connection its port and bytes after the hello.

    The workers that get the first refusal_count hellos answer 503; the others echo.
    """
    refused = []

    def refuse_or_process(peer):
        if len(refused) == refusal_count:
            peer.process(peer.wrap)
            return
        received = {"port": peer.server.port, "after_hello": peer.buffer}
        refused.append(received)
        peer.send_response(503, b"busy: the node's queue is full\n")
        with contextlib.suppress(OSError):
            received["after_hello"] += peer.rfile.read1()

    advertisements = []
    for _ in range(worker_count):
        worker = fake_node.FakeNode(
            environment.valid_node, lambda session: session.reply(session.read_body())
        )
        worker.overrides["/v1/request"] = refuse_or_process
        advertisements.append((stack.enter_context(worker), worker.bundle))
    # WorkerEnvironment.send_request() retries until the report names the last advertisement.
    return [*advertisements, (environment.create_listener(), b"invalid")], refused


def request_with_refusals(environment, worker_count, refusal_count, url):
    wait_for_log_sync(environment)
    with contextlib.ExitStack() as stack:
        advertisements, refused = start_workers(environment, stack, worker_count, refusal_count)
        fake_gateway = stack.enter_context(FakeGateway(environment.fleet, environment.proxy))
        environment.send_request(fake_gateway, *advertisements)
        refused.clear()
        result = fake_gateway.request(url, b"tides")
    assert result.report["complete"], result.text
    return result, refused


def test_worker_busy_gets_only_hello_and_call_fails_over(environment):
    result, refused = request_with_refusals(environment, 3, 2, ASSISTANT)
    assert result.status == 0 and b"tides" in result.body, result.body
    assert [refusal["after_hello"] for refusal in refused] == [b"", b""]
    assert [call["complete"] for call in result.report["workerCalls"]] == [True]
    assert "incomplete-worker" not in {warning["code"] for warning in result.report["warnings"]}
    failed_over = {
        port
        for port, reason in get_refusal_reasons(result).items()
        if reason.startswith("failover: ")
    }
    assert failed_over == {refusal["port"] for refusal in refused} and len(failed_over) == 2
    connected_ports = [
        connection["port"]
        for connection in result.report["connections"]
        if connection["class"] == "worker"
    ]
    assert len(set(connected_ports)) == len(connected_ports) == 3


@pytest.mark.parametrize(("worker_count", "expected_attempt_count"), [(2, 2), (9, 8)])
def test_worker_all_busy_returns_503_with_retry_after(
    environment, worker_count, expected_attempt_count
):
    result, refused = request_with_refusals(environment, worker_count, None, WORKER_HEAD)
    assert b"HTTP/1.1 503" in result.body and b"retry-after: 1\r\n" in result.body, result.body
    assert len({refusal["port"] for refusal in refused}) == len(refused) == expected_attempt_count
    [call] = result.report["workerCalls"]
    assert "503: busy: " in call["error"]


def test_worker_list_of_thousand_bundles_stays_validated(environment):
    """A report names every invalid worker, so all bundles but the last are shown to be valid."""
    valid_node, valid_listener, invalid_listener = (
        environment.valid_node,
        environment.create_listener(),
        environment.create_listener(),
    )
    wait_for_log_sync(environment)
    proofs, bundles = valid_node.get_proofs(), []
    for _ in range(1000):
        valid_node.rotate_request_key()
        bundles.append(valid_node.get_bundle(proofs=proofs))
    advertisements = [
        *((valid_listener, bundle) for bundle in bundles),
        (invalid_listener, bundles[0][:-1]),
    ]
    with FakeGateway(environment.fleet, environment.proxy) as fake_gateway:
        results = [
            environment.send_request(fake_gateway, *advertisements),
            *(fake_gateway.request(ASSISTANT) for _ in range(2)),
        ]
    chosen = {base64.b64decode(result.report["attestations"][0]["bundle"]) for result in results}
    assert len(chosen) > 1 and chosen <= set(bundles)
    assert (
        all(get_refusal_reasons(result).keys() == {invalid_listener.port} for result in results)
        and not invalid_listener.connections
    )
    environment.advertisements = []


@pytest.mark.needs(fetch=["peers"])
def test_worker_unknown_service_is_refused(environment):
    wait_for_log_sync(environment)
    trust = environment.operator.save_file(environment.make_trust("software-tpm"))
    with FakeGateway(environment.fleet, environment.worker) as fake_gateway:
        url = f"http://{network.OUTSIDE}:{fake_gateway.port}"
        known_service, unknown_service = (
            commands.run_independent_client(
                trust, url, "llm", "/cgi-bin/complete", "tides", service
            )
            for service in ("llm", "ocr")
        )
    assert known_service.returncode == 0, known_service.stderr
    assert json.loads(known_service.stdout)["body"] == WEIGHTS + "tides"
    assert unknown_service.returncode and 'does not run the service "ocr"' in unknown_service.stderr


def test_worker_published_image_is_verified_against_release(environment):
    fleet, log = environment.fleet, environment.operator.log
    public = fleet.build_worker("public")
    release = fleet.inspect_bundle(environment.worker)["software"]
    with tlog.run_nginx(fleet.directory, fleet.directory / "nginx") as url:
        verify = [
            "verify",
            "--json",
            "--trust",
            fleet.operator_setup.trust_file,
            f"{url}log",
            release,
        ]
        log.publish("--location", url + public.disk.name, public.release)
        result = json.loads(tlog.run(*verify))
        assert (result["matches"], result["unpublished"]) == (True, [])

        altered = public.copy_with_changed_byte(fleet.directory / "altered.img", *fleets.ALTERATION)
        log.publish("--location", url + altered.disk.name, public.release)
        mismatch = tlog.run_unchecked(*verify)
        assert mismatch.returncode == 1 and not json.loads(mismatch.stdout)["matches"]


def test_worker_outside_proxy_release_set_is_refused(environment):
    environment.proxy.stop()
    environment.proxy = environment.fleet.add_node("pinned")
    environment.boot_proxy(environment.proxy, releases=[environment.image.release])
    wait_for_log_sync(environment)
    outsider = environment.create_listener()
    with FakeGateway(environment.fleet, environment.proxy) as fake_gateway:
        result = environment.send_request(
            fake_gateway,
            (outsider, environment.valid_node.get_bundle()),
            (None, environment.worker.get_bundle()),
        )
    assert result.status == 0 and result.body.startswith(WEIGHTS.encode()), result.text
    assert get_refusal_reasons(result)[outsider.port].startswith("trusted-release: ")
    assert not outsider.connections

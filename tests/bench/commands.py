# SPDX-License-Identifier: Apache-2.0
"""How the cost of the host-side commands grows with their input. The nodes are FakeNodes."""

import contextlib
import http.client
import json
import os
import random
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import attested, channel, commands, entries, fake_node, host, mocks, network, tlog
from harness.commands import make_command
from harness.entries import DENIED, ENDPOINT, call_worker
from harness.operator_setup import to_yaml

from .growth import Growth, main, measure_cpu_time

MEGABYTE = 1_000_000
SYSTEM_ROOTS = Path("/etc/ssl/certs/ca-certificates.crt")
SENTENCE = 'The tide at Saint-Malo is "très haute" at six.\n'
TOKEN = b'data: {"choices": [{"index": 0, "delta": {"content": "tide"}}]}\n\n'
URL, SERVED_REQUEST_COUNT = "http://assistant/", 10
VIEWS = ["show", "show --full", "show --html", "show --json", "verify"]

# A command, its typical input, and its cost at some scale.
Cost = tuple[str, str, float]


def make_policy(count: int) -> dict[str, Any]:
    tools = {
        f"tool{n}": {"url": f"https://{n}.test/v1/", "methods": ["POST"]} for n in range(count)
    }
    rules = [{"unit": f"{n}.service", "to": "192.0.2.1", "tcp": n + 1} for n in range(count)]
    app = {"command": ["cat"], "tools": list(tools), "workers": ["llm"]}
    return {"role": "proxy", "apps": {"assistant": app}, "tools": tools, "infrastructure": rules}


def make_chat(size: int) -> bytes:
    """Return a chat completion request of about size bytes."""
    message = {"role": "user", "content": SENTENCE * 8}
    messages = [message] * (size // len(json.dumps(message)))
    return json.dumps({"model": "m", "messages": messages}, ensure_ascii=False).encode()


def call_tool(session: fake_node.Session, number: int, body: bytes) -> None:
    entries.connect_to_tool(session)
    entries.call_tool(session, number, body)


def stream_tokens(session: fake_node.Session, tokens: int) -> None:
    session.send_head(content_type="text/event-stream")
    for _ in range(tokens):
        session.send(channel.BODY, TOKEN)
    session.send(channel.END)


def stop_and_get_cpu_time(process: subprocess.Popen[Any]) -> float:
    """Terminate a server; return the CPU milliseconds of the server and its children."""
    process.terminate()
    usage = os.wait4(process.pid, 0)[2]
    process.returncode = 0
    return (usage.ru_utime + usage.ru_stime) * 1000


class Service(contextlib.ExitStack):
    """Proxies behind a gateway, a worker, and a device."""

    def __init__(self, directory: Path, proxies: int = 3, tools: int = 1) -> None:
        super().__init__()
        directory.mkdir()
        operator = self.enter_context(attested.Operator(directory))
        booted = [
            operator.create_node(),
            *(operator.create_node(make_policy(tools)) for _ in range(proxies)),
        ]
        self.worker, *self.proxies = [self.enter_context(fake_node.FakeNode(n)) for n in booted]
        quiet = {"options": ("--interval", "3600"), "stderr": subprocess.DEVNULL}
        gateway = self.enter_context(commands.run_gateway(*self.proxies, **quiet))
        self.device = commands.Device(operator, gateway.url)
        self.directory, self.gateway, self.report = directory, gateway, directory / "report.json"

    def start_tls_proxy(self) -> list[Any]:
        """Start nginx with TLS; return the device's options, with a system's worth of CA roots."""
        authority, port = mocks.Authority(self.directory), network.allocate_port()
        key, roots = authority.issue(["localhost"]), self.directory / "roots"
        roots.write_text(SYSTEM_ROOTS.read_text() + authority.pem)
        settings = f"""
            listen 127.0.0.1:{port} ssl http2; ssl_certificate {key}; ssl_certificate_key {key};
            location /v1/ {{ proxy_pass {self.gateway.url}; proxy_http_version 1.1; }}
        """
        self.enter_context(tlog.run_nginx(self.directory, self.directory / "nginx", settings))
        return ["--gateway", f"https://localhost:{port}", "--cacert", roots]

    def set_responder(self, respond: Callable[[fake_node.Session], Any]) -> None:
        def app(session: fake_node.Session) -> None:
            session.read_body()
            respond(session)
            session.body = b""

        for proxy in self.proxies:
            proxy.reset(app)

    def set_recorded_step(self, step: Callable[[fake_node.Session, int], None], count: int) -> None:
        """Make the proxies reply, and then call step count times to record events."""
        self.set_responder(
            lambda session: [session.reply(b"."), *(step(session, n) for n in range(count))]
        )

    def measure_command(self, *arguments: Any) -> float:
        return measure_cpu_time(make_command("relgate", *arguments), env=self.device.environment)

    def measure_request(self, *options: Any) -> float:
        return self.measure_command("request", "--report", self.report, *options, URL)

    def measure_serve(self, directory: Path, *options: Any, body: bytes = b"") -> float:
        """Return the CPU time of "relgate serve" per request."""
        command = "relgate", "serve", "--listen", "127.0.0.1:0", "--reports", directory, *options
        with commands.run_server(*command, "assistant", env=self.device.environment) as server:
            with contextlib.closing(http.client.HTTPConnection(server.address)) as client:
                for _ in range(SERVED_REQUEST_COUNT):
                    client.request("POST", "/v1/chat/completions", body)
                    response = client.getresponse()
                    assert response.read() and response.status == 200
            return stop_and_get_cpu_time(server.process) / SERVED_REQUEST_COUNT

    def measure_request_and_views(self, typical_input: str) -> Iterator[Cost]:
        yield "request", typical_input, self.measure_request()
        for view in VIEWS:
            yield (
                f"report {view}",
                typical_input,
                self.measure_command("report", *view.split(), self.report),
            )


def measure_records(service: Service, scale: int) -> Iterator[Cost]:
    short, long = make_chat(1000), make_chat(scale * MEGABYTE)
    binary = random.Random(1).randbytes(scale * MEGABYTE)
    for typical_input, count, step in [
        ("20 calls of 1 kB", 20 * scale, lambda session, n: call_tool(session, n, short)),
        ("1 MB of JSON in a call", 1, lambda session, n: call_tool(session, n, long)),
        ("1 MB of binary in a call", 1, lambda session, n: call_tool(session, n, binary)),
        ("10 worker calls", 10 * scale, lambda session, n: call_worker(session, service.worker)),
        (
            "20 denials",
            20 * scale,
            lambda session, n: session.record(DENIED, 6, [ENDPOINT[0], n], 1),
        ),
    ]:
        service.set_recorded_step(step, count)
        yield from service.measure_request_and_views(typical_input)


def measure_transfers(service: Service, directory: Path, scale: int) -> Iterator[Cost]:
    body, upload = make_chat(scale * MEGABYTE), directory / "upload"
    upload.write_bytes(body)
    service.set_responder(lambda session: session.reply(b"."))
    for option, value in [("-T", upload), ("--json", f"@{upload}"), ("-F", f"file=@{upload}")]:
        yield f"request {option}", "1 MB sent", service.measure_request(option, value)
    yield (
        "request --data-urlencode",
        "1 MB sent",
        service.measure_request("--data-urlencode", f"@{upload}"),
    )
    yield "serve", "1 MB sent", service.measure_serve(directory / "served", body=body)
    for typical_input, respond in [
        ("1 MB received", lambda session: session.reply(body)),
        ("500 tokens received", lambda session: stream_tokens(session, 500 * scale)),
    ]:
        service.set_responder(respond)
        yield "request", typical_input, service.measure_request()
        yield "serve", typical_input, service.measure_serve(directory / "served")


def measure_saved_reports(service: Service, directory: Path, scale: int) -> Iterator[Cost]:
    service.set_recorded_step(lambda session, n: call_tool(session, n, make_chat(4000)), 5)
    service.measure_request()
    directory.mkdir()
    for number in range(100 * scale):
        os.link(service.report, directory / f"99990101T000000.{number:06}Z-00000000.json")
    yield "report list", "100 reports", service.measure_command("report", "list", directory)
    yield (
        "report list --json",
        "100 reports",
        service.measure_command("report", "list", "--json", directory),
    )
    yield "serve", "100 reports kept", service.measure_serve(directory, "--keep", str(100 * scale))


def measure_device(directory: Path, scale: int) -> Iterator[Cost]:
    with Service(directory / "usual") as service:
        yield from measure_records(service, scale)
        yield from measure_transfers(service, directory, scale)
        yield from measure_saved_reports(service, directory / "reports", scale)
    with Service(directory / "tools", tools=10 * scale) as service:
        service.set_responder(lambda session: session.reply(b"."))
        yield from service.measure_request_and_views("10 tools and 10 rules")
    with Service(directory / "nodes", proxies=3 * scale) as service:
        service.set_responder(lambda session: session.reply(b"."))
        yield "request", "3 advertised nodes", service.measure_request()
        yield (
            "request --candidates 8",
            "3 advertised nodes",
            service.measure_request("--candidates", "8"),
        )
        tls = service.start_tls_proxy()
        yield "request, over TLS", "3 advertised nodes", service.measure_request(*tls)
        yield (
            "serve, over TLS",
            "3 advertised nodes",
            service.measure_serve(directory / "served", *tls),
        )


def measure_policies(directory: Path, scale: int) -> Iterator[Cost]:
    path = directory / "policy.yaml"
    path.write_text(to_yaml(make_policy(10 * scale)))
    for name, arguments in [
        ("check", []),
        ("check --json", []),
        ("check --canonical", []),
        ("explain", ["--app", "assistant", "--method", "POST", "https://9.test/v1/q"]),
    ]:
        command = make_command("relgatectl", "policy", *name.split(), path, *arguments)
        yield f"policy {name}", "10 tools and 10 rules", measure_cpu_time(command)


def measure_witness(log: tlog.Log, directory: Path) -> float:
    """Return the total CPU time of a witness that cosigns ten checkpoints."""
    witness = tlog.Witness(directory)
    log.init("--witness", f"{witness.vkey} {witness.url}")
    command = [tlog.PROGRAM, "witness", *witness.identity, "--log", log.vkey]
    command += ["--state", witness.state, "--listen", f"127.0.0.1:{witness.port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            host.wait_for(lambda: network.is_listening(witness.port), "the witness to listen")
            for _ in range(10):
                log.append_releases()
            return stop_and_get_cpu_time(process)
        finally:
            process.kill()


def measure_logs(directory: Path, scale: int) -> Iterator[Cost]:
    def measure(*arguments: Any, **options: Any) -> float:
        return measure_cpu_time([tlog.PROGRAM, *arguments], **options)

    with attested.Operator(directory) as operator:
        log, node, label = operator.log, operator.create_node(), "1,000 entries"
        names = log.append_releases(1000 * scale)
        own, trusted = (
            ("--key", log.key, log.directory),
            ("--trust", operator.trust_file, log.directory),
        )
        boot_log = "--artifact", operator.save_file(node.attest().event_log)
        yield "log init", label, measure("init", "--origin", log.origin, *own)
        yield "log list", label, measure("list", *trusted)
        url = operator.enter_context(tlog.run_nginx(log.directory, directory / "nginx"))
        yield ("log list URL", label, measure("list", "--trust", operator.trust_file, url))
        yield "log list --json", label, measure("list", "--json", *trusted)
        yield "log prove", label, measure("prove", *trusted, names[0])
        yield ("log verify", label, measure("verify", *boot_log, *trusted, node.firmware))
        state = "--state", directory / "monitor"
        yield ("log monitor, at first", label, measure("monitor", *state, *trusted, runs=1))
        log.append_releases()
        yield ("log monitor, one more", label, measure("monitor", *state, *trusted, runs=1))
        yield ("log publish, one", label, measure("publish", *own, tlog.make_release_name(0)))
        yield "log renew, one", label, measure("renew", *own, names[0])
        batch = random.Random(1).sample(names, 100 * scale)
        yield "log renew", "100 of 1,000 entries", measure("renew", *own, *batch, runs=1)
        batch = [tlog.make_release_name(number) for number in range(100 * scale)]
        yield ("log publish", "100 to 1,000 entries", measure("publish", *own, *batch, runs=1))
        yield "log witness", label, measure_witness(log, directory / "witness")


def collect_costs(group: Callable[[Path, int], Iterator[Cost]], scale: int) -> list[Cost]:
    with tempfile.TemporaryDirectory(prefix="relgate-bench-") as directory:
        return list(group(Path(directory), scale))


def measure_growth(factor: int = 10) -> Iterator[Growth]:
    network.isolate()
    for group in (measure_device, measure_policies, measure_logs):
        for typical, scaled in zip(
            collect_costs(group, 1), collect_costs(group, factor), strict=True
        ):
            yield Growth(*typical, scaled[-1])


if __name__ == "__main__":
    main(measure_growth)

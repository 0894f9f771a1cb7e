# SPDX-License-Identifier: Apache-2.0
"""What an operator can read of a node image while an app tries to leak a request."""

import socket

import pytest

from harness import fleet as fleets
from harness import host, images
from harness.fake_gateway import FakeGateway
from harness.node import TIMEOUT_SECONDS

pytestmark = pytest.mark.slow

PROBE = "http://llm/cgi-bin/run"
METRICS_PORT = 9464
# At most 15 bytes, the size of a process name.
SENTINEL = "sentinel-7f3a9c"
SET_PROCESS_NAME = f"printf {SENTINEL} >/proc/$$/comm"
ERST_SIZE = 0x10000
# The kernel prints everything until the seal, and an NMI makes it panic.
KERNEL_OPTIONS = "ignore_loglevel print-fatal-signals=1 unknown_nmi_panic"


def build_image(fleet):
    app = {"command": fleets.SERVER, "limits": {"memory": "32M"}}
    policy = fleet.make_policy("worker", apps={"llm": app}, metrics=METRICS_PORT)
    image = fleet.build_worker(
        "probe", "--append", KERNEL_OPTIONS, app=images.GUEST_FILES / "probe", policy=policy
    )
    fleet.operator_setup.publish(image.release)
    return image


def test_sealed_node_request_data_reaches_no_operator_output(no_guest):
    with fleets.start(host.BUILD / "e2e/sealed-outputs") as fleet:
        erst_path, monitor_path = fleet.directory / "erst", fleet.directory / "monitor"
        storage = f"memory-backend-file,id=erst,mem-path={erst_path},size={ERST_SIZE},share=on"
        hardware = ["-object", storage, "-device", "acpi-erst,memdev=erst"]
        hardware += ["-monitor", f"unix:{monitor_path},server=on,wait=off"]
        node = fleet.add_node("node")
        node.boot(build_image(fleet).disk, *hardware)
        fleet.publish_firmware(node)
        fleet.wait_for_proofs(node)

        with FakeGateway(fleet, node) as fake_gateway:

            def run_script(script):
                result = fake_gateway.request(PROBE, script.encode())
                return result.body.decode() + result.text

            # Control: each response shows that the sentinel arrived, or that the event occurred.
            name = run_script(f"{SET_PROCESS_NAME}; read name </proc/$$/comm; echo name=$name")
            assert f"name={SENTINEL}" in name
            crash = run_script(f"sh -c '{SET_PROCESS_NAME}; kill -SEGV $$'; echo status=$?")
            assert "status=139" in crash
            exhaust = (
                f"{SET_PROCESS_NAME}; text=x; for i in $(busybox seq 30); do text=$text$text; done"
            )
            oom = run_script(f"sh -c '{exhaust}'; echo status=$?")
            assert "memory limit" in oom, oom
            outputs = "/dev/console /dev/kmsg /dev/tty0 /dev/ttyS0 /proc/1/fd/1 /proc/$PPID/fd/2"
            run_script(f"for path in {outputs}; do echo {SENTINEL} >$path; done")
        status, metrics = node.http_get("/metrics", METRICS_PORT)

        # A panic would print the log's unprinted messages, and copy its end to ERST.
        erst_before_panic = erst_path.read_bytes()
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.connect(str(monitor_path))
            monitor.sendall(b"nmi\n")
            node.qemu.wait(TIMEOUT_SECONDS)
        console, capture = node.console_output, node.pcap.read_bytes()

        # Control: each output was being recorded.
        assert "Registered erst as persistent store backend" in console
        assert "init: sealed" in console and "has the address" in console
        assert status == 200 and b"relgate_requests_total 4" in metrics
        assert b"relgate_requests_total" in capture and b"POST /v1/request" in capture

        leaks = {
            "console": SENTINEL in console,
            "panic message": "Kernel panic" in console,
            "metrics": SENTINEL.encode() in metrics,
            "capture": SENTINEL.encode() in capture,
            "pstore": erst_path.read_bytes() != erst_before_panic,
        }
        assert [name for name, is_exposed in leaks.items() if is_exposed] == []

# SPDX-License-Identifier: Apache-2.0
"""Options and fixtures of all end-to-end tests.

pytest itself runs in the private network namespace, so mocks are threads of this process.
"""

import contextlib
import os
import shutil
import subprocess
import uuid

import pytest

from harness import guest as guests
from harness import host, mocks, network
from harness.machine import Machine


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")
    parser.addoption("--kernel", choices=host.KERNELS, help="use only this kernel for guests")
    parser.addoption("--no-build", action="store_true", help="use build/ as it is")


def pytest_generate_tests(metafunc):
    if "guest" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("kernels")
        kernels = marker.args if marker else host.KERNELS[-1:]
        if selected_kernel := metafunc.config.getoption("kernel"):
            kernels = [selected_kernel]
        metafunc.parametrize("guest", kernels, indirect=True)


def get_required_machine(item):
    """Return the Machine that the test item needs, or None if it uses no guest."""
    if "guest" not in item.fixturenames:
        return None
    marker = item.get_closest_marker("machine")
    return Machine(kernel=item.callspec.params["guest"], **(marker.kwargs if marker else {}))


def pytest_itemcollected(item):
    if item.path.parent.name == "cli":
        item.add_marker("cli")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    # Tests that can share a boot run together.
    items.sort(key=lambda item: repr(get_required_machine(item)))


def call_once(function):
    """Call function once per pytest run, however many xdist workers the run has."""
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID") or uuid.uuid4().hex
    stamp = host.BUILD / "e2e/prepared" / function.__name__
    with host.lock_file(stamp.with_suffix(".lock")):
        if not stamp.exists() or stamp.read_text() != run:
            function()
            stamp.write_text(run)


@pytest.fixture(scope="session", autouse=True)
def private_network(request):
    """Download and build what the selected tests need, then enter the private network."""
    machines = {get_required_machine(item) for item in request.session.items} - {None}
    for machine in machines | {Machine()}:
        machine.prepare(build=not request.config.getoption("no_build"))
    needs = [mark for item in request.session.items for mark in item.iter_markers("needs")]
    if packages := {name for mark in needs for name in mark.args}:
        subprocess.run([host.ROOT / "tools/packaging/install-packages", *packages], check=True)
    for name in {name for mark in needs for name in mark.kwargs.get("fetch", ())}:
        host.fetch_cached(name)
    if not request.config.getoption("no_build"):
        host.run_make("e2e-programs")
        for prepare in {mark.kwargs.get("prepare") for mark in needs} - {None}:
            call_once(prepare)
    network.isolate()
    os.environ["PATH"] = f"{host.COMMANDS}:{os.environ['PATH']}"


class GuestCache:
    """Keeps one guest running until a test needs another Machine or sets needs_reboot."""

    def __init__(self):
        self.stack = contextlib.ExitStack()
        self.guest = None
        self.boot_count = 0
        self.directory = host.BUILD / "e2e/guests" / os.environ.get("PYTEST_XDIST_WORKER", "")

    def get(self, machine):
        if not self.guest or self.guest.needs_reboot or self.guest.machine != machine:
            self.clear()
            self.boot_count += 1
            directory = self.directory / str(self.boot_count)
            shutil.rmtree(directory, ignore_errors=True)
            self.guest = self.stack.enter_context(guests.start(machine, directory))
        return self.guest

    def clear(self):
        self.guest = None
        self.stack.close()


@pytest.fixture(scope="session")
def guest_cache(private_network):
    guest_cache = GuestCache()
    yield guest_cache
    guest_cache.clear()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """A failed test may leave its guest in any state, so the next test gets a new guest."""
    report = (yield).get_result()
    if report.failed and (guest := getattr(item, "funcargs", {}).get("guest")):
        report.sections.append(("guest", f"console: {guest.console}\ncapture: {guest.pcap}"))
        guest.needs_reboot = True


@pytest.fixture
def guest(request, guest_cache):
    """A guest with relgate down. Set guest.needs_reboot to give the next test a new one."""
    guest = guest_cache.get(get_required_machine(request.node))
    guest.reset_capture()
    yield guest
    stderr = guest.read_stderr() if host.SANITIZED else ""
    if not guest.needs_reboot:
        guest.reset()
    host.assert_no_sanitizer_report(stderr)
    if fault := guests.KERNEL_FAULT_PATTERN.search(log := guest.read_kernel_log()):
        guest.needs_reboot = True
        pytest.fail(f"the guest's kernel logged a fault:\n{log[fault.start() :][:6000]}")
    # The seal silences the console and sets needs_reboot, so check the taint flags instead.
    if guest.needs_reboot and (taint := guest.read_fault_taint()):
        pytest.fail(f"the guest's kernel has had a fault: kernel.tainted includes {taint:#x}")


@pytest.fixture(scope="module")
def no_guest(guest_cache):
    """Stop the shared guest, to free 192.0.2.2 and memory for tests that boot their own."""
    guest_cache.clear()


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """A certificate authority for mock tools."""
    return mocks.Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def dns():
    """A name server on port 53 that resolves names under .test to 192.0.2.1."""
    with mocks.Dns() as server:
        yield server


@pytest.fixture
def serve():
    """serve(port=0, handler=mocks.echo, tls=None) starts a mocks.Tool until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(mocks.Tool(*args, **options))

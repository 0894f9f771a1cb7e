# SPDX-License-Identifier: Apache-2.0
"""Installing on a new Debian 12 machine, by the manual's own commands."""

import contextlib
import re
import subprocess

import pytest

from harness import debian, host, manual, mocks, network, pcap
from harness.manual import find_block, run_commands

DHCP_PORT = 67
COMMANDS = "relgate relgatectl relgate-audit relgate-gateway relgate-image relgate-log".split()
CONNECT_DIRECTLY = (
    f"""python3 -c 'import socket; socket.create_connection(("{network.OUTSIDE}", 443), 60)'"""
)
FIND_RELGATE_FILES = """
    find / -xdev -path /srv -prune -o -iname '*relgate*' -print
    find /run /sys/module /sys/fs -maxdepth 2 -iname '*relgate*'
    grep -rsil relgate /etc /lib/modules/*/modules.dep /var/lib/dpkg/status || true
"""


@pytest.fixture(scope="module")
def staging_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("staged")
    host.run_make(
        "install",
        f"DESTDIR={directory}",
        "PREFIX=/opt/x",
        "KERNELRELEASE=6.12",
        f"KDIR={host.fetch_cached('6.12')}/build",
    )
    return directory


def test_install_make_honours_destdir_and_prefix(staging_directory):
    files = {
        str(path.relative_to(staging_directory))
        for path in staging_directory.rglob("*")
        if path.is_file()
    }
    assert {name for name in files if not name.startswith("opt/x/")} == {
        "lib/modules/6.12/extra/relgate.ko"
    }
    for command in COMMANDS:
        assert {
            f"opt/x/bin/{command}",
            f"opt/x/share/bash-completion/completions/{command}",
        } <= files
        assert list(staging_directory.glob(f"opt/x/share/man/man?/{command}.?"))
    unit = (staging_directory / "opt/x/lib/systemd/system/relgate.service").read_text()
    assert "\nExecStart=/opt/x/bin/relgatectl up" in unit


def test_install_programs_are_hardened(staging_directory):
    programs = [
        *staging_directory.glob("opt/x/bin/*"),
        *staging_directory.glob("opt/x/libexec/relgate/*"),
    ]
    assert len(programs) > len(COMMANDS)
    for program in programs:
        elf_headers = subprocess.check_output(["readelf", "-Wlds", program], text=True)
        for pattern in (
            "NOW PIE",
            "GNU_RELRO",
            "GNU_STACK .* RW ",
            "__stack_chk_fail",
            r"printf_chk",
        ):
            assert re.search(pattern, elf_headers), f"{program.name} lacks {pattern}"


@pytest.mark.slow
def test_install_kbuild_alone_builds_module(tmp_path):
    subprocess.run(["git", "clone", "--quiet", host.ROOT, tmp_path], check=True)
    subprocess.run(
        ["make", "-s", "-C", host.fetch_cached("6.1") / "build", f"M={tmp_path}"], check=True
    )
    version = subprocess.check_output(["modinfo", "-F", "vermagic", tmp_path / "relgate.ko"])
    assert version.startswith(b"6.1.")
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path)


@pytest.fixture
def boot_debian(no_guest, dns, serve, authority, tmp_path):
    """Yield a function that boots a Debian disk, with DHCP and the quick start's tool running."""

    def boot(name):
        guest = stack.enter_context(debian.start(name, host.BUILD / "e2e/installed" / name))
        guest.write("/usr/local/share/ca-certificates/mock-ca.crt", authority.pem)
        guest.run("cat /usr/local/share/ca-certificates/* >>/etc/ssl/certs/ca-certificates.crt")
        guest.run("/lib/systemd/systemd-networkd-wait-online --ipv4")
        return guest, serve(443, tls=authority.make_tls_context("api.search.test"))

    with mocks.run_dhcp_server(tmp_path), contextlib.ExitStack() as stack:
        yield boot


def check_quick_start(guest, tool):
    guest.run(CONNECT_DIRECTLY)
    guest.write("/srv/work/policy.yaml", find_block("README", "role: proxy").text)
    guest.write("/srv/work/agent.py", manual.AGENT)
    output = run_commands(guest, find_block("README", "relgatectl up").text)
    assert [call.body for call in tool.calls] == [b"high tide"]
    assert re.search(r"^Report +complete", output, re.M), output
    assert "search: POST https://api.search.test/v1/q -> 200" in output
    assert "refused" in guest.run(CONNECT_DIRECTLY, check=False).stderr
    guest.run("; ".join(f"{command} --version" for command in COMMANDS))


def check_enforcement_after_reboot(guest, tool):
    run_commands(
        guest, find_block("operating", "systemctl enable").substitute({"draft.yaml": "policy.yaml"})
    )
    before = guest.run("relgatectl status --json").json()
    boot_id = guest.read("/proc/sys/kernel/random/boot_id")
    guest.reset_capture()
    guest.reboot()
    assert guest.read("/proc/sys/kernel/random/boot_id") != boot_id
    guest.run("/lib/systemd/systemd-networkd-wait-online --ipv4")

    after = guest.run("relgatectl status --json").json()
    assert (after["state"], after["policyDigest"]) == ("enforce", before["policyDigest"])
    assert "refused" in guest.run(CONNECT_DIRECTLY, check=False).stderr
    assert {packet.port for packet in pcap.filter_egress(guest.read_capture())} == {DHCP_PORT}
    run_commands(guest, "relgate-audit; relgatectl run -- python3 agent.py")
    assert len(tool.calls) == 2


@pytest.mark.slow
@pytest.mark.needs(*debian.TOOLS, prepare=debian.make_packages_disk)
def test_install_packages_enforce_and_purge_cleanly(boot_debian):
    guest, tool = boot_debian("packages")
    assert not guest.run(FIND_RELGATE_FILES).stdout
    install = find_block("installing", "apt install").text
    run_commands(guest, f"apt-get update; yes | {install}", debian.CHECKOUT)
    assert "/updates/dkms/" in guest.run("modinfo -n relgate").stdout
    assert guest.run("modinfo -F signer relgate").stdout.startswith("DKMS")
    assert guest.read("/var/lib/dkms/mok.pub")

    assert not guest.run("relgatectl status --json").json()["moduleLoaded"]
    assert not re.search("bpf|relgate", guest.run("dpkg-query -Wf '${Depends}' relgate").stdout)
    log = "relgate-log init --key /tmp/key --origin log.test /tmp/log"
    guest.run(f"setpriv --reuid=nobody --regid=nogroup --clear-groups {log}")

    check_quick_start(guest, tool)
    check_enforcement_after_reboot(guest, tool)

    callout = guest.run("relgatectl status --json").json()["agent"]["callout"]
    uid = re.search(rb"Uid:\t(\d+)", guest.read(f"/proc/{callout}/status"))[1]
    assert guest.run(["id", "-un", uid.decode()]).stdout == "_relgate-callout\n"

    guest.write("/etc/relgate/secrets/key", "sesame", 0o600)
    run_commands(guest, "apt-get purge --yes relgate relgate-node relgate-dkms")
    guest.run(CONNECT_DIRECTLY)
    # Ignore the shadow tools' backup files, such as /etc/passwd-.
    assert not re.sub(r"/etc/\w+-\n", "", guest.run(FIND_RELGATE_FILES).stdout)


@pytest.mark.slow
@pytest.mark.needs(*debian.TOOLS, prepare=debian.make_source_disk)
def test_install_from_source_enforces(boot_debian, tmp_path):
    guest, tool = boot_debian("source")
    run_commands(guest, find_block("installing", "make install").text, debian.CHECKOUT)

    signer = ["-subj", "/CN=enrolled", "-keyout", "/dev/stdout", "-out", "/dev/stdout"]
    key_and_certificate = subprocess.check_output(
        ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa", *signer]
    )
    path = guest.write("/srv/signer.pem", key_and_certificate)
    run_commands(
        guest, find_block("installing", "sign-file").substitute({"KEY": path, "CERTIFICATE": path})
    )
    assert guest.run("modinfo -F signer relgate").stdout == "enrolled\n"

    check_quick_start(guest, tool)
    check_enforcement_after_reboot(guest, tool)

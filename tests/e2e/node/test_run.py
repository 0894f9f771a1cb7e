# SPDX-License-Identifier: Apache-2.0
"""relgatectl run, and its sandbox, which is the same as every app's."""

import json
import signal

import pytest

from harness.host import wait_for

POLICY = """
    role: proxy
    tools: {search: {url: "http://search.test/", addresses: [192.0.2.1]}}
    resolvers: [192.0.2.1]
"""
RUN = ["relgatectl", "run", "--"]


@pytest.mark.kernels("6.1", "6.12")
def test_run_https_call_without_tpm_is_recorded(guest, dns, serve, authority):
    tool = serve(443, tls=authority.make_tls_context("api.search.test"))
    guest.write("/tmp/ca.pem", authority.pem)
    guest.start_relgate("""
        role: proxy
        tools:
          search: {url: "https://api.search.test/v1/", addresses: [192.0.2.1], ca: /tmp/ca.pem}
        resolvers: [192.0.2.1]
    """)
    result, report = guest.run_request("""
        curl -sS -d 'q=tides' https://api.search.test/v1/q
        ! curl -s --noproxy '*' http://192.0.2.1:9/
    """)
    assert json.loads(result.stdout)["body"] == "q=tides"
    assert [call.body for call in tool.calls] == [b"q=tides"]
    assert (report["complete"], report["attested"]) == (True, False)
    [call] = report["outboundCalls"]
    assert (call["url"], call["body"]) == ("https://api.search.test/v1/q", "q=tides")
    assert [(d["address"], d["port"]) for d in report["denied"]] == [("192.0.2.1", 9)]


def test_run_command_keeps_stdio_environment_and_exit_status(guest):
    guest.start_relgate(POLICY)
    guest.write("/tmp/work/input", "from the directory\n")
    result = guest.run(
        """
        cd /tmp/work
        echo piped | WORD='a b' relgatectl run -- sh -c \
            'cat - input; echo "$WORD" "$0" >/dev/stdout; echo oops >&2; exit 7' '' | cat
        for command in 'exit 7' 'kill -TERM $$' 'exec no-such-program'; do
            relgatectl run sh -c "$command" 2>/dev/null || echo $?
        done
        relgatectl run no-such-program || echo $?
        relgatectl run true <&- >&-
        echo 'exec grep "^Sig[BI]" /proc/self/status' >bare && chmod 755 bare
        relgatectl run ./bare | cut -f2 | uniq
        relgatectl run ./input 2>/dev/null || echo $?
        """
    )
    assert (
        result.stdout
        == "piped\nfrom the directory\na b \n7\n143\n127\n127\n" + "0" * 16 + "\n126\n"
    )
    assert result.stderr.startswith("oops\n") and "cannot run no-such-program" in result.stderr

    job = guest.start([*RUN, "sh", "-c", "trap 'exit 9' INT; echo ready; sleep 100"])
    wait_for(job.read_output, "the command to start")
    job.kill(signal.SIGINT)
    assert job.wait(check=False).returncode == 9


def test_run_unmet_precondition_reports_error_and_runs_nothing(guest):
    without_agent = guest.run([*RUN, "echo", "ran"], check=False)
    assert (without_agent.returncode, without_agent.stdout) == (
        1,
        "",
    ) and "relgatectl up" in without_agent.stderr
    guest.start_relgate(POLICY)
    bad_report_path = guest.run("relgatectl run --report /tmp/no/r.json echo ran", check=False)
    assert (bad_report_path.returncode, bad_report_path.stdout) == (
        2,
        "",
    ) and "/tmp/no/r.json" in bad_report_path.stderr
    unprivileged = guest.run("setpriv --reuid=1000 relgatectl run echo ran", check=False)
    assert (unprivileged.returncode, unprivileged.stdout) == (
        1,
        "",
    ) and "root" in unprivileged.stderr


@pytest.mark.kernels("6.1", "6.12")
def test_sandbox_state_is_private_and_discarded(guest):
    guest.start_relgate(POLICY)
    guest.run("mkdir -m 777 -p /srv/open; echo x >/tmp/outside; echo x >/run/outside")
    inspect_script = """
        echo uid $(id -u)
        echo devices $(ls /sys/class/net)
        echo scratch $(ls -A /tmp /dev/shm | grep -v :) $(ls /run)
        echo processes $(cat /proc/[0-9]*/comm | sort -u | grep -vx -e cat -e sort -e grep)
        echo secret >/tmp/mine && cmp /var/tmp/mine /dev/shm/mine && cmp ~/mine /tmp/mine &&
            echo wrote scratch
        echo secret >/srv/open/leak || echo refused root
        unshare -U true || echo refused namespace
        sh -c 'kill -PIPE $$' || echo pipe $?
        ulimit -c 0 && awk '/core/ { print "core limit", $5, $6 }' /proc/self/limits
        grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status | tr -d '\\t'
    """
    first = guest.start(
        ["sh", "-c", 'cd /; exec "$@"', "", *RUN, "sh", "-c", inspect_script + "sleep 100"]
    )
    wait_for(lambda: "Seccomp" in first.read_output(), "the first sandbox")
    second = guest.run(["sh", "-c", 'cd /; exec "$@"', "", *RUN, "sh", "-c", inspect_script])

    uids = []
    for output in first.read_output(), second.stdout:
        uid, *rest = output.splitlines()
        uids.append(int(uid.split()[1]))
        assert rest == [
            *("devices lo", "scratch relgate", "processes sh"),
            *("wrote scratch", "refused root", "refused namespace", "pipe 141", "core limit 1 1"),
            *("CapEff:0000000000000000", "NoNewPrivs:1", "Seccomp:2"),
        ]
    assert uids[0] != uids[1] and min(uids) > 65535
    guest.run("! ls /tmp/mine /srv/open/leak 2>/dev/null | grep .")


def test_run_end_of_request_or_client_kills_children(guest):
    guest.start_relgate(POLICY)

    def list_sleep_processes():
        return guest.run("grep -lx sleep /proc/[0-9]*/comm || true").stdout

    guest.run([*RUN, "sh", "-c", "setsid sleep 100 & until pidof sleep; do :; done"])
    assert not list_sleep_processes()
    job = guest.start([*RUN, "sleep", "100"])
    wait_for(list_sleep_processes, "the command to start")
    job.kill()
    wait_for(lambda: not list_sleep_processes(), "the command to end")
    list_namespaces = "ls -l /proc/[0-9]*/fd 2>/dev/null | grep -o 'net:.*' | sort -u"
    initial_namespace = guest.run("readlink /proc/self/ns/net").stdout
    wait_for(
        lambda: guest.run(list_namespaces).stdout == initial_namespace,
        "the network namespaces to be released",
        60,
    )

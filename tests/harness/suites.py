# SPDX-License-Identifier: Apache-2.0
"""Install what is missing, build, and run the tests. Nothing is loaded into the host's kernel.

suites:
  lint       make lint
  unit       tests/unit, with cmocka
  sanitize   tests/unit, tests/fuzz/inputs, tests/e2e/cli and some guest tests, with ASan and UBSan
  kselftest  tests/kselftest, in a guest for each kernel
  e2e        tests/e2e, with pytest

When sanitize and e2e both run, without --all or -k, e2e omits the cli tests that sanitize runs.
Logs are kept in build/test/. Tests of external vectors are skipped unless RELGATE_VECTORS is set.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from . import host
from .results import TestResults

LOGS = host.BUILD / "test"
SANITIZE_CFLAGS = "-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all"
MAKE = ["make", "--no-print-directory", "--keep-going", "--output-sync", f"-j{os.cpu_count()}"]
TIMED_OUT = 124
# pytest marker expressions. The markers are listed in tests/pytest.ini.
SANITIZED_TESTS = "(cli or sanitized) and not unsanitized"
ALL_BUT_SANITIZED_CLI_TESTS = "not cli or unsanitized"


def run_logged(
    name: str, command: Sequence[str | Path], timeout_seconds: int, live: bool = False
) -> tuple[int, str]:
    """Run command with its output in LOGS, and also on stdout if live; return status and output."""
    bounded_command = ["timeout", "--foreground", "--kill-after=10", str(timeout_seconds), *command]
    path = LOGS / f"{name.replace('/', '-')}.log"
    # A file, not a pipe, which a leftover child process could hold open indefinitely.
    with path.open("wb") as log, path.open("rb") as follower:
        process = subprocess.Popen(
            bounded_command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        while live:
            live = process.poll() is None
            sys.stdout.buffer.write(follower.read())
            sys.stdout.flush()
            time.sleep(0.2)
        status = process.wait()
    note = f"stopped after {timeout_seconds} s\n" if status == TIMED_OUT else ""
    return status, path.read_text(errors="replace") + note


def print_results(name: str, results: TestResults, output: str) -> TestResults:
    """Print and return results, after the last 200 lines of output if anything failed."""
    if results.failures:
        print(*output.splitlines()[-200:], sep="\n")
    print(f"  {name}: {results}")
    return results


def run_make(name: str, *arguments: str) -> TestResults:
    """Run make. The results count a failed build, but not a successful one."""
    status, output = run_logged(name, [*MAKE, "-s", *arguments], 3600)
    if not status:
        return TestResults()
    return print_results(name, TestResults(failures=[f"{name}: make failed"]), output)


def run_lint(options: argparse.Namespace) -> TestResults:
    results = run_make("lint", "lint")
    return results if results.failures else TestResults(passed=1)


def run_tap_program(name: str, command: Sequence[str | Path]) -> TestResults:
    status, output = run_logged(name, command, 600)
    return print_results(name, TestResults.from_tap(name, status, output), output)


def run_cmocka(suite: str, build: str, *make_variables: str) -> TestResults:
    """Build the unit tests in the directory build, and run each."""
    total = run_make(f"{suite}/build", f"B={build}", *make_variables, "unit-tests")
    for source in [] if total.failures else sorted(Path("tests/unit").rglob("*_test.c")):
        command = ["env", "CMOCKA_MESSAGE_OUTPUT=TAP", Path(build, source.with_suffix(""))]
        name = source.relative_to("tests/unit").with_suffix("")
        total += run_tap_program(f"{suite}/{name}", command)
    return total


def run_unit(options: argparse.Namespace) -> TestResults:
    return run_cmocka("unit", "build")


def run_pytest(name: str, *arguments: str, environment: Sequence[str] = ()) -> TestResults:
    junit_path = LOGS / f"{name}.xml"
    command = ["env", *environment, sys.executable, "-m", "pytest", "-q"]
    command += [f"--junitxml={junit_path}", "--durations=25"]
    # Each xdist worker has its own network namespace and guest.
    command += ["--numprocesses", str(min(os.cpu_count() or 1, 4)), "--dist", "loadfile"]
    status, _ = run_logged(name, [*command, *arguments], 7200, live=True)
    return TestResults.from_junit(name, status, junit_path)


def run_sanitized_e2e(build: str) -> TestResults:
    """Run SANITIZED_TESTS with the programs in build.

    Sanitizer reports go to files, so that one from a server fails the run even if its test passed.
    """
    report_prefix = LOGS / "sanitizer"
    environment = [f"{name}_OPTIONS=log_path={report_prefix}" for name in ("ASAN", "UBSAN")]
    environment += [f"RELGATE_COMMANDS={build}/bin"]
    total = run_pytest("commands", "tests/e2e", "-m", SANITIZED_TESTS, environment=environment)
    for log in LOGS.glob(f"{report_prefix.name}.*"):
        total += print_results(
            log.name, TestResults(failures=[f"sanitize: {log.name}"]), log.read_text()
        )
    return total


def run_sanitize(options: argparse.Namespace) -> TestResults:
    build, flags = "build/sanitize", f"CFLAGS={SANITIZE_CFLAGS}"
    total = run_cmocka("sanitize", build, flags)
    total += (built := run_make("fuzz/build", f"B={build}", flags, "fuzz-replays"))
    for inputs in [] if built.failures else sorted(Path("tests/fuzz/inputs").iterdir()):
        replay = f"{build}/tests/fuzz/{inputs.name}.replay"
        total += run_tap_program(f"fuzz/{inputs.name}", [replay, *sorted(inputs.iterdir())])
    # init is linked statically, which a sanitizer's runtime cannot be.
    init = Path(build, "libexec/relgate/init")
    init.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(host.BUILD / init.relative_to(build), init)
    total += (built := run_make("commands/build", f"B={build}", flags, "-o", str(init), "programs"))
    if not built.failures:
        total += run_sanitized_e2e(build)
    return total


def run_kselftest_guest(kernel: str, programs: list[str]) -> TestResults:
    """Run programs in one boot, in name order. The one that seals must sort last."""
    output_directory = LOGS / f"kselftest-{kernel}"
    output_directory.mkdir()
    script = output_directory / "script"
    script.write_text(
        f"for name in {shlex.join(programs)}; do\n"
        f"  build/tests/kselftest/$name >/tmp/out 2>&1; echo $? >>/tmp/out\n"
        f"  cp /tmp/out {shlex.quote(str(output_directory))}/$name\n"
        "done\n"
        "! dmesg | grep -E -A40 'BUG:|WARNING:|Oops'\n"
    )
    vm = [
        "tests/vm",
        "--no-build",
        "--kernel",
        kernel,
        "--tpm",
        "--cpus",
        "2",
        "--share",
        output_directory,
    ]
    status, output = run_logged(output_directory.name, [*vm, script], 1000)
    total = TestResults()
    if status:
        total += print_results(
            output_directory.name,
            TestResults(failures=[f"{output_directory.name}: the guest failed"]),
            output,
        )
    for program in programs:
        name, log = f"kselftest/{kernel}/{program}", output_directory / program
        *lines, last = log.read_text(errors="replace").splitlines() if log.exists() else ["255"]
        output = "\n".join(lines)
        total += print_results(name, TestResults.from_tap(name, int(last), output), output)
    return total


def run_kselftest(options: argparse.Namespace) -> TestResults:
    kernels = [options.kernel] if options.kernel else host.KERNELS
    modules = [f"build/modules/{kernel}/relgate.ko" for kernel in kernels]
    total = run_make("kselftest/build", "kselftests", *modules)
    built = (host.BUILD / "tests/kselftest").glob("*")
    programs = sorted(path.name for path in built if path.is_file() and os.access(path, os.X_OK))
    for kernel in [] if total.failures else kernels:
        total += run_kselftest_guest(kernel, programs)
    return total


def run_e2e(options: argparse.Namespace) -> TestResults:
    arguments = ["--all"] if options.all else []
    arguments += ["--kernel", options.kernel] if options.kernel else []
    arguments += ["-k", options.k] if options.k else []
    if "sanitize" in options.suites and not options.all and not options.k:
        arguments += ["-m", ALL_BUT_SANITIZED_CLI_TESTS]
    return run_pytest("e2e", "tests/e2e", *arguments)


def run_debug_kernel(options: argparse.Namespace) -> TestResults:
    status, _ = run_logged("debug-kernel", ["tests/kselftest/debug-suite"], 4 * 3600, live=True)
    return (
        TestResults(failures=[f"debug-kernel: status {status}"])
        if status
        else TestResults(passed=1)
    )


Suite = Callable[[argparse.Namespace], TestResults]
SUITES: dict[str, Suite] = {
    "lint": run_lint,
    "unit": run_unit,
    "sanitize": run_sanitize,
    "kselftest": run_kselftest,
    "e2e": run_e2e,
}


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Suite]]:
    """Return the options, and the selected suites by name."""
    parser = argparse.ArgumentParser(
        "tests/run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="by default, all five")
    add("--all", action="store_true", help="include the slow end-to-end tests")
    add("--kernel", choices=host.KERNELS, help="boot only this kernel")
    add("-k", metavar="EXPRESSION", help="choose end-to-end tests by name, as pytest does")
    add("--debug-kernel", action="store_true",
        help="stress the module on a kernel with KASAN, lockdep and kmemleak")  # fmt: skip
    options = parser.parse_intermixed_args()
    for name in set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {name}; choose from {', '.join(SUITES)}")
    if not options.suites and not options.debug_kernel:
        options.suites = list(SUITES)
    suites = {name: SUITES[name] for name in options.suites}
    if options.debug_kernel:
        suites["debug_kernel"] = run_debug_kernel
    return options, suites


def prepare() -> TestResults:
    for step in ("tools/packaging/install-packages", "tools/packaging/fetch"):
        if subprocess.run([step], stdout=subprocess.DEVNULL).returncode:
            return TestResults(failures=[f"{step} failed"])
    return run_make("build", "all")


def main() -> int:
    options, suites = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    if vectors := os.environ.get("RELGATE_VECTORS"):
        os.environ["RELGATE_VECTORS"] = os.path.abspath(vectors)
    os.chdir(host.ROOT)
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)

    print("== build")
    total = prepare()
    for name, run_suite in [] if total.failures else suites.items():
        print(f"== {name}")
        start_time = time.monotonic()
        results = run_suite(options)
        if not results.passed and not results.failures:
            results.failures.append(f"{name}: ran no test")
        print(f"{name} took {time.monotonic() - start_time:.0f} s: {results}")
        total += results

    for failure in total.failures:
        print(f"FAILED {failure}")
    print(total)
    return 1 if total.failures else 0


if __name__ == "__main__":
    sys.exit(main())

# SPDX-License-Identifier: Apache-2.0
"""tools/demo: send one request through a fleet, and show the report of where it went."""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from . import commands, fleet, host, inference

DEFAULT_PROMPT, DEFAULT_MODEL_PROMPT = "When is high tide in Saint-Malo?", "What causes the tides?"
OUTPUT_DIRECTORY = host.BUILD / "demo"


class ProgressPrinter:
    """Prints a line for each step, the latest with a running clock, if stderr is a terminal."""

    def __init__(self) -> None:
        self.start_time, self.is_line_open = time.monotonic(), False
        self.is_terminal = sys.stderr.isatty()
        signal.signal(signal.SIGALRM, lambda *_: self._write("\r" + self._format_clock()))

    def _format_clock(self) -> str:
        return f"[{time.monotonic() - self.start_time:4.0f} s] "

    def _write(self, text: str) -> None:
        os.write(sys.stderr.fileno(), text.encode(errors="backslashreplace"))

    def print_step(self, step: str) -> None:
        self.close()
        if self.is_terminal:
            self._write(
                self._format_clock() + step[: (os.get_terminal_size(2).columns or 100) - 10]
            )
            self.is_line_open = True
            signal.setitimer(signal.ITIMER_REAL, 1, 1)

    def close(self) -> None:
        """End the current line. Call this before printing anything else."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        if self.is_line_open:
            self._write("\n")
        self.is_line_open = False


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/demo", add_help=False, allow_abbrev=False)
    parser.add_argument("--model", nargs="?", const="", metavar="FILE.gguf")
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM")
    parser.add_argument("prompt", nargs="*", metavar="QUESTION")
    options = parser.parse_intermixed_args()
    if options.llama_server and options.model is None:
        parser.error("--llama-server goes with --model")
    if options.model and not (options.model.endswith(".gguf") or os.path.isfile(options.model)):
        options.prompt.insert(0, options.model)
        options.model = ""
    return options


def prepare(options: argparse.Namespace, progress: ProgressPrinter) -> inference.Artifacts | None:
    """Fetch and build everything; return the model's artifacts if --model was given."""
    progress.print_step("Fetching and building what is missing")
    progress.close()
    artifacts = None
    if options.model is not None:
        weights = Path(options.model) if options.model else None
        artifacts = inference.find_artifacts(weights, options.llama_server)
    # run_make() sends make's stdout to sys.stderr. Errors go to fd 2, and stay visible.
    with open(os.devnull, "w") as null:
        with contextlib.redirect_stderr(sys.stderr if progress.is_terminal else null):
            fleet.prepare()
    return artifacts


def run_demo_request(
    prompt: bytes, artifacts: inference.Artifacts | None, progress: ProgressPrinter
) -> commands.RequestResult:
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    with fleet.start(OUTPUT_DIRECTORY) as nodes:
        if artifacts:
            inference.boot(nodes, artifacts, progress.print_step)
            progress.print_step("Asking the example agent, through relgate serve")
            result = inference.send_request(nodes, prompt)
        else:
            nodes.boot_demo_nodes(progress.print_step)
            progress.print_step("Asking")
            result = nodes.query_assistant(prompt)
        shutil.copy(nodes.directory / "report.json", OUTPUT_DIRECTORY)
        shutil.copy(nodes.operator_setup.trust_file, OUTPUT_DIRECTORY)
        progress.print_step("Powering off")
    return result


def format_path(path: Path) -> str:
    return shlex.quote(os.path.relpath(path.resolve()))


def print_result(result: commands.RequestResult) -> None:
    report, trust = (
        format_path(OUTPUT_DIRECTORY / "report.json"),
        format_path(OUTPUT_DIRECTORY / "trust.yaml"),
    )
    print(f"\n{result.body.decode(errors='backslashreplace').rstrip()}\n{result.text}")
    print("To check the report again, offline:")
    print(f"  {format_path(host.BUILD / 'bin/relgate')} report verify --trust {trust} {report}")


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(encoding="utf-8")
    options = parse_arguments()
    prompt = " ".join(options.prompt) or (
        DEFAULT_PROMPT if options.model is None else DEFAULT_MODEL_PROMPT
    )
    try:
        with contextlib.closing(ProgressPrinter()) as progress:
            artifacts = prepare(options, progress)
            with host.lock_file(OUTPUT_DIRECTORY.with_suffix(".lock")):
                result = run_demo_request(os.fsencode(prompt), artifacts, progress)
    except (host.HarnessError, OSError, subprocess.SubprocessError) as error:
        print(f"demo: {error}", file=sys.stderr)
        return 1
    print_result(result)
    return result.status


if __name__ == "__main__":
    sys.exit(main())

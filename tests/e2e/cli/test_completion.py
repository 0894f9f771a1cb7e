# SPDX-License-Identifier: Apache-2.0
"""Bash completion, which reads each command's --help."""

import subprocess

import pytest

from harness import host

pytestmark = pytest.mark.unsanitized

SCRIPT = """
    . "$0"
    COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
    _relgate "$1" "${COMP_WORDS[-1]}"
    echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("relgate ins", "inspect"),
        ("relgate inspect quote --a", "--ak --attest"),
        ("relgate-gateway --nod", "--node --nodes"),
        ("relgatectl policy e", "explain"),
        ("relgatectl up --obs", "--observe"),
        ("relgatectl up st", ""),
        ("relgatectl run -- curl --re", ""),
    ],
)
def test_completion_partial_word_lists_subcommands_and_options(line, expected):
    command = ["bash", "-c", SCRIPT, host.ROOT / "tools/packaging/completion.bash", *line.split()]
    assert subprocess.check_output(command, text=True).strip() == expected

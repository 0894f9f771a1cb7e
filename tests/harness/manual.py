# SPDX-License-Identifier: Apache-2.0
"""The code blocks of the README and the manual, so that tests run the documented commands."""

import dataclasses
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from .guest import Guest
from .host import ROOT
from .mocks import Call

MANUAL = ROOT / "Documentation"
# DKMS compiles the module under emulation.
TIMEOUT_SECONDS = 1800
# The agent.py that the manual assumes the reader has.
AGENT = """\
from urllib.request import urlopen
print(urlopen("https://api.search.test/v1/q", b"high tide").read().decode())
"""
BLOCK_PATTERNS = {
    ".md": re.compile(r"^```(?P<language>\w*)\n(?P<text>(?:.*\n)*?)```$", re.M),
    ".rst": re.compile(
        r"^(?P<margin> *)\.\. code-block:: (?P<language>\w+)\n"
        r"(?P<text>(?:\n|(?P=margin) .*\n)+)",
        re.M,
    ),
}


@dataclasses.dataclass(frozen=True)
class Block:
    """A code block, and the page and line at which it starts."""

    page: str  # such as "README" or "fleet"
    line: int
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page}:{self.line}"

    def substitute(self, replacements: dict[str, object]) -> str:
        """Return the text with each key of replacements (which must occur) replaced."""
        text = self.text
        for example, actual in replacements.items():
            assert example in text, f"{self} does not contain {example}"
            text = text.replace(example, str(actual))
        return text


def _parse_blocks(path: Path) -> Iterator[Block]:
    source = path.read_text(encoding="utf-8")
    for match in BLOCK_PATTERNS[path.suffix].finditer(source):
        line = source.count("\n", 0, match.start()) + 1
        text = textwrap.dedent(match["text"]).strip("\n") + "\n"
        yield Block(path.stem, line, match["language"], text)


def list_blocks(language: str | None = None) -> list[Block]:
    """Return every block of the README and the manual, or those in language."""
    pages = [ROOT / "README.md", *sorted(MANUAL.rglob("*.rst"))]
    matches = [block for page in pages for block in _parse_blocks(page)]
    return [block for block in matches if language in (None, block.language)]


def find_block(page: str, fragment: str) -> Block:
    """Return the only block of page that contains fragment."""
    matches = [
        candidate
        for candidate in list_blocks()
        if candidate.page == page and fragment in candidate.text
    ]
    assert len(matches) == 1, f"{page} has {len(matches)} blocks that contain {fragment}"
    return matches[0]


def run_commands(
    guest: Guest, commands: str, directory: object = "/srv/work", stdin: str = ""
) -> str:
    """Run commands under "bash -e" in directory of guest, and return their stdout."""
    script = f"mkdir -p {directory}; cd {directory}\n{commands}"
    return guest.run(["bash", "-ec", script], stdin=stdin, timeout=TIMEOUT_SECONDS).stdout


def handle_example_call(call: Call) -> None:
    """Mock the example agent's model, which calls both tools and repeats their results.

    GET requests are the calls to those tools.
    """
    if call.method == "GET":
        call.reply(b"noon" if "search" in call.get_header("Host") else b"fair")
        return
    results = [m["content"] for m in json.loads(call.body)["messages"] if m["role"] == "tool"]
    message = {"role": "assistant", "content": " and ".join(results)}
    if not results:
        message["tool_calls"] = [
            {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in [
                ("search", '{"q": "tides"}'),
                ("forecast", '{"location": "Brest"}'),
            ]
        ]
    body = json.dumps({"choices": [{"message": message}]}).encode()
    call.reply(body, headers={"Content-Type": "application/json"})

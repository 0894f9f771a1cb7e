# SPDX-License-Identifier: Apache-2.0
"""Sphinx's settings for the manual and the man pages."""

import re
from pathlib import Path

MANUAL_DIRECTORY = Path(__file__).parent


def describe_man_page(path: Path) -> tuple[str, str, str, list[str], int]:
    """man/NAME.SECTION.rst, whose title is "NAME - what it does", becomes NAME(SECTION)."""
    name, section = path.stem.rsplit(".", 1)
    title = re.search(rf"^{re.escape(name)} -+ (.+)$", path.read_text(), re.M)
    if not title:
        raise ValueError(f'{path}: the title must be "{name} - what it does"')
    return f"man/{path.stem}", name, title[1], [], int(section)


project = "relgate"
author = "The relgate authors"
html_show_copyright = False
highlight_language = "none"
# Smart quotes would turn an option's two hyphens into a dash.
smartquotes = False
man_pages = [describe_man_page(path) for path in sorted(MANUAL_DIRECTORY.glob("man/*.rst"))]
man_make_section_directory = True

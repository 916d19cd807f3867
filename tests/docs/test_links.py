"""The manual's links, read as GitHub renders them."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
PAGES = [
    README,
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]


@cache
def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """Yield the file and the anchor of each relative link and image."""
    for token in parse(page):
        for child in token.children or []:
            if child.type in ("link_open", "image"):
                url = urlsplit(child.attrGet("href") or child.attrGet("src"))
                if not url.scheme:
                    file = (page.parent / unquote(url.path)).resolve() if url.path else page
                    yield file, unquote(url.fragment)


def anchors(page):
    """Yield each heading's anchor. One that repeats an earlier one gets a number."""
    tokens, seen = parse(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading_that_exist(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    unreached, to_visit = set(PAGES) - {README}, [README]
    while to_visit:
        found = unreached & {file for file, _ in links(to_visit.pop())}
        unreached -= found
        to_visit += found
    assert unreached == set()

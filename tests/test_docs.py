"""The documentation's links lead to files and headings, and its reference names every flag and key."""

import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from app.server.config import ServerConfig
from warmtalk import Limits, Profile, Settings
from warmtalk.config.options import options_of
from warmtalk.config.weight_files import WeightFiles
from warmtalk.speech import Voice

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    inline = (child for token in parse(page) for child in token.children or ())
    return [link for token in inline if (link := token.attrGet("href") or token.attrGet("src"))]


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = (text.content for start, text in pairwise(parse(page)) if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_reference_has_the_flag_of_every_setting():
    page = (ROOT / "docs/reference/generate.md").read_text()
    documented = set(re.findall(r"--[\w-]+", page))
    assert {each.flag for each in options_of(Settings).values() if each.has_flag} <= documented


@pytest.mark.parametrize("section", [Profile, WeightFiles, Limits, ServerConfig, Voice])
def test_the_reference_has_every_key_of_the_profile(section):
    page = (ROOT / "docs/reference/server.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    assert set(options_of(section)) <= set(re.findall(r"\w+", first_cells))

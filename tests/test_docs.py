"""The manual's links resolve, its generated pages are up to date, and the messages that it quotes exist."""

import ast
import re
import runpy
import shlex
from collections import Counter
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt
from support import ROOT

import edge_rgbd
from edge_rgbd.cli import app
from edge_rgbd.cli.source_options import rewrite_ros_arguments

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings. A repeated heading gets a number."""
    titles = (
        "".join(part.content for part in text.children)
        for opening, text in zip(tokens(page), tokens(page)[1:], strict=False)
        if opening.type == "heading_open"
    )
    counts = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{number}" if number else name for name, count in counts.items() for number in range(count)}


def broken_links(page):
    parts = (part for token in tokens(page) for part in token.children or ())
    links = (urlsplit(link) for part in parts if (link := part.attrGet("href") or part.attrGet("src")))
    broken = []
    for link in (link for link in links if not link.scheme):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (link.fragment and unquote(link.fragment) not in anchors(target)):
            broken.append(link.geturl())
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_anchor_is_noticed(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# What `--x` does\n[a](#what---x-does) [b](a.md#what) ![c](c.png) [d](https://example.org) `[e](e.md)`"
    )
    assert broken_links(page) == ["a.md#what", "c.png"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_parse(page):
    for line in re.findall(r"^edge-rgbd ([^>|\n]*)", page.read_text().replace("\\\n", ""), re.MULTILINE):
        name, *arguments = rewrite_ros_arguments(shlex.split(line, comments=True))
        assert typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))


def test_the_generated_pages_are_up_to_date(generator):
    for path, text in generator["pages"]().items():
        assert path.read_text() == text, "run: python docs/generate_reference.py"


def test_the_reference_has_every_command_and_every_public_name(generator):
    listed = [name for names in generator["COMMANDS"].values() for name in names]
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    assert set(edge_rgbd.__all__) <= set(" ".join(generator["API"].values()).split())


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    """The page quotes a message in bold code, with `...` for the parts that vary."""
    files = (ROOT / "src").rglob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    source = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quoted = re.findall(r"\*\*`([^`]+)`\*\*", (ROOT / "docs" / "troubleshooting.md").read_text())
    assert quoted
    assert [message for message in quoted if any(part.strip() not in source for part in message.split("..."))] == []

"""Every Python example in the manual runs, and every linked file exists."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK_PATTERN = re.compile(r"\[[^\]]*\]\(([\w./-]+\.(?:md|png|svg|py|yaml|txt))(?:#[^)]*)?\)")


def read_page(page):
    return page.read_text("utf-8")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE_BLOCK_PATTERN.search(read_page(page))],
    ids=lambda page: page.name,
)
def test_documented_examples_run_without_error(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", namespace)
    text = read_page(page)
    for block in CODE_BLOCK_PATTERN.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so a traceback shows the page's line
        exec(compile(padding + block[1], str(page), "exec"), vars(namespace))


def test_link_targets_exist():
    broken_links = [
        f"{page.name}: {target}"
        for page in PAGES
        for target in LINK_PATTERN.findall(read_page(page))
        if not (page.parent / target).exists()
    ]
    assert broken_links == []


def find_shell_text(text):
    """Yield the commands of a page, and its inline code that is a command-line override."""
    text = CODE_BLOCK_PATTERN.sub("", text).replace("\\\n", " ")
    for command in re.findall(r"\b(?:python|pip) (?:-m|bootstrap|install)[^`\n]*", text):
        yield re.sub(r" \[[^]]*\]| # .*", "", command)  # without [optional arguments] and comments
    yield from re.findall(r"`([+~]*\w+\.[\w.]+=[^`]*|[+~]+[a-z][^`]*)`", text)


def test_shell_metacharacters_are_quoted():
    """In zsh, an unquoted [u] is a glob that fails, and ~name is a user's home directory."""
    unquoted = [
        f"{page.name}: {text}"
        for page in PAGES
        for text in find_shell_text(read_page(page))
        if re.search(r"[][(){}*?]|(^|\s)~", re.sub(r"""'[^']*'|"[^"]*\"""", "", text))
    ]
    assert unquoted == []

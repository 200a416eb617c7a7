"""Runs the manual's examples, and follows its links."""

import importlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.buckets import forked

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(python|sh)\n((?s:.*?))^```", re.MULTILINE)


def program(page):
    """The page's Python blocks and shardfmt commands, in order, as one program."""
    lines = []
    for skipped, language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            compile(code, page.name, "exec")
            lines += [] if skipped else [code]
        elif not skipped:
            for line in re.findall(r"^shardfmt .*", code, re.MULTILINE):
                command = [sys.executable, "-m", *shlex.split(line, comments=True)]
                lines.append(f"__import__('subprocess').run({command!r}, check=True)")
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "page.py").write_text(program(page))
    if page.name == "README.md":  # as a new user runs it, with nothing imported yet
        subprocess.run([sys.executable, "page.py"], check=True)
        return
    importlib.import_module("torch._dynamo")  # every optimizer imports it, which takes seconds
    forked(lambda: runpy.run_path("page.py", run_name="__main__"))()


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("spec/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"

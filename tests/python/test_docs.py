"""Runs the manual's examples: each page's `sh` and `python` blocks, top to bottom, in an empty folder."""

import os
import re
import sys
from pathlib import Path

import pytest

from support.commands import run
from support.paths import BUILD, CORPUS, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "corpus").symlink_to(CORPUS)
    script = ["import subprocess"]
    for language, code in blocks_of(page):
        shell = f"subprocess.run(['bash', '-e', '-o', 'pipefail', '-c', {code!r}], check=True)"
        script.append(code if language == "python" else shell)
    (tmp_path / "page.py").write_text("\n".join(script))
    path = os.pathsep.join([str(BUILD), str(Path(sys.executable).parent), os.environ["PATH"]])
    run(sys.executable, "page.py", cwd=tmp_path, env={**os.environ, "PATH": path})


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []

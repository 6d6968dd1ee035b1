"""Runs a manual's examples: a page's `sh` and `python` blocks, top to bottom, in an empty folder."""

import os
import re
import sys
from pathlib import Path

from support.commands import run
from support.paths import BUILD, CORPUS, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(text):
    """The (language, code) of each example that runs."""
    return re.findall(r"^```(sh|python)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def run_blocks(blocks, folder):
    (folder / "corpus").symlink_to(CORPUS)
    script = ["import subprocess"]
    for language, code in blocks:
        shell = f"subprocess.run(['bash', '-e', '-o', 'pipefail', '-c', {code!r}], check=True)"
        script.append(code if language == "python" else shell)
    (folder / "page.py").write_text("\n".join(script))
    path = os.pathsep.join([str(BUILD), str(Path(sys.executable).parent), os.environ["PATH"]])
    run(sys.executable, "page.py", cwd=folder, env={**os.environ, "PATH": path})

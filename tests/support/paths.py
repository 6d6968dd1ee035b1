"""Where the tests find the project's files."""

import json
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
CORPUS = ROOT / "tests" / "corpus"


def case_names(pattern="*"):
    return sorted(case.parent.name for case in CORPUS.glob(f"{pattern}/case.json"))


def case_facts(name):
    return json.loads((CORPUS / name / "case.json").read_text())


def case_path(name):
    """What a user would pass to open the case."""
    return CORPUS / name / case_facts(name)["path"]

"""A program that follows a released manual still runs, after the upgrade steps of the changelog."""

from typing import NamedTuple

import pytest

from support.manual import PAGES, blocks_of, run_blocks
from support.paths import ROOT

RELEASED = sorted((ROOT / "tests/released").glob("*/manual/*.md"))


class Upgrade(NamedTuple):
    """The edit that an upgrade step asks of one example. `step` is how its bullet in CHANGELOG.md begins."""

    page: str
    step: str
    old: str
    new: str


UPGRADES = []


def name_of(page):
    return f"{page.parents[1].name}/{page.name}"


def upgraded(text, upgrades, changelog):
    steps = [" ".join(bullet.split()) for bullet in changelog.split("\n- ")[1:]]
    for upgrade in upgrades:
        assert sum(step.startswith(upgrade.step) for step in steps) == 1, f"no one upgrade step begins {upgrade.step!r}"
        assert text.count(upgrade.old) == 1, f"no one place in {upgrade.page} has {upgrade.old!r}"
        text = text.replace(upgrade.old, upgrade.new)
    return text


def examples_of(page):
    upgrades = [upgrade for upgrade in UPGRADES if upgrade.page == name_of(page)]
    return blocks_of(upgraded(page.read_text(), upgrades, (ROOT / "CHANGELOG.md").read_text()))


@pytest.mark.parametrize("page", RELEASED, ids=name_of)
def test_the_examples_still_run(page, tmp_path):
    examples = examples_of(page)
    assert examples
    if examples in [blocks_of(current.read_text()) for current in PAGES]:
        pytest.skip("today's manual has the same examples, and test_docs.py runs them")
    run_blocks(examples, tmp_path)


def test_every_upgrade_is_of_a_released_page():
    assert RELEASED
    assert {upgrade.page for upgrade in UPGRADES} <= {name_of(page) for page in RELEASED}


def test_an_example_changes_only_by_a_step_of_the_changelog():
    changelog = "# Changelog\n\nPass --b.\n\n- A step of\n  two lines: pass --a.\n- Another.\n"
    assert upgraded("run", [Upgrade("page", "A step of two", "run", "run --a")], changelog) == "run --a"
    for step, old in [("Pass --b", "run"), ("", "run"), ("Another", "walk")]:
        with pytest.raises(AssertionError, match="no one"):
            upgraded("run", [Upgrade("page", step, old, "run --b")], changelog)

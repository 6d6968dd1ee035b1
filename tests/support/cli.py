"""Runs the command-line tool."""

import json
import os
import subprocess

from support.paths import BUILD

TOOL = os.environ.get("OPTSTATE_TEST_TOOL", BUILD / "optstate")


def optstate(*arguments, status=0, **options):
    """Runs the tool, requires that exit status, and returns the finished process."""
    command = [str(part) for part in (TOOL, *arguments)]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300, **options)
    assert run.returncode == status, f"{' '.join(command)}: exit {run.returncode}\n{run.stdout}\n{run.stderr}"
    return run


def inspect(path, *arguments):
    return json.loads(optstate("inspect", path, "--json", *arguments).stdout)

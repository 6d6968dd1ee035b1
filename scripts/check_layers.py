"""Checks that every #include keeps to the order of folders that docs/architecture.md gives."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ["base", "kernels", "io", "state", "codecs", "training", "config", "formats", "optim", "table", "run"]
FORMATS_USED_BY = {"trainer": {"hf", "deepspeed"}}
CLIENTS = ["include", "cli", "python", "examples"]


def includes(folder: str) -> Iterator[tuple[Path, Path]]:
    """Each source file under `folder`, with each header of src/ that it includes."""
    for source in sorted((ROOT / folder).rglob("*.[ch]")):
        for name in re.findall(r'^#\s*include "(.+)"', source.read_text(), re.MULTILINE):
            for header in (source.parent / name, ROOT / "src" / name):
                if header.exists():
                    if header.resolve().is_relative_to(ROOT / "src"):
                        yield source.relative_to(ROOT), header.resolve().relative_to(ROOT)
                    break


def format_of(path: Path) -> str | None:
    return path.parts[2] if path.parts[1] == "formats" and len(path.parts) > 3 else None


def faults() -> Iterator[str]:
    for client in CLIENTS:
        for source, header in includes(client):
            yield f"{source} includes {header}, but may use only the public headers"
    for source, header in includes("src"):
        user, used = format_of(source), format_of(header)
        if LAYERS.index(header.parts[1]) > LAYERS.index(source.parts[1]):
            yield f"{source} includes {header}, which is in a later layer"
        elif source.parts[1] == "formats" and used and used != user and used not in FORMATS_USED_BY.get(user or "", ()):
            yield f"{source} includes {header}, which belongs to the format {used}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)

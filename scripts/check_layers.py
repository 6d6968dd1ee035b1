"""Checks that every #include and import keeps to the order of folders that docs/architecture.md gives."""

import ast
import re
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ["base", "kernels", "io", "state", "codecs", "training", "config", "formats", "optim", "table", "run"]
FORMATS_USED_BY = {
    "megatron": {"dcp"},
    "torchtitan": {"dcp"},
    "verl": {"hf"},
    "paddleformers": {"paddle", "hf"},
    "accelerate": {"hf", "deepspeed", "dcp"},
    "trainer": {"hf", "deepspeed", "accelerate"},
}
CLIENTS = ["include", "cli", "python", "examples"]
# Each folder of python/optstate/torch, and the others that it may import.
PYTHON_FOLDERS = {
    "_core": set(),
    "_optim": {"_core"},
    "_table": {"_core"},
    "_data": {"_core"},
    "_checkpoint": {"_core"},
    "_plugins": {"_core", "_optim", "_table", "_checkpoint"},
}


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


def imports(source: Path) -> Iterator[str]:
    """The full name of all that a file of the package imports."""
    package = ".".join(source.parent.relative_to(ROOT / "python").parts)
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def python_faults() -> Iterator[str]:
    top = ROOT / "python/optstate/torch"
    for source in sorted(top.glob("*/**/*.py")):
        folder, shown = source.relative_to(top).parts[0], source.relative_to(ROOT)
        if folder not in PYTHON_FOLDERS:
            yield f"{shown} is in a folder that has no place in the order"
            continue
        allowed = tuple(f"optstate.torch.{name}." for name in (folder, *PYTHON_FOLDERS[folder]))
        for name in imports(source):
            if f"{name}.".startswith("optstate.torch.") and not f"{name}.".startswith(allowed):
                yield f"{shown} imports {name}, which {folder} may not use"
    for source in sorted(top.parent.glob("_*.py")):
        for name in imports(source):
            if f"{name}.".startswith(("torch.", "optstate.torch.")):
                yield f"{source.relative_to(ROOT)} imports {name}, but must work without PyTorch"


def faults() -> Iterator[str]:
    yield from python_faults()
    for client in CLIENTS:
        for source, header in includes(client):
            yield f"{source} includes {header}, but may use only the public headers"
    for source, header in includes("src"):
        user, used = format_of(source), format_of(header)
        if LAYERS.index(header.parts[1]) > LAYERS.index(source.parts[1]):
            yield f"{source} includes {header}, which is in a later layer"
        elif used and used != user and used not in FORMATS_USED_BY.get(user or "", ()):
            yield f"{source} includes {header}, which belongs to the format {used}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)

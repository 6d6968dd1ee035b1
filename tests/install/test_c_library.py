"""`cmake --install`, with each compiler, with and without the optional libraries."""

import os
import re

import pytest

from support.commands import run
from support.paths import ROOT, case_path

CASE = "deepspeed-zero2-bf16-dp3"
OUTSIDE_PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(outside C)
find_package(optstate 0.1 REQUIRED)
add_executable(shared main.c)
target_link_libraries(shared optstate::optstate)
add_executable(static main.c)
target_link_libraries(static optstate::static)
"""
BUILDS = {"gcc": [], "clang": ["-DOPTSTATE_LIBURING=OFF"]}


@pytest.fixture(scope="module", params=BUILDS)
def prefix(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    options = [f"-DCMAKE_C_COMPILER={request.param}", "-DOPTSTATE_WERROR=ON", "-DCMAKE_INSTALL_LIBDIR=lib"]
    run("cmake", "-S", ROOT, "-B", folder / "build", "-G", "Ninja", *options, *BUILDS[request.param])
    run("cmake", "--build", folder / "build")
    run("cmake", "--install", folder / "build", "--prefix", folder / request.param)
    return folder / request.param


def test_the_manuals_program_builds_against_it(prefix, tmp_path):
    program = re.search(r"^```c\n(.*?)^```$", (ROOT / "docs/c-api.md").read_text(), re.MULTILINE | re.DOTALL)[1]
    (tmp_path / "main.c").write_text(program)
    (tmp_path / "CMakeLists.txt").write_text(OUTSIDE_PROJECT)
    run("cmake", "-S", tmp_path, "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    found = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"), "LD_LIBRARY_PATH": str(prefix / "lib")}
    flags = run("pkg-config", "--cflags", "--libs", "optstate", env=found).split()
    run("cc", "-std=c11", "-Wall", "-Werror", tmp_path / "main.c", *flags, "-o", tmp_path / "by-pkg-config")
    for name in ("shared", "static", "by-pkg-config"):
        output = run(tmp_path / name, case_path(CASE), tmp_path / f"{name}.out", env=found)
        assert "deepspeed, step 3" in output
        run(prefix / "bin/optstate", "diff", case_path(CASE), tmp_path / f"{name}.out")


def test_each_header_stands_alone_in_c_and_cpp(prefix):
    headers = sorted(path.name for path in (prefix / "include/optstate").iterdir())
    assert headers == sorted(path.name for path in (ROOT / "include/optstate").iterdir())
    for header in headers:
        for compiler in (["cc", "-xc", "-std=c11"], ["c++", "-xc++"]):
            checks = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-I{prefix}/include", "-"]
            run(*compiler, *checks, input=f"#include <optstate/{header}>\n")


def test_it_exports_what_the_headers_declare_and_nothing_else(prefix):
    exported = set(run("nm", "-D", "--defined-only", "--format=just-symbols", prefix / "lib/liboptstate.so").split())
    headers = "".join(path.read_text() for path in (prefix / "include/optstate").iterdir())
    assert exported == set(re.findall(r"^OPTSTATE_(?:API|FALLIBLE)\b[^;(]*\b(optstate_\w+)\(", headers, re.MULTILINE))
    linked = run("nm", "-g", "--defined-only", "--format=just-symbols", prefix / "lib/liboptstate.a").split()
    assert [name for name in linked if not name.startswith(("optstate_", "ost_", "OST_")) and name[-1] != ":"] == []
    assert "[liboptstate.so.0.6]" in run("readelf", "-d", prefix / "lib/liboptstate.so")


def test_optional_libraries_are_linked_only_where_asked_for(prefix):
    needed = run("readelf", "-d", prefix / "lib/liboptstate.so")
    assert ("liburing" in needed) == (prefix.name == "gcc")
    assert "librocksdb" not in needed, "an old one on the system must not matter"


def test_the_man_page_and_the_completion_work(prefix):
    assert "convert" in run("man", "-l", prefix / "share/man/man1/optstate.1")
    completing = 'source "$0"; COMP_WORDS=(optstate ver); COMP_CWORD=1; $(complete -p optstate | grep -o "_[a-z_]*")'
    script = prefix / "share/bash-completion/completions/optstate"
    assert run("bash", "-c", completing + ' optstate ver optstate; echo "${COMPREPLY[@]}"', script) == "verify\n"

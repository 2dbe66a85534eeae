"""Today's SDK against each released one, by the rules in gesso/api.h.

A release is a folder tests/stored/sdk-VERSION, with its headers in `include`, and an `abi.cpp` that uses them all. That
may include the one before it. It is built against both sets of headers, and abidiff compares the two.
"""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import call

from tools.programs import BUILD, ROOT

RELEASES = sorted(ROOT.glob("tests/stored/sdk-*"))
FIRST = ROOT / "tests/stored/sdk-1.0"
HOST_INTERFACES = {"ModelFiles", "Networks", "Registry", "Trial"}  # these may gain virtual functions at their ends
DEFINITION = re.compile(r"\s*(?:struct|class|union|enum(?: class)?) (?:GESSO_API )?(\w+)[^;]*\{")


class Probe:
    """A release's abi.cpp, built against some headers."""

    def __init__(self, release, headers, folder):
        self.source, self.headers, self.library = release / "abi.cpp", headers, folder / "probe.so"
        exports = folder / "exports.map"
        exports.write_text("{ global: _ZN5gesso3abi*; local: *; };")
        call(
            *("g++", "-std=c++20", "-gdwarf-4", "-femit-class-debug-always", "-fPIC", "-shared"),
            *(f"-I{path}" for path in (*headers, BUILD / "sdk/core/include", ROOT / "tests/mocks/libtorch")),
            *(f"-Wl,--version-script={exports}", self.source, "-o", self.library),
        )
        self.abi = folder / "probe.xml"
        call("abidw", "--out-file", self.abi, self.library)


def definitions(abi, tag):
    found = abi.iterfind(f".//namespace-decl[@name='gesso']//{tag}")
    return [element for element in found if not element.get("is-declaration-only")]


def drop_allowed_additions(new, old):
    """abidiff has no switch for these alone: enumerators, and the host's virtual functions, after the released ones."""
    for tag, member, number in (
        ("enum-decl", "enumerator", "value"),
        ("class-decl", "member-function", "vtable-offset"),
    ):
        last = {
            type_.get("name"): max(int(item.get(number, -1)) for item in type_.findall(member))
            for type_ in definitions(old, tag)
            if tag == "enum-decl" or type_.get("name") in HOST_INTERFACES
        }
        for type_ in definitions(new, tag):
            for item in type_.findall(member):
                if type_.get("name") in last and int(item.get(number, -1)) > last[type_.get("name")]:
                    type_.remove(item)


def breaks(old, new):
    """abidiff's report, if it finds a change. It counts a new name as harmless, which a plugin's source does not."""
    abi, pruned = ElementTree.parse(new.abi), new.abi.with_name("pruned.xml")
    drop_allowed_additions(abi, ElementTree.parse(old.abi))
    abi.write(pruned)
    # With --leaf-changes-only it would pass swapped virtuals.
    result = call("abidiff", "--harmless", "--no-added-syms", old.abi, pruned, status=(0, 4, 12))
    return result.stdout if result.returncode else ""


def symbols(*arguments):
    names = call("nm", "--demangle", "--format=just-symbols", *arguments).stdout.splitlines()
    return {name for name in names if "gesso::" in name}


def missing_functions(probe):
    """Those that it calls, and that today's libraries lack."""
    core = symbols("--defined-only", "--dynamic", BUILD / "lib/libgesso_core.so")
    parts = symbols("--defined-only", "--extern-only", BUILD / "sdk/parts/libgesso_parts.a")
    return symbols("--undefined-only", probe.library) - core - parts


def missed_types(probe):
    """Those in its headers that abidiff does not reach. Debug information loses an alias, so it must be named."""
    abi, source = ElementTree.parse(probe.abi), probe.source.read_text()
    for included in re.findall(r'#include "(.+)"', source):
        source += (probe.source.parent / included).read_text()
    types = [type_ for tag in ("class-decl", "union-decl", "enum-decl") for type_ in definitions(abi, tag)]
    reached = {(Path(type_.get("filepath", "")), int(type_.get("line", 0))) for type_ in types}
    missed = set()
    for header in (file for folder in probe.headers for file in folder.rglob("*.h")):
        for number, line in enumerate(header.read_text().splitlines(), 1):
            if (found := DEFINITION.match(line)) and (header, number) not in reached:
                missed.add(found[1])
            if (found := re.match(r"\s*using (\w+) =", line)) and not re.search(rf"\b{found[1]}\b", source):
                missed.add(found[1])
    return missed


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return {release: Probe(release, [release / "include"], tmp_path_factory.mktemp("abi")) for release in RELEASES}


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_todays_sdk_keeps_all_of_a_release(released, release, tmp_path):
    assert not missed_types(released[release])
    assert not missing_functions(released[release])
    report = breaks(released[release], Probe(release, sorted(ROOT.glob("sdk/*/include")), tmp_path))
    assert not report, report


def edited(folder, edits):
    """SDK 1.0's probe, on its own headers with some patterns replaced."""
    headers = shutil.copytree(FIRST / "include", folder / "include")
    for name, pattern, replacement in edits:
        header = headers / "gesso" / name
        text, count = re.subn(pattern, replacement, header.read_text() if header.exists() else "", count=1)
        assert count == 1, pattern
        header.write_text(text)
    return Probe(FIRST, [headers], folder)


def swap(header, first, second):
    return header, rf"(?s)({first}[^;]*;)(.*?)({second}[^;]*;)", r"\3\2\1"


def after(header, start, addition):
    return header, rf"{start}[^;]*;", rf"\g<0> {addition}"


# An edit, and what the report then has.
BREAKS = {
    "swapped virtuals": (
        swap("model.h", "virtual bool trainable", "virtual int64_t length"),
        r"vtable offset of .*TextEncoder::length",
    ),
    "a new virtual": (
        after("scheduler.h", "virtual double rate", "virtual void more() {}"),
        r"insertion:\n.*Scheduler::more",
    ),
    "a new member": (after("model.h", "std::string encoding_revision", "int more = 0;"), r"insertion:\n *'int more'"),
    "swapped members": (swap("scheduler.h", "int64_t total", "int64_t warmup"), r"warmup' offset changed"),
}
# These share one build.
FINER_BREAKS = {
    "a virtual's result": (
        ("strategy.h", "virtual int priority", "virtual long priority"),
        r"Strategy::priority.*\n *return type changed",
    ),
    "the host's virtuals moved": (
        after("kernel.h", "virtual Tensor input", "virtual void more() = 0;"),
        r"vtable offset of .*Trial::parameter",
    ),
    "a member in padding": (
        after("optimizer.h", "bool takes_bf16", "bool more = false;"),
        r"insertion:\n *'bool more'",
    ),
    "a renamed member": (("family.h", "std::string reason", "std::string why"), r"name of .*Exclusion::reason"),
    "a callback's argument": (("model.h", r"void\(\)> step_done", "void(int)> step_done"), r"step_done' changed"),
    "moved enumerators": (("scope.h", "{ denoiser,", "{ more, denoiser,"), r"Role::denoiser' from value"),
    "a function's result": (("tokenizer.h", "int64_t pad", "int32_t pad"), r"\[D\].*results<.*Tokenizer"),
}


@pytest.mark.parametrize("case", BREAKS)
def test_a_break_is_reported(released, tmp_path, case):
    edit, words = BREAKS[case]
    assert re.search(words, breaks(released[FIRST], edited(tmp_path, [edit])))


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    argument = ("log.h", r"warn\(std::string_view line", r"\g<0>, int level = 0")
    return edited(tmp_path_factory.mktemp("broken"), [argument, *(edit for edit, _ in FINER_BREAKS.values())])


def test_finer_breaks_are_reported(released, broken):
    report = breaks(released[FIRST], broken)
    assert not [case for case, (_, words) in FINER_BREAKS.items() if not re.search(words, report)]


def test_a_function_that_the_library_lacks_is_reported(broken):
    """A release whose `warn` took another argument stands for a library in which it has changed, or is gone."""
    [missing] = missing_functions(broken)
    assert missing.startswith("gesso::log::warn(")


def test_a_function_that_the_headers_lack_is_reported(tmp_path):
    with pytest.raises(AssertionError, match=r"no member named .*then_silu"):
        edited(tmp_path, [("layers.h", "Tensor then_silu[^;]*;", "")])


def test_additions_pass_but_a_release_with_them_needs_a_longer_probe(released, tmp_path):
    grown = edited(
        tmp_path,
        [
            ("scope.h", "picture_decoder }", "picture_decoder, more }"),
            after("scope.h", "Weight buffer", "Weight buffer(int overload) const; void more() const;"),
            after("family.h", "virtual Scope add", "virtual void more() = 0;"),
            after("log.h", "void warn", "GESSO_API void more();\nstruct Unused {};"),
            ("more.h", "^", "class GESSO_API More {};\nusing Alias = int;\n"),
        ],
    )
    report = breaks(released[FIRST], grown)
    assert not report, report
    assert missed_types(grown) == {"Unused", "More", "Alias"}

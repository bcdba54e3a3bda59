"""Checks that imports run one way: no files or folders of Rust, Python or C++ form a circle.

Two files depend on each other through the entries of their nearest common folder. So a circle is
also found where one file of `heap/` uses `runtime/` and another of `runtime/` uses `heap/`. A
folder's `mod.rs` holds what its files share, and counts as part of each of them.
"""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Name = tuple[str, ...]
Use = tuple[Name, Name]

_USE = re.compile(r"^\s*(pub\S* )?use ([^;]*);", re.MULTILINE)
_TEST_FILES = ("tests.rs", "conformance.rs", "ring/model.rs")


class Crate:
    def __init__(self, root: Path) -> None:
        self.code = {
            _name(path, root): _without_tests(path.read_text())
            for path in root.rglob("*.rs")
            if not path.as_posix().endswith(_TEST_FILES)
        }

    def uses(self) -> Iterator[Use]:
        for module, code in self.code.items():
            inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", _USE.sub("", code))
            paths = [self._absolute(module, tuple(it.split("::"))) for it in inline]
            paths += [path for is_public, path in self._imports(module) if not is_public]
            yield from ((module, self._defining(path)) for path in paths)

    def _imports(self, module: Name) -> Iterator[tuple[bool, Name]]:
        for public, tree in _USE.findall(self.code[module]):
            for path in _leaves(tree):
                if path[0] in ("crate", "super") or (*module, path[0]) in self.code:
                    yield bool(public), self._absolute(module, path)

    def _absolute(self, module: Name, path: Name) -> Name:
        if path[0] == "crate":
            return path[1:]
        ups = path.count("super")
        return module[: len(module) - ups] + path[ups:]

    def _defining(self, path: Name) -> Name:
        """The module that defines an item, through any that only pass it on."""
        module: Name = ()
        for index, part in enumerate(path):
            if (*module, part) not in self.code:
                passed = (it for _, it in self._imports(module) if it[-1] == part)
                source = next((it for it in passed if it != (*module, part)), None)
                return self._defining(source + path[index + 1 :]) if source else module
            module = (*module, part)
        return module


def _name(path: Path, root: Path) -> Name:
    parts = path.relative_to(root).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib", "__init__") else parts


def _without_tests(code: str) -> str:
    return re.sub("//.*", "", re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", code)[0])


def _leaves(tree: str) -> list[Name]:
    tree = re.sub(r" as \w+|\s", "", tree)
    while "{" in tree:
        tree = re.sub(
            r"((?:\w+::)*)\{([^{}]*)\}",
            lambda group: ",".join(group[1] + it for it in group[2].split(",") if it),
            tree,
        )
    return [tuple(it for it in path.split("::") if it != "self") for path in tree.split(",")]


def between_siblings(uses: Iterator[Use]) -> Iterator[Use]:
    for user, used in uses:
        fork = next((i for i, (a, b) in enumerate(zip(user, used, strict=False)) if a != b), None)
        if fork is not None:
            yield user[: fork + 1], used[: fork + 1]


def python_uses(root: Path) -> Iterator[Use]:
    files = {_name(path, root): path for path in root.rglob("*.py")}
    known = {*files, *(_name(path, root) for path in root.rglob("*.pyi"))}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (tuple((start + it.name).split(".")) for it in node.names):
                    yield from [(module, it) for it in (name, name[:-1]) if it in known][:1]


def header_uses(root: Path) -> Iterator[Use]:
    for path in root.glob("*.h"):
        for header in re.findall(r'#include "(.*)"', path.read_text()):
            yield (path.name,), (header,)


def circle(uses: Iterator[Use]) -> list[Name]:
    graph = defaultdict(set)
    for user, used in uses:
        graph[used].add(user)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []


def main() -> None:
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1]
    for folder, uses in [
        ("src", between_siblings(Crate(root / "src").uses())),
        ("python", python_uses(root / "python")),
        ("shim", header_uses(root / "shim")),
    ]:
        if found := circle(uses):
            sys.exit(f"{folder} has a circle: {' uses '.join('/'.join(it) for it in found)}")


if __name__ == "__main__":
    main()

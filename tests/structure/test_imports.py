"""No module imports itself, directly or through others."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE_DECLARATION = re.compile(r"^(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)
INLINE_MODULE = re.compile(r"\bmod \w+ \{.*?^\}", re.MULTILINE | re.DOTALL)
QUALIFIED_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def expand_use_tree(tree):
    """Turns `a::{b, c::{self, d}}` into the paths `a::b`, `a::c` and `a::c::d`."""
    prefixes, prefix, paths = [[]], [], []
    for token in re.findall(r"\w+|[{},]", re.sub(r" as \w+", "", tree) + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + prefix)
        elif token not in ",}":
            prefix.append(token)
            continue
        elif prefix:
            paths.append([name for name in prefixes[-1] + prefix if name != "self"])
        if token == "}":
            prefixes.pop()
        prefix = []
    return paths


def read_rust_graph(directory):
    sources = {}
    for path in directory.rglob("*.rs"):
        parts = path.relative_to(directory).with_suffix("").parts
        module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
        source = path.read_text().split("#[cfg(test)]\nmod")[0]
        source = re.sub(r"//.*|(?<=pub)\(in [\w:]+\)", "", source)
        # In an inline module, `super` is the file itself.
        sources[module] = INLINE_MODULE.sub(lambda match: match[0].replace("super::", ""), source)

    def list_uses(module, is_public):
        declarations = USE_DECLARATION.findall(sources[module])
        trees = [tree for visibility, tree in declarations if visibility or not is_public]
        return [path for tree in trees for path in expand_use_tree(tree)]

    def find_definition(module, path):
        """The module that defines `path`, following re-exports. None for another crate."""
        if path[0] not in ("crate", "super") and (*module, path[0]) not in sources:
            return None
        for name in path:
            if name in ("crate", "super"):
                module = module[:-1] if name == "super" else ()
            elif (*module, name) in sources:
                module = (*module, name)
            else:
                exports = [use for use in list_uses(module, is_public=True) if use[-1] == name]
                return find_definition(module, exports[0]) if exports else module
        return module

    graph = {}
    for module, source in sources.items():
        body = USE_DECLARATION.sub("", source)
        paths = list_uses(module, is_public=False)
        paths += [path.split("::") for path in QUALIFIED_PATH.findall(body)]
        targets = {find_definition(module, path) for path in paths} - {None, module}
        graph["::".join(module)] = {"::".join(target) for target in targets}
    return graph


def read_python_graph(directory):
    def list_imports(path, package):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = package[: len(package) - node.level + 1] if node.level else ()
                base = ".".join([*parent, *filter(None, [node.module])])
                names = (f"{base}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else base for name in names)

    paths = {
        ".".join(path.relative_to(directory.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for pattern in ("*.pyi", "*.py")
        for path in directory.rglob(pattern)
    }
    return {
        module: set(list_imports(path, path.relative_to(directory.parent).parts[:-1]))
        for module, path in paths.items()
        if path.suffix == ".py"
    }


def read_typescript_graph(directory):
    def list_imports(path):
        specifiers = re.findall(r'from "(\.[^"]+)"', path.read_text())
        return {(path.parent / specifier).resolve().with_suffix("") for specifier in specifiers}

    return {path.with_suffix(""): list_imports(path) for path in directory.rglob("*.*ts")}


@pytest.mark.parametrize(
    ("read_graph", "directory"),
    [
        *((read_rust_graph, path) for path in sorted(ROOT.glob("crates/*/src"))),
        (read_python_graph, ROOT / "python/paceline"),
        (read_typescript_graph, ROOT / "node/src"),
    ],
    ids=lambda value: str(value.relative_to(ROOT)) if isinstance(value, Path) else "",
)
def test_modules_have_no_import_cycle(read_graph, directory):
    graph = read_graph(directory)
    assert any(imports & graph.keys() for imports in graph.values())
    graphlib.TopologicalSorter(graph).prepare()


def test_cycle_through_reexport_is_detected(tmp_path):
    (tmp_path / "lib.rs").write_text("mod a;\nmod b;\npub use a::A;\n")
    (tmp_path / "a.rs").write_text("use crate::b::{self, B};\n")
    (tmp_path / "b.rs").write_text("use crate::{A};\n")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(read_rust_graph(tmp_path)).prepare()

"""Rules for the package's shape that import-linter cannot state."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp

import shardfmt as sf

PACKAGE = Path(sf.__file__).parent


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for file in PACKAGE.rglob("*.py"):
        if "integrations" not in file.parts:  # those take the names of the trainers' own classes
            for node in ast.parse(file.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    homes[node.name.lstrip("_")].append(str(file.relative_to(PACKAGE)))
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("shardfmt", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_each_folder_of_tests_mirrors_one_of_the_package():
    tests = Path(__file__).parent
    others = {"peers", "releases", "spec", "tools"}  # what they test lies outside the package
    folders = {file.parent.relative_to(tests) for file in tests.rglob("test_*.py")}
    strays = [
        folder for folder in folders if not (PACKAGE / folder).is_dir() and folder.parts[0] not in others
    ]
    assert strays == []

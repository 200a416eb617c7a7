"""The second reader shows that the specification is enough: it passes the corpus with none of our code."""

import ast
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
READER = ROOT / "tools" / "second_reader.py"
ALLOWED = (sys.stdlib_module_names - {"importlib", "runpy", "subprocess"}) | {
    "numpy",
    "safetensors",
    "xxhash",
    "zstandard",
}


def test_it_passes_every_case_of_the_corpus() -> None:
    corpora = [ROOT / "spec" / name / "cases.json" for name in ("corpus", "corpus-1.1")]
    count = sum(len(json.loads(cases.read_bytes())) for cases in corpora)
    command = [sys.executable, "-m", "tools.conformance.run", "--", sys.executable, str(READER)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"reader: {count} of {count} cases passed" in result.stdout


def test_it_imports_only_what_a_port_could_count_on() -> None:
    nodes = list(ast.walk(ast.parse(READER.read_bytes())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    assert "xxhash" in modules
    assert {module.partition(".")[0] for module in modules} <= ALLOWED
    assert not {node.id for node in nodes if isinstance(node, ast.Name)} & {"__import__", "eval", "exec"}

"""A class's name says which class is meant, in a search, a traceback or a review."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_classes_in_the_source_share_a_name():
    files = defaultdict(list)
    for folder in ("service", "model_export", "loadtest"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ClassDef):
                    files[node.name].append(str(path.relative_to(ROOT)))
    assert "Model" in files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}

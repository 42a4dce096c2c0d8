"""setuptools leaves out, in silence, a folder that pyproject.toml does not list."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [link.name for link in (ROOT / "src/brigand").iterdir() if link.is_symlink()]
    found = {path.parent.relative_to(ROOT).parts for folder in folders for path in (ROOT / folder).rglob("*.py")}
    assert set(listed) == {".".join(("brigand", *parts)) for parts in {(), *found}}

"""Every notebook runs from top to bottom, is committed without outputs, and matches its exported module."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.relative_to(ROOT / "nbs").as_posix())

RUN = "import sys; from nbdev.test import test_nb; sys.exit(not test_nb(sys.argv[1], skip_flags=sys.argv[2:])[0])"


@each_notebook
def test_runs(path):
    skipped = ["notest"] if torch.cuda.is_available() else ["notest", "gpu"]
    # A process for each, as a reader's kernel would be: no notebook can lean on another's state.
    result = subprocess.run(
        [sys.executable, "-c", RUN, path, *skipped], cwd=path.parent, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@each_notebook
def test_has_no_outputs(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert not any(cell.get("outputs") for cell in cells), "run `make export`"


def modules(root):
    paths = (root / "strata_nb").rglob("*.py")
    return {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def test_modules_match_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "strata_nb").mkdir()
    shutil.copy(ROOT / "strata_nb/__init__.py", tmp_path / "strata_nb")  # the one module written by hand
    export = "from nbdev.doclinks import nbdev_export; nbdev_export.__wrapped__()"
    subprocess.run([sys.executable, "-c", export], cwd=tmp_path, check=True)
    exported, present = modules(tmp_path), modules(ROOT)
    stale = sorted(name for name in exported | present if exported.get(name) != present.get(name))
    assert not stale, "run `make export`, and delete any module that has no notebook"

"""Every notebook runs from top to bottom, is committed without outputs, and matches its exported module."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.relative_to(ROOT / "nbs").as_posix())

# A process for each, as a reader's kernel would be, forked from one that has only imported the slow libraries.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "gguf", "nbdev.test", "plotly.graph_objects", "pytest"])


def run_notebook(path, skipped, log):
    from nbdev.test import test_nb

    os.chdir(path.parent)
    with log.open("w") as file, redirect_stderr(file):
        passed, _ = test_nb(path, skip_flags=skipped)
    sys.exit(not passed)


@each_notebook
def test_runs(path, tmp_path):
    if os.environ.get("STRATA_NB_DOCS_RUN_NOTEBOOKS") == "1" and not any(
        part.startswith("_") for part in path.relative_to(ROOT).parts
    ):
        pytest.skip("building the site runs it, and fails if any cell does")
    skipped, log = ["notest"] if torch.cuda.is_available() else ["notest", "gpu"], tmp_path / "log"
    process = PROCESSES.Process(target=run_notebook, args=(path, skipped, log))
    process.start()
    process.join()
    assert process.exitcode == 0, log.read_text()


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

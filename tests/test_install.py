"""What a wheel holds. `make check-install` goes further, and installs it."""

import re
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
INSTALLED_AS = {"strata_nb": "strata_nb", "kernels": "strata_nb/kernels", "nbs": "strata_nb/notebooks"}
INSTALLED_AS |= {"benchmarks/results": "strata_nb/results", "tests/fixtures": "strata_nb/fixtures"}
BUILD = """import glob, os, shutil
from setuptools import build_meta
shutil.unpack_archive(build_meta.build_sdist("."), "unpacked")
out = os.getcwd()
os.chdir(*glob.glob("unpacked/*"))
build_meta.build_wheel(out)"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that a file missing from either is missed."""
    folder = tmp_path_factory.mktemp("source")
    for name in INSTALLED_AS:
        shutil.copytree(ROOT / name, folder / name)
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, folder)
    subprocess.run([sys.executable, "-P", "-c", BUILD], cwd=folder, check=True)
    with zipfile.ZipFile(*folder.glob("*.whl")) as archive:
        yield archive


def test_the_wheel_has_the_package_the_kernels_and_the_notebooks(wheel):
    expected = {
        f"{installed}/{path.relative_to(ROOT / name).as_posix()}"
        for name, installed in INSTALLED_AS.items()
        for path in (ROOT / name).rglob("*")
        if path.is_file() and not {"__pycache__", ".ipynb_checkpoints", ".quarto"} & set(path.parts[len(ROOT.parts) :])
        if not (name == "nbs" and path.suffix in (".yml", ".js", ".scss"))  # those are for the site
        if name != "tests/fixtures" or path.stem in ("qwen4exp", "qwen4exp-fused")
    }
    assert {"strata_nb/pocket/pocket.gguf", "strata_nb/notebooks/images/dashboard.png"} <= expected
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_copied_notebooks_have_all_that_they_read(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    lab = [sys.executable, "-m", "strata_nb.cli", "lab", str(tmp_path / "mine"), "--no-open"]
    subprocess.run(lab, cwd=tmp_path / "site", check=True)
    read = [
        path.parent / name
        for path in (tmp_path / "mine").rglob("*.ipynb")
        for name in re.findall(r'"(\.\./\.\./[\w./-]+)', path.read_text(encoding="utf-8"))
    ]
    assert len(read) >= 8 and [path for path in read if not path.exists()] == []
    assert len(list((tmp_path / "mine/tests/fixtures").iterdir())) == 2  # so it was the wheel's copy that ran


def test_windows_gets_a_compiler_and_others_may_ask_for_one(wheel):
    (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
    requirements = [Requirement(line) for line in message_from_bytes(wheel.read(name)).get_all("Requires-Dist")]

    def installed(system, extra=""):
        place = {"sys_platform": system, "extra": extra}
        return {each.name for each in requirements if not each.marker or each.marker.evaluate(place)}

    assert installed("win32") - installed("linux") == installed("linux", "zig") - installed("linux") == {"ziglang"}
    assert installed("linux", "lab") - installed("linux") == {"jupyterlab"}

"""`strata-nb`, as people type it."""

import json
import subprocess
import sys
from dataclasses import fields
from types import SimpleNamespace
from urllib.request import Request, urlopen

import pytest

import strata_nb as strata
from strata_nb import cli
from strata_nb.cli import main
from strata_nb.engine.settings import Settings

FLAGS = ["--max-tokens", "12", "--seed", "0", "--device", "cpu", "--pool-workers", "1"]


@pytest.mark.parametrize("saved", [b"Add them.\nUp.", b"\xef\xbb\xbfAdd them.\nUp.", b"Add them.\r\nUp."])
def test_a_prompt_file_is_read_however_it_was_saved(saved, tmp_path, capsys):
    (path := tmp_path / "my prompt.txt").write_bytes(saved)
    main(["run", "pocket", "-f", str(path), *FLAGS])
    with strata.load("pocket", device="cpu", pool_workers=1) as engine:
        expected = engine.chat([{"role": "user", "content": "Add them.\nUp."}], max_tokens=12, seed=0)
    printed = capsys.readouterr()
    assert printed.out == expected.text + "\n" and f"{expected.stats.prefilled} tokens at" in printed.err


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_prompt_file_that_is_not_utf8_is_refused(encoding, tmp_path):
    (path := tmp_path / "prompt.txt").write_text("Add them" + " up, café" * (encoding == "cp1252"), encoding)
    with pytest.raises(SystemExit, match="UTF-16.*Save it as UTF-8"):
        main(["run", "pocket", "-f", str(path)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "pocket", "--pcie-frac", "30"], "pcie_frac must be"),
        (["run", "no.gguf"], "no model at"),
        (["run", "-p", " "], "empty"),
        (["run", "-f", "no such\nfile"], "No such file"),
        (["run", "--pcie", "0.3"], "unrecognized arguments: --pcie.*strata-nb run --help"),
        (["bench", "--runs", "0"], "--runs: must be a whole number"),
        (["needle", "--depths", "0.5,50"], "--depths: each must be a number from 0 to 1"),
        (["needle", "--text", "no.txt"], "Cannot read no.txt"),
        (["serve", "no.gguf", "--port", "http"], "port must be"),
        (["serve", "no.gguf", "--port", "0"], "no model at"),
        (["sever"], "invalid choice"),
        ([], "required: command"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(arguments, message, capsys):
    with pytest.raises(SystemExit, match=message) as stopped:
        main(arguments)
    assert "\n" not in stopped.value.code and capsys.readouterr() == ("", "")


def test_an_open_address_is_refused_before_listening_or_loading(monkeypatch):
    monkeypatch.delenv("STRATA_NB_API_KEY", raising=False)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it went on to listen"))
    with pytest.raises(SystemExit, match="needs an API key"):
        main(["serve", "no.gguf", "--host", "0.0.0.0"])


@pytest.mark.parametrize("command", ["run", "serve", "bench", "needle", "inspect"])
def test_every_setting_is_a_flag(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    shown = capsys.readouterr().out
    for name in (setting.name for setting in fields(Settings)):
        flag = "--" + name.replace("_", "-")
        assert flag in shown and cli.parse([command, flag, "7"])[name] == "7"


def test_needle_prints_its_grid(capsys):
    main(["needle", "pocket", "--lengths", "80,100", "--depths", "0.5", *FLAGS])
    title, *rows = capsys.readouterr().out.splitlines()
    assert title.endswith("of 2 found") and [row.split()[:3] for row in rows] == [
        [n, "tokens", "50%"] for n in ("80", "100")
    ]


def test_serve_answers_until_it_is_terminated():
    command = [
        sys.executable,
        "-m",
        "strata_nb.cli",
        "serve",
        "pocket",
        "--port",
        "0",
        "--api-key",
        "sesame",
        *FLAGS[4:],
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url, body = process.stdout.readline().split()[-1], b'{"prompt": "def", "max_tokens": 2, "ignore_eos": true}'
            with urlopen(Request(f"{url}/v1/completions", body, {"x-api-key": "sesame"}), timeout=60) as response:
                assert json.load(response)["usage"]["completion_tokens"] == 2
        finally:
            process.terminate()
        assert process.communicate(timeout=60) == ("", "") and process.returncode == 0


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "strata_nb.cli", "lab", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "--no-open" in result.stdout and "argparse" in imported and not imported & {"torch", "numpy", "fastapi"}


@pytest.fixture
def packaged(tmp_path, monkeypatch):
    notebooks = "00_tour.ipynb lab/a.ipynb __init__.py _book.py __pycache__/a.pyc .ipynb_checkpoints/a.ipynb".split()
    for name in [*(f"notebooks/{name}" for name in notebooks), "results/a.json", "fixtures/a.gguf"]:
        (path := tmp_path / "packaged" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("ours")
    monkeypatch.setattr(cli, "files", lambda name: tmp_path / "packaged" / name.removeprefix("strata_nb."))


def test_lab_copies_without_overwriting_and_opens(packaged, tmp_path, monkeypatch, capsys):
    folder, opened = tmp_path / "my notebooks", []
    monkeypatch.setitem(sys.modules, "jupyterlab.labapp", SimpleNamespace(main=opened.append))
    main(["lab", str(folder), "--no-open"])
    (folder / "nbs/00_tour.ipynb").write_text("mine")
    (folder / "nbs/lab/a.ipynb").unlink()
    main(["lab", str(folder)])
    copies = {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}
    ours = dict.fromkeys(["nbs/lab/a.ipynb", "benchmarks/results/a.json", "tests/fixtures/a.gguf"], "ours")
    assert copies == {"nbs/00_tour.ipynb": "mine"} | ours
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["4", "1"]
    assert opened == [[f"--ServerApp.root_dir={folder}", str(folder / "nbs/00_tour.ipynb")]]


def test_lab_says_what_to_install(packaged, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    with pytest.raises(SystemExit, match=r"pip install .strata_nb\[lab\]"):
        main(["lab", str(tmp_path / "mine")])

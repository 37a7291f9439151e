"""`strata-nb run`, as people type it."""

import pytest

import strata_nb as strata
from strata_nb.cli import main

FLAGS = ["--max-tokens", "12", "--seed", "0", "--device", "cpu", "--pool-workers", "1"]


@pytest.mark.parametrize("saved", [b"Add them.\nUp.", b"\xef\xbb\xbfAdd them.\nUp.", b"Add them.\r\nUp."])
def test_a_prompt_file_is_read_however_it_was_saved(saved, tmp_path, capsys):
    (path := tmp_path / "my prompt.txt").write_bytes(saved)
    main(["run", "pocket", "-f", str(path), *FLAGS])
    with strata.load("pocket", device="cpu", pool_workers=1) as engine:
        expected = engine.chat([{"role": "user", "content": "Add them.\nUp."}], max_tokens=12, seed=0)
    printed = capsys.readouterr()
    assert printed.out == expected.text + "\n" and f"{expected.stats.prefilled} tokens at" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["pocket", "--pcie-frac", "30"], "pcie_frac must be"), (["no.gguf"], "no model at"), (["-p", " "], "empty")],
)
def test_a_mistake_is_one_line_and_a_failure(arguments, message):
    with pytest.raises(SystemExit, match=message) as stopped:
        main(["run", *arguments])
    assert "\n" not in stopped.value.code

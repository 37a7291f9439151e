import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from huggingface_hub.utils import filter_repo_objects

from strata_nb.errors import FileError, SettingError
from strata_nb.weights.gguf import ModelFile
from strata_nb.weights.hub import resolve

FIXTURES = Path(__file__).parent / "fixtures"
SHARDS = ["IQ3_XXS/M-IQ3_XXS-00001-of-00002.gguf", "IQ3_XXS/M-IQ3_XXS-00002-of-00002.gguf"]
OTHERS = ["M-IQ3_S.gguf", "M-Q2_0.gguf", "M-IQ4_XS.gguf", "M-UD-IQ4_XS.gguf", "M-UD-Q4_K_XL.gguf"]
EXTRAS = ["README.md", "config.json", "mmproj-F16.gguf", "MTP/mtp-M-Q2_0.gguf", "imatrix_unsloth.gguf"]


class Hub:
    """A hub whose repositories are folders, and which records what is fetched."""

    def __init__(self, root):
        self.remote, self.local, self.fetched, self.online = root / "remote", root / "local", set(), True

    def list_repo_files(self, repo):
        if not self.online or not (self.remote / repo).is_dir():
            raise ConnectionError("no such repository" if self.online else "offline")
        return [p.relative_to(self.remote / repo).as_posix() for p in (self.remote / repo).rglob("*") if p.is_file()]

    def snapshot_download(self, repo, allow_patterns):
        for name in filter_repo_objects(self.list_repo_files(repo), allow_patterns=allow_patterns):
            (self.local / repo / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self.remote / repo / name, self.local / repo / name)
            self.fetched.add(name)
        return str(self.local / repo)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setenv("STRATA_NB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    for name in SHARDS + OTHERS + EXTRAS:
        (hub.remote / "a/packs" / name).parent.mkdir(parents=True, exist_ok=True)
        (hub.remote / "a/packs" / name).touch()
    for name, fixture in zip(SHARDS, sorted(FIXTURES.glob("qwen4exp-0*")), strict=True):
        shutil.copy(fixture, hub.remote / "a/packs" / name)
    return hub


@pytest.fixture
def checkpoint(hub):
    config = transformers.GraniteMoeConfig(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(hub.remote / "a/tiny")
    return hub.remote / "a/tiny"


def expert_format(path):
    return ModelFile(path).tensors["blk.0.ffn_up_exps.weight"].format.name


def test_only_the_named_pack_is_fetched_and_then_it_loads_offline(hub):
    path = resolve("a/packs:IQ3_XXS")
    assert hub.fetched == set(SHARDS) and len(ModelFile(path).tensors) == 113
    hub.online = False
    assert resolve("a/packs:iq3_xxs") == path


def test_a_deleted_shard_is_fetched_again(hub):
    path = resolve("a/packs:IQ3_XXS")
    (hub.local / "a/packs" / SHARDS[1]).unlink()
    assert resolve("a/packs:IQ3_XXS") == path and len(ModelFile(path).tensors) == 113


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q2_0", OTHERS[1]),
        ("IQ4_XS", OTHERS[2]),
        ("UD-IQ4_XS", OTHERS[3]),
        ("Q4_K_XL", OTHERS[4]),
        (OTHERS[0], OTHERS[0]),
    ],
)
def test_a_tag_picks_one_pack(hub, tag, file):
    assert resolve(f"a/packs:{tag}").name == file and hub.fetched == {file}
    assert resolve(f"{hub.remote}/a/packs:{tag}") == hub.remote / "a/packs" / file


@pytest.mark.parametrize(("source", "message"), [("a/packs", "several packs"), ("a/packs:Q4_K", "no pack Q4_K")])
def test_an_unclear_choice_lists_the_packs(hub, source, message):
    with pytest.raises(FileError, match=f"{message}.*IQ3_XXS, IQ3_S, IQ4_XS, Q2_0, UD-IQ4_XS, UD-Q4_K_XL.$"):
        resolve(source)
    assert not hub.fetched


def test_safetensors_are_converted_once_for_each_format(hub, checkpoint):
    path, small = resolve("a/tiny"), resolve("a/tiny", "Q4_0")
    written = path.stat().st_mtime_ns
    assert (expert_format(path), expert_format(small)) == ("Q8_0", "Q4_0") and resolve("a/tiny:Q4_0") == small
    hub.online = False
    shutil.rmtree(hub.local)
    assert resolve("a/tiny") == path and path.stat().st_mtime_ns == written


def test_nothing_large_is_fetched_in_vain(hub, checkpoint):
    with pytest.raises(SettingError, match="IQ3_XXS.*Q8_0"):
        resolve("a/tiny:IQ3_XXS")
    (checkpoint / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(FileError, match="llama"):
        resolve("a/tiny")
    assert "model.safetensors" not in hub.fetched


def test_a_changed_folder_or_converter_is_converted_again(checkpoint, monkeypatch):
    first = resolve(checkpoint)
    assert resolve(str(checkpoint / "model.safetensors")) == first
    os.utime(checkpoint / "model.safetensors", (1, 1))
    second = resolve(checkpoint)
    monkeypatch.setattr("strata_nb.weights.hub._VERSION", 0)
    assert len({first, second, resolve(checkpoint)}) == 3


def test_local_paths(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = shutil.copytree(hub.remote / "a/packs/IQ3_XXS", tmp_path / "my models")
    first, second = sorted(folder.iterdir())
    assert resolve(f"~/my models/{second.name}") == second and resolve("~/my models") == first


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("models/absent.gguf", "no model at"),
        (Path("a/packs"), "no model at"),
        ("./absent", "no model at"),
        ("", "no model at"),
        ("a/absent", "a/absent.*no such repository"),
        (Path(__file__).parent.parent / "kernels", "neither GGUF nor safetensors"),
    ],
)
def test_what_is_not_a_model_is_named(source, message):
    with pytest.raises(FileError, match=message):
        resolve(source)

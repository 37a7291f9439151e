import errno
import shutil
import struct
import sys
import time
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest

from strata_nb.errors import FileError
from strata_nb.weights.formats import FORMATS, Format, random_blocks
from strata_nb.weights.gguf import LazyTensor, ModelFile, Tensor, write_gguf

FIXTURES = Path(__file__).parent / "fixtures"
FIRST, SECOND = "qwen4exp-00001-of-00002.gguf", "qwen4exp-00002-of-00002.gguf"
WHOLE = (FIXTURES / "qwen3moe.gguf").read_bytes()


def tensor(name, format=FORMATS["Q8_0"], rows=4, columns=256):
    return Tensor(name, format, (rows, columns), random_blocks(format, rows, columns, np.random.default_rng(0)))


def raw(name, format, rows):
    """One block to a row, of a format that strata_nb does not know."""
    return Tensor(name, format, (rows, format.block), np.zeros((rows, format.size), np.uint8))


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, want in expected.items():
        assert (found[name].name, found[name].format, found[name].shape) == (name, want.format, want.shape)
        assert np.array_equal(found[name].data, want.data), name


def assert_agrees_with_gguf(path):
    ours, theirs = ModelFile(path), gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {key: np.asarray(value).tolist() for key, value in ours.metadata.items()} == fields
    assert list(ours.tensors) == [want.name for want in theirs.tensors]
    for want in theirs.tensors:
        found = ours.tensors[want.name]
        assert (found.format.id, found.shape) == (want.tensor_type, tuple(want.shape[::-1]))
        assert found.data.tobytes() == want.data.tobytes() and not found.data.flags.writeable


def assert_each_lies_at_its_origin(model):
    files = {shard: shard.read_bytes() for shard in {each.origin[0] for each in model.tensors.values()}}
    for each in model.tensors.values():
        shard, offset = each.origin
        assert np.array_equal(np.ndarray(each.data.shape, "u1", files[shard], offset, each.data.strides), each.data)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a model.gguf"


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe", "mtp-qwen4exp"])
def test_reads_what_gguf_reads(name):
    assert_agrees_with_gguf(FIXTURES / f"{name}.gguf")


@pytest.mark.parametrize("alignment", [32, 256])
def test_gguf_reads_what_we_write(path, alignment):
    metadata = {
        "general.alignment": alignment,
        "text": "地層",
        "words": ["a", ""],
        "rate": 0.5,
        "on": True,
        "minus": -1,
    }
    metadata |= {"big": 2**40, "hashes": np.array([2**45], "u8"), "flags": [True, False], "ratios": [0, 4]}
    write_gguf(path, metadata, [tensor(name, format, 3) for name, format in FORMATS.items() if name != "Q2_0"])
    assert_agrees_with_gguf(path)
    assert {key: np.asarray(value).tolist() for key, value in ModelFile(path).metadata.items()} == {
        key: np.asarray(value).tolist() for key, value in metadata.items()
    }


def test_every_format_survives_a_round_trip(path):
    tensors = {name: tensor(name, format) for name, format in FORMATS.items()}
    write_gguf(path, {}, tensors)
    assert_same_tensors(ModelFile(path).tensors, tensors)


def test_any_shard_opens_the_model_and_fused_names_are_split():
    first, second, fused = (ModelFile(FIXTURES / name) for name in (FIRST, SECOND, "qwen4exp-fused.gguf"))
    assert len(first.tensors) == 113 and second.path == first.path and second.metadata.keys() == first.metadata.keys()
    assert_same_tensors(second.tensors, first.tensors)
    assert_same_tensors({name: t for name, t in fused.tensors.items() if "blk.4." not in name}, first.tensors)


@pytest.mark.parametrize(("name", "layer"), [("qwen3moe", 0), ("qwen35moe", 3)])
def test_optional_fusions_are_split(path, name, layer):
    model = ModelFile(FIXTURES / f"{name}.gguf")
    tensors = dict(model.tensors)
    for fused, parts in {"attn_qkv": "attn_q attn_k attn_v", "ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}.items():
        parts = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts.split()]
        data = np.concatenate([part.data for part in parts], -2)
        shape = (*data.shape[:-1], parts[0].shape[-1])
        tensors[fused] = Tensor(f"blk.{layer}.{fused}.weight", parts[0].format, shape, data)
    write_gguf(path, model.metadata, tensors)
    assert_same_tensors(ModelFile(path).tensors, model.tensors)
    assert_each_lies_at_its_origin(ModelFile(path))


def test_an_origin_outlasts_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    model = ModelFile(SECOND)
    monkeypatch.chdir(tmp_path)
    assert_each_lies_at_its_origin(model)


def test_first_shard_may_hold_only_metadata(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    split = {"split.count": 2, "split.tensors.count": 1}
    write_gguf(tmp_path / FIRST, split | {"general.name": "x"}, [])
    write_gguf(tmp_path / SECOND, split, [tensor("a")])
    model = ModelFile(f"~/{FIRST}")
    assert model.metadata == {"general.name": "x"} and list(model.tensors) == ["a"]


@pytest.mark.parametrize(("present", "missing"), [(FIRST, SECOND), (SECOND, FIRST)])
def test_a_missing_shard_is_named(tmp_path, present, missing):
    with pytest.raises(FileError, match=missing):
        ModelFile(shutil.copy(FIXTURES / present, tmp_path))


def test_renamed_and_mixed_shards_are_refused(tmp_path, path):
    with pytest.raises(FileError, match="one of 2 shards"):
        ModelFile(shutil.copy(FIXTURES / FIRST, path))
    write_gguf(tmp_path / SECOND, {"split.count": 2}, [tensor("a")])
    with pytest.raises(FileError, match="mixes shards"):
        ModelFile(shutil.copy(FIXTURES / FIRST, tmp_path))


def patched(at, value, kind="<Q"):
    return WHOLE[:at] + struct.pack(kind, value) + WHOLE[at + struct.calcsize(kind) :]


AXES = WHOLE.index(b"token_embd.weight") + len("token_embd.weight")  # then two lengths, the type and the offset
*_, LAST = (TENSORS := ModelFile(FIXTURES / "qwen3moe.gguf").tensors).values()
FIRST_BYTE = min(each.origin[1] for each in TENSORS.values())
LAST_OFFSET = WHOLE.rindex(LAST.name.encode(), 0, FIRST_BYTE) + len(LAST.name) + 8 + 8 * len(LAST.shape)
DAMAGE = {
    "empty": (b"", "cut short"),
    "cut in the counts": (WHOLE[:10], "cut short"),
    "cut in the header": (WHOLE[:3000], "cut short"),
    "cut in the data": (WHOLE[:-1], "cut short"),
    "web page": (b"\n<!DOCTYPE html>\n<html>", "HTML page"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    "zip": (b"PK\x03\x04" + bytes(99), "not a GGUF"),
    "version": (patched(4, 3, ">I"), "little-endian"),
    "tensor count": (patched(8, 2**60), "past the end"),
    "key count": (patched(16, 2**60), "past the end"),
    "string length": (patched(24, 2**63), "past the end"),
    "array length": (WHOLE[:52] + struct.pack("<IIQ", 9, 8, 2**40) + WHOLE[68:], "damaged"),
    "axes": (patched(AXES, 2**31, "<I"), "axes"),
    "shape": (patched(AXES + 4, 2**62), "token_embd.weight runs past the end"),
    "offset": (patched(AXES + 24, 2**62), "token_embd.weight runs past the end"),
    "overlap": (patched(AXES + 24, 32), "overlaps"),
    "off the alignment": (patched(LAST_OFFSET, LAST.origin[1] - FIRST_BYTE + 1) + b"\0", "not aligned"),
    "many keys": (patched(16, 70_000), "most is 65,536"),
    "unknown type": (patched(AXES + 20, 99, "<I"), "token_embd.weight.*type 99.*Q8_0"),
    "unsupported type": (patched(AXES + 20, 39, "<I"), "token_embd.weight.*MXFP4"),
}


@pytest.mark.parametrize(("content", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_without_a_large_allocation(path, content, message):
    path.write_bytes(content)
    tracemalloc.start()
    with pytest.raises(FileError, match=message):
        ModelFile(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_no_damage_to_a_header_escapes_as_another_error(path):
    rng, whole, refused = np.random.default_rng(0), (FIXTURES / "qwen4exp-fused.gguf").read_bytes(), 0
    path.write_bytes(whole)
    with path.open("r+b", buffering=0) as file:
        for at in rng.integers(0, 9000, 500):
            file.seek(0)
            file.write(whole[:at] + rng.bytes(1) + whole[at + 1 : 9000])
            try:
                ModelFile(path)
            except FileError:
                refused += 1
    assert refused > 100


@pytest.mark.parametrize("key", ["split.count", "split.tensors.count", "general.alignment", "qwen4exp.ssm.inner_size"])
def test_text_where_the_reader_needs_a_number(path, key):
    metadata = {"general.architecture": "qwen4exp", "qwen4exp.ssm.inner_size": 2, key.upper(): "text"}
    write_gguf(path, metadata, [tensor("blk.0.attn_qkv_gate.weight")])
    path.write_bytes(path.read_bytes().replace(key.upper().encode(), key.encode()))
    with pytest.raises(FileError, match=path.name):
        ModelFile(path)


def test_what_is_not_a_file_is_named(tmp_path):
    for path in (tmp_path / "absent.gguf", tmp_path):
        with pytest.raises(FileError, match=f"{path.name} cannot be read"):
            ModelFile(path)


FORK = raw("wide", Format("Q2_0", 42, 128, 34), 64)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({}, [FORK, tensor("a")], "wide.*128"),
        ({}, [tensor("a"), FORK], "wide.*128"),
        ({}, [tensor("blk.0.attn_q.scale")], "attn_q.scale"),
        ({}, [tensor("ple_ngram_embd.3.weight")], "ple_ngram_embd.3"),
        ({"prism.hadamard.size": 64}, [], "prism.hadamard"),
    ],
)
def test_other_engines_dialects_are_refused(path, metadata, tensors, message):
    write_gguf(path, metadata, tensors)
    with pytest.raises(FileError, match=message):
        ModelFile(path)


def test_a_failed_write_leaves_the_old_file(path):
    def pieces():
        yield np.zeros(4, np.uint8)
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(WHOLE)
    for source, message in [(pieces(), "No space"), (iter([np.zeros(4, np.uint8)]), "4 bytes.*need 8")]:
        with pytest.raises(FileError, match=message):
            write_gguf(path, {}, [LazyTensor("a", FORMATS["F32"], (2,), source)])
        assert path.read_bytes() == WHOLE and list(path.parent.iterdir()) == [path]


def test_a_large_vocabulary_opens_in_under_a_second(path):
    tokens = [f"Ġtoken{i}" for i in range(248_320)]
    write_gguf(path, {"tokens": tokens, "merges": tokens, "types": np.ones(len(tokens), "i4")}, [])
    start = time.process_time()
    model = ModelFile(path)
    assert time.process_time() - start < 1 and model.metadata["tokens"] == tokens


@pytest.mark.skipif(sys.platform != "linux", reason="counts resident pages as Linux does")
def test_release_and_close_give_memory_back(path):
    write_gguf(path, {}, [tensor("a"), tensor("big", rows=200_000)])
    process, model = psutil.Process(), ModelFile(path)
    big = model.tensors["big"]
    total, resident = big.data.sum(), process.memory_info().rss
    model.release()
    assert resident - process.memory_info().rss > 0.9 * big.data.nbytes
    model.close()
    assert big.data.sum() == total  # a view outlives the file that it came from
    del big
    assert str(path) not in [mapping.path for mapping in process.memory_maps()]

"""Conversion against llama.cpp's converter, on tiny checkpoints that transformers saves.

fixtures/converted.json has that converter's metadata and a fingerprint of each of its tensors. To write it again:
python tests/test_convert.py PATH_TO_LLAMA_CPP
"""

import json
import shutil
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from strata_nb.errors import FileError, SettingError
from strata_nb.weights.convert import convert
from strata_nb.weights.formats import dequantize
from strata_nb.weights.gguf import ModelFile

GOLDEN = Path(__file__).parent / "fixtures/converted.json"
COMMON = dict(vocab_size=256, hidden_size=128, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
COMMON |= dict(max_position_embeddings=4096, num_experts_per_tok=3)
QWEN = COMMON | dict(head_dim=64, num_experts=12, moe_intermediate_size=32)  # part 10 must not sort before part 2
HYBRID = QWEN | dict(shared_expert_intermediate_size=64, layer_types=["linear_attention", "full_attention"])
HYBRID |= dict(linear_key_head_dim=32, linear_value_head_dim=32, linear_num_key_heads=2, linear_num_value_heads=6)
HYBRID |= dict(
    rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[3, 3, 2])
)
FLASH = HYBRID | dict(hc_lowrank=32, output_gate_type="sigmoid", eos_token_id=255, ple_layer_ids=[1], heads_per_ngram=2)
FLASH |= dict(ngram_vocab_size_base=500, split_ngram_parts=16, indexer_n_heads=16, indexer_kv_heads=1)
FLASH |= dict(indexer_head_dim=32, indexer_budget=16, indexer_compress_ratio=4)
GRANITE = COMMON | dict(intermediate_size=64, embedding_multiplier=12.0, residual_multiplier=0.22, logits_scaling=6.0)
MODELS = {
    "granitemoe": (transformers.GraniteMoeForCausalLM, GRANITE | dict(tie_word_embeddings=True)),
    "qwen3moe": (transformers.Qwen3MoeForCausalLM, QWEN | dict(norm_topk_prob=True)),
    "qwen35moe": (transformers.Qwen3_5MoeForCausalLM, HYBRID),
    "qwen4exp": (transformers.Qwen4ExpForCausalLM, FLASH),
}


def noise(name, shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float().bfloat16()


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def edit_config(folder, change):
    (folder / "config.json").write_text(json.dumps(change(json.loads((folder / "config.json").read_text()))))


def draft_layer(weights, architecture):
    """The `mtp.` tensors of the published checkpoints, which transformers does not save."""
    copies = {"model.layers.1.": "mtp.layers.0.", "model.hyper_conn": "mtp.hyper_conn", "model.norm": "mtp.norm"}
    draft = {k.replace(a, b): -v for k, v in weights.items() for a, b in copies.items() if k.startswith(a)}
    own = {"fc": (128, 256), "pre_fc_norm_hidden": (128,)}
    if architecture == "qwen4exp":
        own = {"fc_embedding": (128, 128), "fc_hidden": (128, 128), "pre_fc_norm_hidden": (512,)}
    own["pre_fc_norm_embedding"] = (128,)
    return draft | {f"mtp.{name}.weight": noise(name, shape) for name, shape in own.items()}


def save_checkpoint(architecture, folder, draft=True, **options):
    kind, config = MODELS[architecture]
    model = kind(kind.config_class(**config)).bfloat16()
    for name, parameter in model.named_parameters():
        parameter.data = noise(name, parameter.shape)
    model.save_pretrained(folder, **options)
    if draft and "layer_types" in config:
        edit_weights(folder, lambda weights: weights | draft_layer(weights, architecture))
        edit_config(folder, lambda saved: saved | {"mtp_num_hidden_layers": 1})
    return folder


def converted(folder, quant="F32"):
    convert(folder, folder / "out.gguf", quant)
    return ModelFile(folder / "out.gguf")


def fingerprints(model):
    """Each tensor's shape, and a random projection that changes if any value changes or moves."""
    values = {name: dequantize(tensor.data, tensor.format) for name, tensor in model.tensors.items()}
    return {k: [*v.shape, round(float(v.ravel() @ noise(k, v.size).double().numpy()), 4)] for k, v in values.items()}


def shape_keys(model, architecture):
    return {key: np.asarray(value).tolist() for key, value in model.metadata.items() if key.startswith(architecture)}


def assert_as_llama_cpp(model, architecture):
    expected, found = json.loads(GOLDEN.read_text())[architecture], fingerprints(model)
    assert model.metadata["general.architecture"] == architecture
    assert {key: shape_keys(model, architecture).get(key) for key in expected["metadata"]} == expected["metadata"]
    assert found.keys() == expected["tensors"].keys()
    for name, fingerprint in expected["tensors"].items():
        assert found[name] == pytest.approx(fingerprint, abs=1e-3), name


@pytest.fixture(scope="module")
def saved_once(tmp_path_factory):
    return save_checkpoint("qwen3moe", tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def plain(saved_once, tmp_path):
    return shutil.copytree(saved_once, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("architecture", MODELS)
def test_same_as_llama_cpp(tmp_path, architecture):
    assert_as_llama_cpp(converted(save_checkpoint(architecture, tmp_path)), architecture)


@pytest.mark.parametrize("architecture", MODELS)
def test_same_from_stacked_experts_in_small_pieces(tmp_path, architecture, monkeypatch):
    monkeypatch.setattr("strata_nb.weights.convert._PIECE", 1000)
    assert_as_llama_cpp(converted(save_checkpoint(architecture, tmp_path, save_original_format=False)), architecture)


def test_same_inside_a_model_with_vision(tmp_path):
    save_checkpoint("qwen4exp", tmp_path)
    edit_config(tmp_path, lambda config: {"model_type": "qwen4_exp", "text_config": config, "vision_config": {}})
    tower = {"model.visual.pos_embed.weight": torch.zeros(4, 4)}
    edit_weights(tmp_path, lambda w: {k.replace("model.", "model.language_model."): v for k, v in w.items()} | tower)
    assert_as_llama_cpp(converted(tmp_path), "qwen4exp")


def test_same_from_shards_and_a_missing_one_is_named(tmp_path):
    save_checkpoint("qwen3moe", tmp_path, max_shard_size="300KB")
    assert_as_llama_cpp(converted(tmp_path), "qwen3moe")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(FileError, match=shard.name):
        converted(tmp_path)


def test_formats_follow_the_role_and_the_row(tmp_path):
    model = converted(save_checkpoint("qwen4exp", tmp_path), "q2_0")
    expected = {"ffn_up_exps": "Q2_0", "ffn_down_exps": "IQ4_NL", "attn_qkv": "Q8_0"}
    expected |= {"ffn_gate_inp": "F32", "hc_attn_norm": "F32", "ssm_conv1d": "F32"}
    assert {name: model.tensors[f"blk.0.{name}.weight"].format.name for name in expected} == expected


def test_a_large_tensor_is_never_whole_in_memory(tmp_path):
    save_checkpoint("granitemoe", tmp_path)
    edit_weights(tmp_path, lambda w: w | {"model.embed_tokens.weight": torch.ones(1 << 19, 128, dtype=torch.bfloat16)})
    tracemalloc.start()
    converted(tmp_path, "Q8_0")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # packed, it is 71 MB


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "llama.*granitemoe"),
        ({"quantization_config": {"quant_method": "fp8"}}, "already quantised"),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4}}, "llama3"),
        ({"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ({"rope_parameters": None}, "rope_theta"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"num_experts": 13}, "part 12"),
        ({"num_hidden_layers": 2**40}, "num_hidden_layers.*1 to 4,096"),
        ({"vocab_size": 2**31}, "vocab_size.*1 to 2,097,152"),
        ({"text_config": [1]}, "config.json is damaged"),
        ({"rms_norm_eps": None}, "is damaged"),
        ({"model_type": "qwen4_exp"}, "output_gate_type to 'silu'"),  # as transformers reads a config with none
    ],
)
def test_an_unsupported_config_is_named(plain, tmp_path, change, message):
    edit_config(plain, lambda config: config | change)
    with pytest.raises(FileError, match=message):
        converted(tmp_path)


def test_the_makers_sampling_is_kept_however_the_file_was_saved(plain):
    settings = json.dumps({"temperature": 1, "top_p": 0.5, "top_k": 20, "min_p": None}, indent=1).replace("\n", "\r\n")
    (plain / "._model.safetensors").write_text("what macOS leaves on a shared disk")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (plain / "generation_config.json").write_bytes(settings.encode(encoding))
        found = shape_keys(converted(plain), "general.sampling")
        assert found == {"general.sampling.temp": 1, "general.sampling.top_k": 20, "general.sampling.top_p": 0.5}


def test_a_tensor_with_no_values_is_named(plain):
    edit_weights(plain, lambda weights: weights | {"lm_head.weight": torch.zeros(256, 0)})
    with pytest.raises(FileError, match="lm_head.weight.*256, 0"):
        converted(plain)


def test_bad_weights_and_formats_are_named(plain, tmp_path):
    edit_weights(plain, lambda w: w | {"lm_head.bias": torch.zeros(256)})
    with pytest.raises(SettingError, match="Q4_K.*Q8_0"):
        converted(tmp_path, "Q4_K")
    with pytest.raises(FileError, match="lm_head.bias"):
        converted(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(FileError, match="cut short"):
        converted(tmp_path)


def write_golden(llama_cpp):
    # The checkpoints have no tokenizer, so the converter is told to write none.
    script = """import runpy, sys; sys.path.insert(0, "gguf-py"); import conversion.qwen4exp, conversion.granite
from conversion.base import ModelBase, ModelType
for kind in ModelBase._model_classes[ModelType.TEXT].values(): kind.set_vocab = kind._set_vocab_none
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")"""
    lines = []
    for architecture in MODELS:
        with TemporaryDirectory() as folder:
            out = save_checkpoint(architecture, Path(folder)) / "theirs.gguf"
            command = [sys.executable, "-c", script, folder, "--outtype", "f32", "--outfile", out]
            subprocess.run(command, cwd=llama_cpp, check=True)
            with ModelFile(out) as model:
                entry = {"metadata": shape_keys(model, architecture), "tensors": fingerprints(model)}
        if architecture == "qwen4exp":  # the converter misses transformers' "indexed_attention" and writes 0 for it
            entry["metadata"]["qwen4exp.attention.compress_ratios"][1] = FLASH["indexer_compress_ratio"]
        lines.append(f'"{architecture}": {json.dumps(entry)}')
    GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_golden(sys.argv[1])

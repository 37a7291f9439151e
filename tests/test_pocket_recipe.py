"""The pocket model's recipe: its network is Flash-Next, it learns, and the engine runs the file that it writes."""

import argparse
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import strata_nb as strata
from strata_nb.pocket.blueprint import describe, export, format_of, tensor_shapes, untrained
from strata_nb.pocket.corpus import END_OF_TEXT, conversations, encode, held_out, learn_vocabulary, library_files
from strata_nb.pocket.network import Parts, Pass, delta_rule, draft, trunk
from strata_nb.pocket.training import LOSS_WEIGHTS, Trainer, batches, evaluate, train
from strata_nb.weights.formats import FORMATS
from strata_nb.weights.tokenizer import Tokenizer

FIXTURES, CPU = Path(__file__).parent / "fixtures", torch.device("cpu")
SOURCE = Path(argparse.__file__).read_text(encoding="utf-8")
TINY = {
    "block_count": 3,
    "full_attention_interval": 2,
    "embedding_length": 128,
    "expert_count": 8,
    "context_length": 128,
    "attention.indexer.top_k": 32,
    "ple.head_vocab_sizes": np.array([53, 59, 61, 67], np.uint64),
}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # tensors this small gain nothing from more, and on a busy machine they lose much
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def vocabulary():
    return learn_vocabulary([SOURCE], size=384)


@pytest.fixture(scope="module")
def text(vocabulary):
    return encode([SOURCE], vocabulary)


@pytest.fixture(scope="module")
def trained(vocabulary, text):
    trainer = Trainer(untrained(describe(vocabulary, TINY)), CPU, rows=4, length=64)
    source = batches(text, 4, 64, context=128)
    for _ in range(20):
        trainer.feed(*next(source), pace=1)
        trainer.step()
    return Parts(trainer.metadata, {name: tensor.detach() for name, tensor in trainer.parts().tensors.items()})


def test_no_held_out_file_is_trained_on():
    names = [{path.name for path, _ in library_files(held)} for held in (False, True)]
    assert names[0].isdisjoint(names[1]) and 0.02 < len(names[1]) / len(names[0]) < 0.1
    assert all(map(held_out, names[1]))


def test_text_and_conversations_round_trip(vocabulary, text):
    tokenizer = Tokenizer(vocabulary)
    assert tokenizer.decode(text.tolist()) == SOURCE + END_OF_TEXT
    (example,) = conversations('def one():\n    """Return 1."""\n    return 1\n')
    prompt, ids = tokenizer.chat([{"role": "user", "content": "Return 1."}]), tokenizer.encode(example)
    assert ids[: len(prompt)] == prompt and ids[-2] in tokenizer.stop_ids
    assert not list(conversations("def broken(:"))


def test_network_matches_transformers():
    parts, expected = Parts.read(FIXTURES / "qwen4exp-fused.gguf"), np.load(FIXTURES / "qwen4exp.npz")
    tokens = torch.from_numpy(expected["tokens"]).long()[None]
    tokens = torch.cat([tokens.flip(1), tokens])  # another text in the batch must change nothing
    logits, streams = trunk(parts, tokens, Pass.over(tokens))
    drafts, _ = draft(parts, streams[:, :-1], tokens[:, 1:], Pass.over(tokens[:, 1:]))
    np.testing.assert_allclose(logits[1], expected["logits"], atol=1e-4)
    np.testing.assert_allclose(drafts[1], expected["mtp_logits"], atol=1e-4)


def test_shapes_are_the_converters():
    parts = Parts.read(FIXTURES / "qwen4exp-fused.gguf")
    shapes = tensor_shapes({**parts.metadata, "tokenizer.ggml.tokens": [""] * 256})
    assert shapes.keys() == parts.tensors.keys()
    del shapes["per_layer_token_embd.weight"]  # the converter pads it
    assert shapes == {name: parts.tensors[name].squeeze().shape for name in shapes}


@pytest.mark.parametrize("fading", [0.0, 0.1, 50.0])
def test_chunked_delta_rule_has_the_loops_values_and_gradients(fading):
    torch.manual_seed(0)
    q, k, v = F.normalize(torch.randn(3, 2, 40, 3, 8) + 1, dim=-1)
    inputs = [x.requires_grad_() for x in (q, k, v, -fading * torch.rand(2, 40, 3, 1), torch.rand(2, 40, 3, 1))]
    state, outputs = torch.zeros(2, 3, 8, 8), []
    for query, key, value, log_decay, beta in zip(*(x[..., None, :].unbind(1) for x in inputs), strict=True):
        state = state * log_decay.exp()
        state = state + key.mT * beta * (value - key @ state)
        outputs.append((query @ state)[:, :, 0])
    expected, found, weights = torch.stack(outputs, 1), delta_rule(*inputs, chunk=16), torch.randn_like(v)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad((out * weights).sum(), inputs) for out in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


def test_training_lowers_the_loss_and_reaches_every_tensor(trained, text):
    first = untrained(trained.metadata)
    before, after = (evaluate(parts, text, CPU, rows=4) for parts in (first, trained))
    assert after["loss"] < before["loss"] - 1
    assert after["draft_agreement"][0] > before["draft_agreement"][0] + 0.1
    unchanged = [name for name, tensor in first.tensors.items() if torch.equal(tensor, trained.tensors[name])]
    assert unchanged == ["blk.0.ssm_a"]


def test_training_stops_by_the_clock(trained, text):
    log = train(Trainer(trained, CPU, rows=1, length=16), text, seconds=0.5)
    assert log["tokens"] == 16 * log["steps"] > 0 and 0.4 <= log["seconds"] < 5
    assert log["curve"].keys() == {"step", *LOSS_WEIGHTS}
    with pytest.raises(strata.SettingError, match="too short"):
        train(Trainer(trained, CPU), text[:100], seconds=1)


def test_a_step_needs_no_values_on_the_host(trained):
    # Meta tensors have none, so anything that would break a CUDA graph's capture by reading one raises here.
    trainer = Trainer(trained, torch.device("meta"), rows=2, length=128)
    trainer.step()
    assert trainer.dtype == torch.bfloat16 and trainer.losses.is_meta


def test_the_full_size_fits_its_budget():
    shapes = tensor_shapes(describe({"tokenizer.ggml.tokens": [END_OF_TEXT] * 2048}))
    size = sum(FORMATS[format_of(name)].nbytes(math.prod(shape)) for name, shape in shapes.items())
    assert size < 12_000_000 - 100_000  # the header takes the rest


@pytest.mark.parametrize(
    ("choose", "tolerance"), [(lambda name: "F16", 0.005), (format_of, 0.1)], ids=["F16", "packed"]
)
def test_the_engine_runs_the_export(trained, text, tmp_path, choose, tolerance):
    export(trained, tmp_path / "pocket.gguf", choose)
    tokens = torch.from_numpy(text[:64].astype(np.int64))[None]
    expected = trunk(trained, tokens, Pass.over(tokens))[0][0]
    with strata.load(tmp_path / "pocket.gguf", device="cpu") as engine:
        assert (engine.logits(tokens[0]) - expected).norm() / expected.norm() < tolerance
        assert engine.chat([{"role": "user", "content": "Return 1."}], max_tokens=4, temperature=0).tokens

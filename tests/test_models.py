"""Whole models against transformers' logits, and the promise that placement changes nothing."""

import numpy as np
import pytest
import torch
from devices import CUDA, HERE, load_on, row_errors, threads_on

from strata_nb.model.deltanet import delta_rule
from strata_nb.model.draft import write_small_model
from strata_nb.ops.products import floats

FIXTURES = HERE / "fixtures"
DEVICES = ["cpu", "emulated", CUDA]
FILES = ["qwen3moe", "qwen35moe", "qwen4exp-00002-of-00002", "qwen4exp-fused"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("device", DEVICES)
def test_logits_match_transformers(device, name):
    known = np.load(FIXTURES / f"{name.split('-')[0]}.npz")
    tokens = known["tokens"][: 21 if device == "emulated" else None]
    with load_on(device, FIXTURES / f"{name}.gguf", context=128, expert_cache=9, **threads_on(device)) as engine:
        assert row_errors(engine.model.reference(known["tokens"]), known["logits"]).max() < 1e-4
        for window in (7,) if device == "emulated" else (None, 1, 4, 7):
            errors = row_errors(engine.logits(tokens, window), known["logits"][: len(tokens)])
            assert errors.median() < 0.001 and errors.quantile(0.9) < 0.003


def linear_in_halves(x, weights, index=...):
    return x.half().float() @ floats(weights, index).half().float().reshape(-1, weights.shape[-1]).T


def settling_near_ties(model, routing):
    """The same, but a router whose logits are within 1% of their spread chooses as the engine did."""
    chosen = {moe.router.name: torch.from_numpy(each).long() for moe, each in zip(model.moes, routing, strict=False)}

    def linear(x, weights, index=...):
        out = linear_in_halves(x, weights, index)
        if (experts := chosen.get(weights.name)) is not None:
            out[-len(experts) :].scatter_add_(1, experts, 0.01 * out.std().expand(experts.shape))
        return out

    return linear


@pytest.mark.parametrize("name", ["qwen35moe", "qwen4exp-fused"])
@pytest.mark.parametrize("device", ["emulated", CUDA])
def test_a_long_chunk_matches_the_reference_in_half_precision(device, name, monkeypatch):
    """The fixtures are unquantised, so the engine would not read them this way by itself. Against transformers in
    float32, the rounding alone changes one of qwen35moe's experts, and with it every later row by 2.5%."""
    tokens = np.load(FIXTURES / f"{name.split('-')[0]}.npz")["tokens"][:66]
    for module in ("attention", "deltanet", "ngrams", "residual"):
        monkeypatch.setattr(f"strata_nb.model.{module}.linear", linear_in_halves)
    monkeypatch.setattr(
        "strata_nb.model.deltanet.delta_rule", lambda *x: delta_rule(*(each.half().float() for each in x[:3]), *x[3:])
    )
    with load_on(device, FIXTURES / f"{name}.gguf", context=128, expert_cache=9) as engine:
        engine.observers.append((reports := []).append)
        engine._windows.write(0, 0, tokens)
        engine._windows.fit(0, 66, rows=66)
        logits = engine._windows.logits(0, 66)
        monkeypatch.setattr("strata_nb.model.moe.linear", settling_near_ties(engine.model, reports[0].routing.experts))
        errors = row_errors(logits, engine.model.reference(tokens))
    assert errors.median() < 0.003 and errors.max() < 0.01


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_small_model(tmp_path_factory.mktemp("models") / "small.gguf")


@pytest.mark.parametrize("device", DEVICES)
def test_placement_never_changes_the_logits(device, small):
    slow = device == "emulated"
    tokens = np.random.default_rng(0).integers(256, size=5 if slow else 60)
    with load_on(device, small, context=64, expert_cache=64, **threads_on(device)) as engine:
        expected = engine.logits(tokens, window=1)
        for slots in (0, 1, 20) if slow else (0, 1, 2, 3, 20, 64):
            for share in (0, 0.5, 1):
                engine.tune(expert_cache=slots, pcie_frac=share)
                for window in [1 + slots % 5] if slow else range(1, 9):
                    assert torch.equal(engine.logits(tokens, window), expected), (slots, share, window)
        if not slow:
            engine.tune(expert_cache=20, pcie_frac=0.5, pool_workers=1, policy="lru")
            assert torch.equal(engine.logits(tokens, window=1), expected)
            stats = engine.generate(tokens[:4], 40, temperature=1, seed=0).stats
            assert min(stats.hit_rate, stats.pcie_share, stats.cpu_share) > 0.1


def test_the_small_model_depends_on_its_experts(small):
    with load_on("cpu", small) as engine:
        before = engine.logits(range(20))
        store = engine.stages[0].cache.store
        store.memory[store.homes[16] : store.homes[32]] = 0
        assert row_errors(engine.logits(range(20)), before).median() > 0.05


@pytest.mark.parametrize("device", DEVICES)
def test_a_long_chunk_does_not_depend_on_the_cache_or_on_what_copies(device, small, monkeypatch):
    tokens = np.random.default_rng(0).integers(256, size=70)
    with load_on(device, small, context=128, expert_cache=64) as engine:
        expected = engine.logits(tokens)
        assert row_errors(expected, engine.model.reference(tokens)).median() < 0.1
        for slots, rows_an_expert in [(7, 1000), (23, 0)]:  # the kernel, and the copy engine
            monkeypatch.setattr("strata_nb.decode.stage._ROWS_AN_EXPERT", rows_an_expert)
            engine.tune(expert_cache=slots)
            assert torch.equal(engine.logits(tokens), expected)


@pytest.mark.parametrize("device", ["emulated", CUDA])
def test_a_driver_that_will_not_pin(device, small, monkeypatch):
    options = {"max_tokens": 4, "temperature": 1, "seed": 0}
    with load_on(device, small, context=64, expert_cache=9) as engine:
        expected = engine.generate(range(12), **options).tokens
        monkeypatch.setattr(type(engine.device), "pin", lambda *_: None)
    with (
        pytest.warns(UserWarning, match="refused to pin"),
        load_on(device, small, context=64, expert_cache=9) as engine,
    ):
        reply = engine.generate(range(12), **options)
    assert reply.tokens == expected and reply.stats.pcie_share == 0 and reply.stats.cpu_share > 0

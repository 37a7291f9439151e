"""When the experts do not fit in RAM, it becomes a cache over the file, and the text stays the same."""

import numpy as np
import psutil
import pytest
import torch
from devices import CUDA, load_on, threads_on

import strata_nb as strata
from strata_nb.experts.store import Store
from strata_nb.ops.device import Device

TOKENS = np.random.default_rng(0).integers(256, size=400)
SAMPLED = {"temperature": 1, "seed": 0}


@pytest.fixture
def keep(monkeypatch):
    """The small model's experts are too few to single out with `ram`, so keep this many of each layer's 16."""

    def keep(count):
        monkeypatch.setattr(
            Store,
            "keep_within",
            lambda store, size: within(store, store.spare_bytes + 64 + count * int(store.layer_sizes.sum())),
        )

    within = Store.keep_within
    return keep


def check_homes(stage):
    """Every home holds its own expert, and no two overlap."""
    store, homes = stage.cache.store, stage.cache.homes.cpu().numpy()
    whole = Store(store.layers)
    whole.fill(Device())
    for expert in np.flatnonzero(homes >= 0):
        size = store.sizes[expert]
        assert torch.equal(store.memory[homes[expert] :][:size], whole.memory[whole.homes[expert] :][:size])
    assert (homes >= 0).sum() == len(set(homes[homes >= 0])) == store.kept * len(store.layers)


@pytest.mark.parametrize("cuts", ["auto", [2]])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_same_logits_and_tokens(small, keep, device, cuts):
    with load_on(device, small, context=512) as engine:
        logits, tokens = engine.logits(TOKENS), engine.generate(TOKENS[:9], 60, **SAMPLED).tokens
    for kept in (0, 2, 9):
        keep(kept)
        threads = threads_on(device) if kept == 2 else {}
        with load_on(device, small, context=512, layer_split=cuts, spec=3, **threads) as engine:
            for slots, share in [(0, 0.5), (30, 1), (12, 0.5)]:
                engine.tune(expert_cache=slots, pcie_frac=share)
                reply = engine.generate(TOKENS[:9], 60, **SAMPLED)
                assert reply.tokens == tokens and reply.stats.disk_reads > 0 and "read from disk" in str(reply.stats)
            assert torch.equal(engine.logits(TOKENS), logits)
            for stage in engine.stages:
                check_homes(stage)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_ram_need_not_hold_what_the_card_does(small, keep, device):
    keep(8)
    with load_on(device, small, context=512, expert_cache=40, pcie_frac=1) as engine:
        stats = engine.generate(TOKENS[:9], 100, **SAMPLED).stats
    assert stats.pcie_share > 0.1 and stats.disk_reads == 0


def test_on_the_emulated_gpu(small, keep):
    with load_on("emulated", small, context=128, expert_cache=64) as engine:
        expected = engine.logits(TOKENS[:6], window=3), engine.logits(TOKENS[:65])
    keep(5)
    with load_on("emulated", small, context=128, expert_cache=20, pcie_frac=1) as engine:
        assert torch.equal(engine.logits(TOKENS[:6], window=3), expected[0])
        check_homes(engine.stages[0])
        assert torch.equal(engine.logits(TOKENS[:65]), expected[1])


def available(monkeypatch, size):
    memory = psutil.virtual_memory()._replace(available=size)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


@pytest.fixture(scope="module")
def pocket():
    """The pocket model's reply, and a budget in which about half its experts fit."""
    with strata.load("pocket", device="cpu", context=64, prefix_cache=0) as engine:
        return engine.generate("def f", 30, **SAMPLED).tokens, engine.plan.ram - engine.store.nbytes // 2


@pytest.mark.parametrize("by_itself", [False, True])
def test_a_budget_is_kept(pocket, monkeypatch, by_itself):
    tokens, budget = pocket
    available(monkeypatch, 2 * budget)
    with strata.load("pocket", device="cpu", context=64, prefix_cache=0, ram="auto" if by_itself else budget) as engine:
        reply = engine.generate("def f", 30, **SAMPLED)
        assert engine.plan.ram <= budget and 0 < engine.plan.in_ram < engine.store.count / 2
    assert reply.tokens == tokens and reply.stats.disk_reads


def test_a_load_that_is_run_again_names_the_engine_that_holds_the_memory(pocket, small, monkeypatch):
    with strata.load(small, context=64, device="cpu"):
        for size in (2 * pocket[1], 1 << 20):
            available(monkeypatch, size)
            with pytest.raises(
                strata.BudgetError, match=r"<Engine small.gguf on cpu.* still holds [\d.]+ .iB of RAM.*close"
            ):
                strata.load("pocket", device="cpu", context=64, prefix_cache=0)


def test_more_ram_than_there_is():
    with pytest.raises(strata.BudgetError, match="ram is 1024000.00 GiB, but only"):
        strata.load("pocket", ram="1000TiB")

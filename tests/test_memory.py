"""Long chunks, the KV cache's formats and overflow, and the budget that they share with the experts."""

import inspect
import textwrap

import numpy as np
import pytest
import torch
from devices import CUDA, load_on, make_device, row_errors

import strata_nb as strata
from strata_nb.decode.prefill import chunk_ends
from strata_nb.engine.settings import KV_BITS
from strata_nb.model.attention import Attention
from strata_nb.model.config import RandomWeights, small_config
from strata_nb.model.draft import write_small_model
from strata_nb.ops.device import KvLayout, Span, standalone
from strata_nb.ops.memory import Extent
from strata_nb.ops.products import receive

GPUS = ["emulated", CUDA]
TOKENS = np.random.default_rng(0).integers(256, size=300)


@pytest.mark.parametrize("device", GPUS)
def test_cells_in_ram_give_the_same_bits(device, small):
    length, found = 65 if device == "emulated" else 300, []
    for resident in ("auto", 30):
        with load_on(device, small, context=512, kv_resident=resident, expert_cache=9) as engine:
            logits = engine.logits(TOKENS[:length])
            engine._windows.write(0, length, [7, 7])
            found.append(torch.cat([logits, engine._windows.logits(0, 2)]))
            assert any(len(each.bytes) for each in engine.device.overflows.values()) == (resident == 30)
    assert torch.equal(*found)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_chunked_and_whole_prompts_agree_on_a_trained_model(device):
    with load_on(device, "pocket", kv_resident=700) as engine:
        tokens = engine.tokenizer.encode(inspect.getsource(textwrap))[:1500]
        whole, in_windows = engine.logits(tokens), engine.logits(tokens, window=8)
        engine.device.limit = engine.device.limit._replace(rows=min(engine.device.limit.rows, 400))
        chunked, expected = engine.logits(tokens), engine.model.reference(np.array(tokens))
    errors = [row_errors(found, expected).median().item() for found in (whole, in_windows, chunked)]
    print("whole, in windows, chunked:", errors, "chunked against whole:", row_errors(chunked, whole).median())
    assert max(errors) < 0.02 and row_errors(chunked, whole).median() < 0.002


@pytest.mark.parametrize(("kv", "most"), [("int8", 0.01), ("k8v4", 0.12)])
@pytest.mark.parametrize("device", ["cpu", "emulated V100", *GPUS])
def test_attention_over_a_quantised_cache(device, kv, most):
    device, attention = make_device(device), Attention(small_config(), RandomWeights({}))
    program, x = standalone(device, rows=8), device.mapped("x", 8, 256).normal_()
    program.kv = KvLayout(*KV_BITS[kv])
    out = attention.record(program, receive(program, "x", x))
    device.stretch(Extent(8))
    device.build(program)()
    error = row_errors(out.terms.sum(1), attention.reference(x)).mean()
    device.close()
    assert most / 10 < error < most


@pytest.mark.parametrize("group", [2, 3, 9])
@pytest.mark.parametrize("device", ["emulated V100", *GPUS])
def test_dense_attention_over_a_long_chunk_whose_rows_do_not_fill_their_tiles(device, group):
    keys = {"indexer.top_k": 0, "head_count": 2 * group, "head_count_kv": 2}
    config = small_config(**{f"attention.{key}": value for key, value in keys.items()})
    device, attention = make_device(device), Attention(config, RandomWeights({}))
    program, x = standalone(device, rows=37), device.mapped("x", 37, 256).normal_()
    out = attention.record(program, receive(program, "x", x))
    device.stretch(Extent(37, 37))
    device.build(program)(Span(0, 37))
    errors = row_errors(out.terms.sum(1), attention.reference(x))
    device.close()
    assert errors.max() < 0.003


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_the_best_of_many_blocks(device, ties):
    device, blocks, budget = make_device(device), 9000, 512
    scores = torch.rand(blocks, generator=torch.Generator().manual_seed(0))
    scores = (scores * 2).floor() * (torch.arange(blocks) > 200) if ties else scores
    program, chosen = standalone(device, 1, position=4 * blocks), device.buffer("chosen", budget, dtype=torch.int32)
    args = {"window": program.window, "scores": device.buffer("scores", blocks).copy_(scores), "chosen": chosen}
    sizes = {"HEAD": 32, "GROUP": 1, "KEY_BITS": 16, "VALUE_BITS": 16, "INDEX_HEADS": 1, "RATIO": 4, "BUDGET": budget}
    program.launch("choose_blocks.cu:choose_blocks", 1, sizes, args | {"slab": 1})
    device.build(program)()
    assert chosen.tolist() == sorted(scores.argsort(descending=True, stable=True)[:budget].tolist())
    device.close()


def test_a_budget_below_the_dense_weights(small):
    with pytest.raises(strata.BudgetError, match=r"vram is 0.20 GiB, but this model needs 0.\d+ GiB before any expert"):
        load_on("emulated", small, vram="0.2GiB")
    with pytest.raises(strata.BudgetError, match=r"context of [\d,]+ would fit"):
        load_on("emulated", small, vram="0.6GiB", context=1 << 20, kv_resident=1 << 20)


def test_unused_context_takes_no_slots_and_a_long_chunk_gives_back_what_it_borrows(small):
    with load_on("emulated", small, context=4096) as engine:
        (stage,), device = engine.stages, engine.device
        stage.spare = device.needed(Extent(2048, 128, streaming=True))
        assert device.extent == Extent(2048).alone() and stage.cache.slots == engine.store.count
        assert stage.fit((2048,), rows=128) == stage.cache.slots == 0 and device.extent.streaming
        assert stage.fit((2048,), rows=0) == engine.store.count and device.extent == Extent(2048).alone()


def test_a_prompt_is_one_long_chunk_sooner_if_no_expert_must_stream(small):
    with load_on("emulated", small, context=512) as engine:

        def cuts(length):
            return chunk_ends(engine._windows, 0, 0, [length], length)

        assert cuts(64) == [64] and cuts(66) == [66]
        engine.stages[0].slots_at = lambda extent: engine.store.count // 2
        assert cuts(66) == [33, 66] and cuts(192) == [64, 128, 192] and cuts(193) == [193]


def test_a_long_chunk_borrows_the_drafters_slots_first(tmp_path):
    path = write_small_model(tmp_path / "model.gguf", mtp=True, block_count=4)
    with load_on("emulated", path, context=4096) as engine:
        (stage,), store = engine.stages, engine.store
        assert [3] in [arena.layers.tolist() for arena in stage.cache.arenas]
        for borrowed, trunk_is_whole in [(6, True), (24, False), (0, True)]:
            stage.slots_at = lambda extent, borrowed=borrowed: store.count - borrowed * bool(extent.rows)
            slots = stage.fit((2048,), rows=128)
            trunk, drafter = np.split(stage.cache.resident, [-store.per_layer])
            assert trunk.all() == trunk_is_whole and drafter.any() == trunk_is_whole and drafter.all() == (not borrowed)
            assert store.sizes[stage.cache.resident].sum() / store.sizes.mean() == pytest.approx(slots - 1, abs=2)


@pytest.mark.gpu
def test_closing_gives_the_card_back(small):
    free = []
    for _ in range(3):
        with load_on("cuda", small, context=512) as engine:
            engine.generate(TOKENS, 4)
        free.append(torch.cuda.mem_get_info()[0])
    assert free[2] >= free[1] - (2 << 20)


def test_a_saved_profile_warms_the_cache_at_the_start_and_after_a_reset(small, tmp_path):
    strata.save_profile(np.tile(np.arange(16.0), (5, 1)), tmp_path / "last.profile", mtp=True)
    with load_on("cpu", small, profile=tmp_path / "last.profile", expert_cache=20) as engine:
        for _ in range(2):
            assert engine.stages[0].cache.resident.reshape(5, 16)[:, 12:].all()
            engine.generate(TOKENS[:8], 20)
            engine.reset()
    with pytest.raises(strata.FileError, match="made for another model"):
        strata.load("pocket", profile=tmp_path / "last.profile")

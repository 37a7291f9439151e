"""Speculation never changes the text, whatever is drafted and however much of it is right."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from devices import CUDA, HERE, load_on, oracle, row_errors

import strata_nb as strata
from strata_nb.decode.drafters import Pacer, lookup
from strata_nb.decode.scheduler import DRAFT_VOCAB, draft_vocab
from strata_nb.decode.stage import Result

FIXTURES = HERE / "fixtures"
PROMPT = list(b"a prompt")
SAMPLED = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.02, "seed": 3}
PENALISED = SAMPLED | {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2}


@pytest.mark.parametrize("name", ["qwen4exp-fused", "qwen4exp-00001-of-00002"])
@pytest.mark.parametrize("device", ["cpu", "emulated", CUDA])
def test_draft_logits_match_transformers(device, name):
    known, length = np.load(FIXTURES / "qwen4exp.npz"), 4 if device == "emulated" else None
    with load_on(device, FIXTURES / f"{name}.gguf", context=128, expert_cache=9) as engine:
        found = engine.draft_logits(known["tokens"][:length])
    errors = row_errors(found, known["mtp_logits"][: len(found)])
    assert errors.median() < 0.001 and errors.quantile(0.9) < 0.003


@pytest.fixture(scope="module", params=["cpu", CUDA])
def loaded(request, small):
    with load_on(request.param, small, context=256, expert_cache=20) as engine:
        yield engine


@pytest.fixture
def engine(loaded):
    loaded.tune(spec=1, drafter="auto", spec_min_p=0)
    loaded.reset()
    return loaded


def state_of(engine):
    """The recurrent state, once a plain step has taken in what was accepted."""
    engine._windows.drain()
    engine._windows.logits(0, 1)
    return [state[0].cpu().clone() for name, state in engine.device.states.items() if name[-1] == "state"]


@pytest.mark.parametrize("options", [{"temperature": 0}, SAMPLED, PENALISED], ids=["greedy", "sampled", "penalised"])
def test_text_and_state_are_the_same_at_every_width(engine, options):
    expected = engine.generate(PROMPT, 60, **options).tokens
    state, rng = state_of(engine), np.random.default_rng(0)
    for width in range(2, 9):
        for drafter in ("mtp", "lookup", oracle(PROMPT + expected, lambda width=width: rng.integers(width))):
            engine.tune(spec=width, drafter=drafter)
            reply = engine.generate(PROMPT, 60, **options)
            assert reply.tokens == expected, (width, drafter)
            assert all(map(torch.equal, state_of(engine), state))
        assert 0 < reply.stats.accepted < reply.stats.drafted


def test_drafts_on_the_emulated_gpu(small):
    with load_on("emulated", small, context=256, expert_cache=20, spec=1) as engine:
        expected = engine.generate(PROMPT[:3], 8, **PENALISED).tokens
        for drafter in ("mtp", oracle(PROMPT[:3] + expected, lambda: 2)):
            engine.tune(spec=4, drafter=drafter)
            reply = engine.generate(PROMPT[:3], 3 if drafter == "mtp" else 8, **PENALISED)
            assert reply.tokens == expected[: len(reply.tokens)]
        assert reply.stats.accepted >= 4


@pytest.mark.parametrize("cut", range(3, 10))
def test_nothing_follows_an_end_inside_an_accepted_window(engine, cut):
    text = engine.generate(PROMPT, 30, **SAMPLED).tokens
    engine.generate(PROMPT, cut, **SAMPLED)
    state = state_of(engine)
    engine.tune(spec=8, drafter=oracle(PROMPT + text, lambda: 8))
    assert engine.generate(PROMPT, cut, **SAMPLED).tokens == text[:cut]
    assert all(map(torch.equal, state_of(engine), state))


def test_an_unsure_drafter_stops(engine):
    engine.tune(spec=4, drafter="mtp")
    sure = engine.generate(PROMPT, 20, temperature=0)
    engine.tune(spec_min_p=0.99)
    unsure = engine.generate(PROMPT, 20, temperature=0)
    assert unsure.tokens == sure.tokens and unsure.stats.drafted == 0 < sure.stats.drafted


def seconds_of(steady, waiting=0):
    return {"dense": steady / 1e3, "hits": 0, "link": 0, "waiting": waiting / 1e3}


def test_auto_gives_up_on_a_useless_drafter(engine, monkeypatch):
    def observe(pacer, report, real=Pacer.observe):  # so that the machine's load does not decide
        real(pacer, replace(report, seconds=seconds_of(3 + report.rows)))

    monkeypatch.setattr(Pacer, "observe", observe)
    engine.tune(spec="auto", drafter="mtp")
    assert engine.generate(PROMPT, 240, **SAMPLED).stats.drafted < 240


def paced(gains, seconds, parts=1, texts=1):
    """The widths and cuts that auto takes, if windows could gain so many tokens, and take `seconds`."""
    pacer, chosen = Pacer(True, None, None, 10, parts), Counter()
    for gain in gains:
        drafter, (rows, *_), _, cuts = pacer.choose([np.array([1])] * texts, [min(12, 16 // texts)] * texts)
        tokens = min(rows, gain)
        held = sum(tokens > cut for cut in cuts)
        counts = {
            "rows": rows,
            "tokens": tokens,
            "drafts": rows - 1,
            "accepted": tokens - 1,
            "cuts": cuts,
            "held": held,
        }
        results = dict.fromkeys(range(texts), Result(0, 0, rows, 0, [0] * tokens))
        pacer.observe(SimpleNamespace(results=results, seconds=seconds(rows, cuts, held), drafter=drafter, **counts))
        chosen[rows, *cuts] += 1
    return chosen


@pytest.mark.parametrize(
    ("right", "parts", "best"), [(0.78, 1, (4,)), (0.97, 1, (8,)), (0.02, 1, (1,)), (0.78, None, (12, 4, 8))]
)
def test_auto_finds_the_fastest_width_and_cut(right, parts, best):
    """The times are like those of two halves of an H200, in milliseconds. A fifth row costs far more than a fourth."""
    whole = dict(enumerate([4.8, 6.3, 7.1, 8.0, 10.9, 11.6, 12.3, 13.0], 1))

    def seconds(rows, cuts, held):
        if not cuts:
            return seconds_of(whole[rows])
        first, second, *_ = np.diff([0, *cuts, rows])
        return seconds_of(max(whole[first], whole[second] - 0.5) + 0.4 + 3.6 * held)

    assert paced(np.random.default_rng(0).geometric(1 - right, 400), seconds, parts).most_common(1)[0][0] == best


@pytest.mark.parametrize(("right", "misses"), [(0.76, 2.9), (0.76, 7), (0.2, 0)])
def test_auto_recovers_from_a_start_that_misleads(right, misses):
    """The times are like an H200's, with a plain window's `misses` at 12 GiB, on a slower host, and with none."""
    widths, start, counts = np.arange(1, 9), [1, 1, 1] if right > 0.5 else [8], np.zeros(8)
    steady, stalls = np.array([3.3, 4.6, 5.1, 5.5, 6.7, 7.2, 7.7, 8.2]), misses * widths**0.73
    for seed in range(8):
        gains = [*start, *np.random.default_rng(seed).geometric(1 - right, 300)]
        chosen = paced(gains, lambda rows, *_: seconds_of(steady[rows - 1], stalls[rows - 1]))
        counts += [chosen[(rows,)] for rows in widths]
    tokens, times = np.cumsum(right ** (widths - 1)), steady + stalls
    assert counts @ tokens / (counts @ times) / max(tokens / times) > 0.95


@pytest.mark.parametrize("right", [0.75, 0.2])
def test_auto_drafts_for_a_batch_if_that_pays(right):
    """The times are like those of four texts on an H200."""
    times, counts = np.array([5.6, 8.4, 10.9, 12.4]), np.zeros(4)
    for seed in range(8):
        gains = np.random.default_rng(seed).geometric(1 - right, 300)
        chosen = paced(gains, lambda rows, *_: seconds_of(times[rows - 1]), texts=4)
        counts += [chosen[(rows,)] for rows in range(1, 5)]
    tokens = np.cumsum(right ** np.arange(4))
    assert counts @ tokens / (counts @ times) / max(tokens / times) > 0.95


def test_a_drafter_that_returns_nonsense(engine):
    engine.tune(spec=3, drafter=lambda tokens, count: [999])
    with pytest.raises(strata.SettingError, match="token ids below 256"):
        engine.generate(PROMPT, 5)
    engine.tune(spec=1)
    assert len(engine.generate(PROMPT, 5).tokens) == 5


def test_a_side_file_of_another_model(small):
    with pytest.raises(strata.FileError, match="embedding_length is 128, and the model's is 256"):
        strata.load(small, mtp=FIXTURES / "mtp-qwen4exp.gguf")
    with pytest.raises(strata.FileError, match="general.architecture is qwen4exp"):
        strata.load(FIXTURES / "qwen3moe.gguf", mtp=FIXTURES / "mtp-qwen4exp.gguf")


def test_without_an_mtp_layer_drafts_come_from_lookup():
    with pytest.warns(UserWarning, match="no MTP layer"), strata.load(FIXTURES / "qwen3moe.gguf", spec=4) as engine:
        assert engine.generate([1, 2, 3, 4] * 5, 60, temperature=0).stats.drafter == "lookup"
        with pytest.raises(strata.SettingError, match="no MTP layer"):
            engine.tune(drafter="mtp")


def test_lookup_follows_the_longest_match():
    assert lookup(np.array([1, 2, 3, 4, 5, 9, 2, 3, 4, 6, 1, 2, 3, 4]), 2) == [5, 9]
    assert lookup(np.array([1, 2, 3, 9, 2, 3]), 2) == []
    assert lookup(np.array([7] * 5), 3) == [7, 7, 7]
    assert Pacer(False, lookup, 4, 10).choose([np.array([1, 2])], [8]) == ("", [1], [[]], ())


def test_the_draft_head_grows_for_other_scripts():
    assert draft_vocab(np.array([5, 248046, 7]), 248320) == DRAFT_VOCAB
    assert draft_vocab(np.array([5, 150000, 160000]), 248320) == 248320


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_pocket_model_drafts_well_on_text_it_never_saw(device):
    with load_on(device, "pocket") as engine:
        tokens = engine.tokenizer.encode(Path(__file__).read_text())[:600]
        agreement = (engine.draft_logits(tokens).argmax(1) == engine.logits(tokens)[1:].argmax(1)).float().mean()
        print(f"first drafts accepted: {agreement:.3f}")
        assert agreement >= 0.5
        for options in ({"temperature": 0}, SAMPLED):
            texts = set()
            for width in [*range(1, 9), "auto"]:
                engine.tune(spec=width)
                texts.add(tuple(engine.generate(tokens[:50], 80, ignore_eos=True, **options).tokens))
            assert len(texts) == 1

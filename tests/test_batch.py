"""Requests that share windows come out as they would alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import numpy as np
import pytest
from devices import CUDA, load_on

import strata_nb as strata

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(256, size=length).tolist() for length in (5, 60, 1, 33, 18, 47, 9, 26, 3)]
OPTIONS = [
    {"temperature": 0, "max_tokens": 40},
    {"temperature": 0.9, "top_p": 0.9, "seed": 1, "max_tokens": 7},
    {"temperature": 1, "top_k": 30, "seed": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "max_tokens": 25},
] * 3


@pytest.fixture(scope="module", params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def alone(device, small):
    with load_on(device, small, context=512, spec=1) as engine:
        yield engine


@pytest.fixture(scope="module", params=[3, 8])
def engine(request, device, small):
    with load_on(device, small, context=512, expert_cache=20, batch=request.param, kv_resident=40) as engine:
        yield engine


@pytest.mark.parametrize(("spec", "drafter"), [(1, "auto"), (3, "mtp"), (8, "mtp"), (4, "lookup"), ("auto", "auto")])
def test_threads_with_their_own_options_get_their_own_text(alone, engine, spec, drafter):
    expected = [alone.generate(prompt, **options).tokens for prompt, options in zip(PROMPTS, OPTIONS, strict=True)]
    engine.tune(spec=spec, drafter=drafter)
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        replies = threads.map(lambda prompt, options: engine.generate(prompt, **options), PROMPTS, OPTIONS)
    assert [reply.tokens for reply in replies] == expected


def test_a_list_of_prompts_shares_windows_with_drafts(alone, engine):
    expected = [alone.generate(prompt, **OPTIONS[2]).tokens for prompt in PROMPTS]
    known, rng = [prompt + tokens for prompt, tokens in zip(PROMPTS, expected, strict=True)], np.random.default_rng(0)

    def drafter(tokens, count):
        text = next(text for text in known if text[: len(tokens)] == tokens.tolist())
        return [*text[len(tokens) :][: rng.integers(count + 1)], 0]

    engine.tune(spec=4, drafter=drafter)
    engine.observers.append((reports := []).append)
    replies = engine.generate(PROMPTS, **OPTIONS[2])
    engine.observers.clear()
    assert [reply.tokens for reply in replies] == expected and all(reply.stats.accepted for reply in replies)
    assert max(len(report.results) for report in reports) == engine.settings.batch


def test_the_drafter_guesses_as_well_in_a_batch(device):
    texts = ["def read(path):", "import os\nimport sys\n", "class Stack:\n    def __init__(self"]
    with load_on(device, "pocket", batch=3, spec=4, drafter="mtp", context=256, pool_workers=2) as engine:
        alone = [engine.generate(text, 30, temperature=0, ignore_eos=True) for text in texts]
        engine.reset()
        together = engine.generate(texts, 30, temperature=0, ignore_eos=True)
    assert [(each.text, each.stats.accepted) for each in together] == [
        (each.text, each.stats.accepted) for each in alone
    ]


def test_a_batch_on_the_emulated_gpu(small):
    prompts = [PROMPTS[4] + [1, 2, 3], PROMPTS[2]]  # the first is long enough for the indexer to choose
    with load_on("emulated", small, context=64, batch=2, spec=2, expert_cache=20) as engine:
        together = engine.generate(prompts, 3, temperature=1, seed=0)
        assert [each.tokens for each in together] == [
            engine.generate(each, 3, temperature=1, seed=0).tokens for each in prompts
        ]


def test_a_stream_that_is_closed_frees_its_place_even_in_its_prompt(alone, device, small):
    with load_on(device, small, context=2048, spec=1) as engine:
        engine.device.limit = engine.device.limit._replace(rows=min(engine.device.limit.rows, 256))
        stream, chunks = engine.stream([7] * 2000, 40), []
        engine.observers.append(lambda report: (chunks.append(report), stream.close()))
        (reader := threading.Thread(target=list, args=(stream,))).start()
        reader.join()
        assert stream.reply.tokens == [] and 0 < len(chunks) < 5
        assert engine.generate(PROMPTS[0], **OPTIONS[0]).tokens == alone.generate(PROMPTS[0], **OPTIONS[0]).tokens


def test_one_thread_reads_several_streams_by_turns(device):
    with load_on(device, "pocket", batch=2, context=64) as engine:
        streams = [engine.stream(text, 20, temperature=0, ignore_eos=True) for text in ("def f(", "import")]
        list(zip_longest(*streams))
        assert [stream.reply.text for stream in streams] == [
            engine.generate(stream.prompt, 20, temperature=0, ignore_eos=True).text for stream in streams
        ]


def test_one_bad_prompt_refuses_the_whole_list(engine):
    with pytest.raises(strata.PromptError, match="empty"):
        engine.generate([[1], []])
    assert len(engine.generate([[1], [2]], 2)) == 2


def test_idle_slots_give_their_memory_back_to_a_lone_request(small):
    with load_on("cpu", small, context=512, batch=4, expert_cache=20) as engine:
        engine.stages[0].spare = engine.device.needed(engine.device.extent._replace(texts=()))
        engine.generate(PROMPTS[:4], 4)
        assert np.count_nonzero(engine.device.extent.texts) == 4
        engine.generate([1, 2], 4)
        assert np.count_nonzero(engine.device.extent.texts) == 1

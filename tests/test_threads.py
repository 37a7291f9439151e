"""One engine among threads, with Stop, with close, and with a user's code that misbehaves."""

import gc
import itertools
import re
import sys
import threading
import time
import weakref
from concurrent.futures import Future

import numpy as np
import pytest
from devices import CUDA, load_on
from tqdm.auto import tqdm

import strata_nb as strata
from strata_nb.weights.gguf import ModelFile

PROMPTS, SAMPLED = [[1, 2, 3], [4, 5]], {"temperature": 1, "seed": 3}
SETTINGS = {"context": 1024, "expert_cache": 20, "pool_workers": 1, "spec": 2}
WATCHED = re.compile(r"strata_nb.(decode|engine)|threading.py|concurrent")
SHAPES = {"one": {}, "batch": {"batch": 2}, "split": {"layer_split": [2], "batch": 2}}


@pytest.fixture(scope="module", params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=SHAPES)
def loaded(request, device, small):
    with load_on(device, small, **SETTINGS | SHAPES[request.param]) as engine:
        yield engine


@pytest.fixture
def engine(loaded):
    yield loaded
    loaded.observers.clear()
    loaded.tune(policy="heat", pcie_frac="auto", expert_cache=20, pool_workers=1, spec=2)


def sample(engine, count=4, prompts=PROMPTS):
    return [reply.tokens for reply in engine.generate(prompts, count, **SAMPLED)]


def beside(work, *arguments):
    """Its future, from a thread that cannot hold up the suite if it hangs."""

    def run():
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    future = Future()
    threading.Thread(target=run, daemon=True).start()
    return future


def stopped_at(work, is_the_place):
    """Raise KeyboardInterrupt as a function begins or a C call returns, which is where Python looks for signals."""

    def watch(frame, event, _):
        code = frame.f_code
        watched = WATCHED.search(code.co_filename) and code.co_name != "<genexpr>"
        if event in ("call", "c_return") and watched and is_the_place((code, frame.f_lineno, event)):
            raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_stop_at_each_line_leaves_the_engine_to_other_threads(engine):
    count = 4 if engine.device.is_gpu else 2  # a card runs a window ahead, which takes more tokens to reach
    expected, places = sample(engine, count), {}
    stopped_at(lambda: sample(engine, count), lambda place: places.setdefault(place))
    stops = 0
    for place in places:
        stops += stopped_at(lambda: sample(engine, count), place.__eq__)
        assert beside(sample, engine, count).result(60) == expected, place
    assert stops > 0.9 * len(places) > 150


def test_no_thread_waits_for_a_lock_that_stop_left_in_tqdm(engine):
    with tqdm.get_lock():
        tokens = beside(sample, engine, 2, [[1] * 300]).result(60)
    assert tokens == sample(engine, 2, [[1] * 300])


def test_nor_does_a_split_that_is_loading(small):
    with tqdm.get_lock():
        engine = beside(lambda: load_on("cpu", small, **SETTINGS | SHAPES["split"])).result(60)
    with engine:
        assert len(engine.layers) == 2


def test_an_observer_may_tune_and_no_more(engine):
    expected, slots = sample(engine, 8), itertools.count()
    engine.observers.append(lambda _: engine.tune(expert_cache=next(slots)))
    assert sample(engine, 8) == expected and engine.settings.expert_cache > 3
    for misuse in (engine.close, engine.reset, lambda: sample(engine)):
        engine.observers[:] = [lambda _, misuse=misuse: misuse()]
        with pytest.raises(strata.StrataError, match="may tune"):
            sample(engine)
    engine.observers.clear()
    assert sample(engine, 8) == expected


class Fails:
    """A policy, until its last call."""

    def __init__(self, calls):
        self.calls = calls

    def update(self, used):
        self.calls -= 1
        return used / (self.calls != 0 or 1 / 0)


def test_a_policy_or_an_observer_that_raises_ends_only_the_replies_under_way(engine):
    prompts = [list(range(40)), [7]]
    expected = sample(engine, prompts=prompts)
    for calls in (1, 11, 13):
        engine.reset()
        engine.tune(policy=Fails(calls))
        with pytest.raises(ZeroDivisionError):
            sample(engine, prompts=prompts)
        engine.tune(policy="lru")
        assert sample(engine, prompts=prompts) == expected
    engine.observers.append(lambda report: 1 / (not report.tokens))
    with pytest.raises(ZeroDivisionError):
        sample(engine, prompts=prompts)
    engine.observers.clear()
    assert sample(engine, prompts=prompts) == expected


def test_a_rule_that_fails_at_once_is_not_kept(engine):
    expected, settings = sample(engine), engine.settings
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            engine.tune(pcie_frac=Fails(1), policy="lru")
    assert engine.settings == settings and sample(engine) == expected


def test_tuning_between_the_chunks_of_a_prompt(engine):
    prompts = [[1], np.random.default_rng(0).integers(256, size=530).tolist()]
    expected, turns = sample(engine, prompts=prompts), itertools.count()
    engine.reset()

    def tune(_):
        turn = next(turns)
        engine.tune(expert_cache=turn * 7 % 30, pool_workers=1 + turn % 2, spec=1 + turn % 3, policy="lru")

    engine.observers.append(tune)
    assert sample(engine, prompts=prompts) == expected


def test_a_stream_that_is_dropped_in_the_queue_never_runs(engine):
    expected, batch = sample(engine, 30)[0], engine.settings.batch
    queued, rows = engine.stream([9] * 8, 5), []

    def drop(report):
        rows.append(report.rows)
        if len(rows) == batch:
            reader = beside(list, queued)
            while not queued._generation.reader:
                time.sleep(0.001)
            queued.close()
            assert reader.result(60) == []

    engine.observers.append(drop)
    assert sample(engine, 30, PROMPTS[:batch])[0] == expected and queued.reply.tokens == []
    assert sample(engine, 30)[0] == expected and 8 not in rows


def test_logits_get_a_turn_before_the_requests_that_wait(engine):
    expected, rows, asked = sample(engine, 3, PROMPTS * 3), [], []

    def ask(report):
        rows.append(report.rows)
        if not asked:
            asked.append(beside(engine.logits, range(7)))
            while not engine._turns._gate.locked():
                time.sleep(0.001)

    engine.observers.append(ask)
    assert sample(engine, 3, PROMPTS * 3) == expected and len(asked[0].result(60)) == 7
    assert rows.index(7) <= 3


@pytest.mark.parametrize("reloads", [False, True])
def test_close_ends_other_threads_streams_and_the_stages_threads(device, small, reloads):
    before, windows = set(threading.enumerate()), threading.Semaphore(0)
    engine = load_on(device, small, **SETTINGS | SHAPES["split"])
    lanes = [each for each in set(threading.enumerate()) - before if each.name == "strata_nb stage"]
    memories = [weakref.ref(stage.cache.store.memory) for stage in engine.stages]
    engine.observers.append(lambda _: windows.release())
    unread, readers = engine.stream([1], 5), [beside(sample, engine, 1000, [[first]]) for first in range(3)]
    assert windows.acquire(timeout=60)
    engine.reload(ModelFile(small), engine.settings) if reloads else engine.close()
    for reader in (*readers, beside(list, unread)):
        with pytest.raises(strata.StrataError, match="closed"):
            reader.result(60)
    gc.collect()
    assert (
        len(lanes) == 2 and not any(lane.is_alive() for lane in lanes) and [each() for each in memories] == [None] * 2
    )
    engine.close()


def test_an_engine_that_is_dropped_is_collected(device, small):
    engine = load_on(device, small, **SETTINGS | SHAPES["split"])
    sample(engine)
    held = [weakref.ref(each) for each in (engine, *engine.stages)]
    del engine
    gc.collect()
    assert [each() for each in held] == [None] * 3


def test_a_policy_that_cannot_be_copied_to_the_stages_is_refused(device, small):
    with load_on(device, small, **SETTINGS | SHAPES["split"]) as engine:
        with pytest.raises(strata.SettingError, match="copy of your Fails"):
            engine.tune(policy=Fails(threading.Lock()))
        assert engine.settings.policy == "heat"

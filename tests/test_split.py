"""However the layers are split, over one process or two, the text is that of one stage."""

import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from devices import CUDA, HERE, load_on, oracle

import strata_nb as strata
from strata_nb.decode.drafters import Pacer

PROMPT = list(b"a prompt for stages")
PENALISED = {"temperature": 0.8, "seed": 3, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
SETTINGS = {"context": 1024, "expert_cache": 20}
TOKENS = np.random.default_rng(0).integers(256, size=300)


@pytest.fixture(scope="module", params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def one(device, small):
    with load_on(device, small, **SETTINGS, spec=1) as engine:
        yield engine


@pytest.fixture(scope="module", params=[[2], [1, 3]], ids=["two", "three"])
def split(request, device, small):
    with load_on(device, small, **SETTINGS, layer_split=request.param, batch=2) as engine:
        yield engine


def test_logits_are_those_of_one_stage(one, split):
    assert torch.equal(split.logits(TOKENS[:40], window=5), one.logits(TOKENS[:40], window=1))
    assert torch.equal(split.logits(TOKENS), one.logits(TOKENS))  # one long chunk on a card
    for engine in (one, split):
        engine.tune(spec=4, drafter="mtp")
    assert torch.equal(split.draft_logits(TOKENS[:9]), one.draft_logits(TOKENS[:9]))


@pytest.mark.parametrize("parts", [1, 2, "auto"])
def test_tokens_are_those_of_one_stage(one, split, parts):
    one.tune(spec=1)
    expected, rng = one.generate(PROMPT, 50, **PENALISED).tokens, np.random.default_rng(0)
    split.observers.append((reports := []).append)
    for width in (1, 2, 3, 4, 6, 8, "auto"):
        for drafter in ("mtp", oracle(PROMPT + expected, lambda: rng.integers(14))):
            split.tune(spec=width, drafter=drafter, pipeline_windows=parts)
            assert split.generate(PROMPT, 50, **PENALISED).tokens == expected, (width, drafter)
    split.observers.clear()
    held = {report.held > 0 for report in reports if report.cuts}
    assert held == {1: set(), 2: {False, True}}.get(parts, held)


@pytest.mark.parametrize("width", [2, 4, 5])
def test_a_window_of_three_parts_may_fail_at_any_row(one, split, width, monkeypatch):
    one.tune(spec=1)
    expected, rights = one.generate(PROMPT, 120, **PENALISED).tokens, itertools.cycle(range(12))
    monkeypatch.setattr(Pacer, "observe", lambda *_: None)  # so that the machine's load does not decide
    split.tune(spec=width, drafter=oracle(PROMPT + expected, lambda: next(rights)), pipeline_windows=2)
    split.observers.append((reports := []).append)
    assert split.generate(PROMPT, 120, **PENALISED).tokens == expected
    split.observers.clear()
    assert {report.held for report in reports if len(report.cuts) == 2} == {0, 1, 2}


def test_a_second_turn_after_a_failed_guess_reads_only_what_is_new(one, split):
    one.tune(spec=1)
    answer = one.generate(PROMPT, 11, **PENALISED).tokens
    split.tune(spec=3, pipeline_windows=2, drafter=oracle(PROMPT + answer, lambda: 4))
    assert split.generate(PROMPT, 11, **PENALISED).tokens == answer
    split.generate([9, 9, 9], 3)
    again = split.generate(PROMPT + answer + [7], 20, **PENALISED)
    assert again.stats.prefilled == 2 and again.tokens == one.generate(PROMPT + answer + [7], 20, **PENALISED).tokens


def test_a_batch_over_stages(one, split):
    split.tune(spec=3, drafter="mtp")
    prompts = [PROMPT, PROMPT[3:], [5]]
    assert [each.tokens for each in split.generate(prompts, 20, **PENALISED)] == [
        one.generate(prompt, 20, **PENALISED).tokens for prompt in prompts
    ]


def test_pipelined_stages_share_a_pool_of_several_threads(one, device, small):
    with load_on(device, small, **SETTINGS, layer_split=[1, 3], spec=3, pipeline_windows=2, pool_workers=2) as engine:
        assert torch.equal(engine.logits(TOKENS), one.logits(TOKENS))
        one.reset()
        assert engine.generate(PROMPT, 50, **PENALISED).tokens == one.generate(PROMPT, 50, **PENALISED).tokens


def test_a_stage_holds_only_its_own_layers(split):
    for stage, layers in zip(split.stages, split.layers, strict=True):
        numbers = set(map(int, re.findall(r"blk\.(\d+)\.", repr(list(stage.device.held)))))
        assert numbers == {*layers, *[4] * (layers.stop == 4)} and stage.device.pool is split.device.pool
    assert sum(stage.cache.store.count for stage in split.stages) == split.store.count
    assert sum(stage.cache.slots for stage in split.stages) == 20


def test_stages_on_the_emulated_gpu(small):
    with load_on("emulated", small, **SETTINGS, spec=1) as engine:
        expected = engine.generate(PROMPT[:2], 8, **PENALISED).tokens
    drafter, rights = oracle(PROMPT[:2] + expected, lambda: next(rights)), iter([1, *[5] * 9])
    with load_on("emulated", small, **SETTINGS, layer_split=1, spec=2, pipeline_windows=2, drafter=drafter) as engine:
        reply = engine.generate(PROMPT[:2], 8, **PENALISED)
    assert reply.tokens == expected and reply.stats.accepted >= 4


@pytest.mark.gpu
def test_pipelined_chunks_give_the_tokens_of_the_same_chunks_in_one_stage(small, monkeypatch):
    monkeypatch.setattr("strata_nb.decode.prefill.chunk_ends", lambda *_: [*range(100, 1000, 100), 1000])
    prompt, found = np.resize(TOKENS, 1000), []
    for cuts in ("auto", [2], [1, 2, 3]):
        with load_on("cuda", small, context=2048, expert_cache=20, layer_split=cuts, kv_resident=450) as engine:
            found.append(engine.generate(prompt, 30, **PENALISED).tokens)
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("cpu", {"layer_split": [3, 2]}, "must rise"),
        ("cpu", {"layer_split": [4]}, "from 1 to at most 3"),
        ("cpu", {"layer_split": [0]}, "first layer of each later stage"),
        ("cpu", {"device": ["cpu"] * 3, "layer_split": [2]}, "a cut for each"),
        ("cpu", {"device": ["cpu"] * 5}, "4 layers cannot be split over 5"),
        ("cpu", {"device": ["cpu", "cuda:7"]}, "device is cuda:7, but torch sees"),
        ("cpu", {"device": "cpu,cpu", "vram": "1GiB,1GiB,1GiB"}, "vram lists 3, but there are 2 stages"),
        ("emulated", {"layer_split": [1], "vram": ["1GiB", "0.2GiB"]}, "this stage needs .* before any expert"),
    ],
)
def test_a_wrong_split_is_refused_before_loading(small, monkeypatch, kind, settings, message):
    monkeypatch.setattr("strata_nb.experts.store.Store.fill", lambda *_: pytest.fail("it began to load"))
    with pytest.raises(strata.StrataError, match=message):
        load_on(kind, small, **settings)


def test_auto_keeps_to_one_card_when_all_fits_on_it(small, monkeypatch):
    monkeypatch.setattr("devices.EmulatedGpu.identity", property(id))
    with load_on("emulated", small, device=[0, 1], context=64) as engine:
        assert engine.layers == [range(4)]


def test_two_ranks_under_torchrun(one, device, small):
    one.tune(spec=1)
    one.reset()  # a prefix left by an earlier test would cut the prompt otherwise than the ranks do
    expected = [one.generate(prompt, 30, **PENALISED).tokens for prompt in (PROMPT, TOKENS)]
    task = json.dumps({"prompts": [PROMPT, TOKENS.tolist()], "options": PENALISED, "expected": expected})
    launch = [sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    done = subprocess.run(
        [*launch, HERE / "ranks.py", small, device, task],
        env=on_loopback(),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    errors = ["SettingError", "SettingError", "TypeError", "StrataError"]
    assert json.loads(done.stdout) == {
        "tokens": [expected] * 3,
        "layers": [[0, 1]],
        "held": [0, 1, 2],
        "errors": errors,
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_loopback(**more):
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | more


@pytest.mark.skipif(sys.platform != "linux", reason="needs signals")
@pytest.mark.parametrize(("victim", "sign"), [(1, "SIGKILL"), (1, "SIGSTOP"), (0, "SIGSTOP")])
def test_a_rank_that_dies_or_stalls_ends_the_other(small, victim, sign):
    """Without torchrun, which would end the survivor itself."""
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command, pipes = [sys.executable, "-P", HERE / "ranks.py", small, "cpu"], {"stdout": -1, "stderr": -1, "text": True}
    ranks = [subprocess.Popen(command, env=on_loopback(RANK=str(rank), **group), **pipes) for rank in range(2)]
    try:
        assert ranks[0].stdout.readline() == "generating\n"
        ranks[victim].send_signal(getattr(signal, sign))
        _, errors = ranks[1 - victim].communicate(timeout=60)
        assert ranks[1 - victim].returncode and "Another rank has died" in errors
    finally:
        for rank in ranks:
            rank.kill()

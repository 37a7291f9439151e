"""The lab on a split, on a batch, and with experts on the disk; and what it says before loading."""

from unittest import mock

import numpy as np
import pytest
from devices import EmulatedGpu

import strata_nb as strata
from strata_nb.cli import main
from strata_nb.experts.store import Store
from strata_nb.weights.gguf import ModelFile
from strata_nb.weights.hub import POCKET

PROMPTS, SAMPLED = [[1, 2, 3], [4, 5]], {"temperature": 1, "seed": 3}
SETTINGS = {"device": "cpu", "context": 256, "expert_cache": 20, "pool_workers": 1, "spec": 3}
SHAPES = {"split": {"layer_split": [2], "pipeline_windows": 2}, "batch": {"batch": 2}, "low RAM": {}}


@pytest.fixture(scope="module", params=SHAPES)
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def engine(shape, small):
    within = Store.keep_within

    def keep_four(store, _):
        within(store, store.spare_bytes + 64 + 4 * int(store.layer_sizes.sum()))

    with (
        mock.patch.object(Store, "keep_within", keep_four if shape == "low RAM" else within),
        strata.load(small, **SETTINGS | SHAPES[shape]) as engine,
    ):
        yield engine


def test_a_trace_replays_and_gives_a_profile(engine, shape, tmp_path):
    engine.generate([9], 5)
    resident, reports = engine.resident(), []
    with strata.record(engine) as trace, mock.patch.object(engine, "observers", [*engine.observers, reports.append]):
        engine.generate(PROMPTS, 20, **SAMPLED)
        engine.tune(expert_cache=30, policy="lru")
        engine.generate(PROMPTS, 20, **SAMPLED)
    engine.tune(expert_cache=20, policy="heat")
    assert np.array_equal(trace.counts, [report.counts for report in reports])
    assert np.array_equal(trace.windows[0].refilled, resident.ravel())
    trace.save(tmp_path / "trace")
    counts = strata.replay(strata.load_trace(tmp_path / "trace", engine)).counts
    assert np.array_equal(counts.sum(1), trace.counts.sum(1))
    assert counts[:, 0].sum() == pytest.approx(trace.counts[:, 0].sum(), rel=0 if shape == "batch" else 0.2)

    scores = np.zeros_like(trace.profile())
    scores[:, 13:15] = 1
    strata.save_profile(scores, tmp_path / "profile", mtp=True)
    with strata.load(engine.path, **SETTINGS | SHAPES[shape], ram="2GiB", profile=tmp_path / "profile") as warm:
        assert warm.resident()[:, 13:15].all()


def test_sweep_and_compare(engine):
    settings, layers = engine.settings, [[span.start, span.stop] for span in engine.layers]
    results = strata.sweep(engine, [1, 2], max_tokens=6, repeats=1, warmups=0, expert_cache=[0, 30], context=[256, 64])
    assert results.complete and results.same_text and [arm.error for arm in results.arms] == [""] * 4
    assert all(arm.setup["layers"] == layers for arm in results.arms) and results.json()
    assert strata.compare(engine, list(range(12)), window=4, layer_split=[1], batch=1).kl == 0
    assert engine.settings == settings


def test_the_dashboard_beside_a_cell(engine, shape):
    expected = [reply.tokens for reply in engine.generate(PROMPTS, 30, **SAMPLED)]
    panel = strata.dashboard(engine, "1 2 3", max_tokens=30, **SAMPLED)
    try:
        panel.start()
        assert engine.generate(PROMPTS[1], 30, **SAMPLED).tokens == expected[1] and panel.wait().tokens == expected[0]
        assert not panel.error and all(
            point.rows <= 9 if shape == "split" else point.rows <= 3 for point in panel.monitor.points
        )
        assert ("disk reads" in panel.figures.value) == (shape == "low RAM")
        assert ("pipeline_windows" in panel.controls.named) == (shape == "split")
        if shape == "split":
            panel.controls.named["pipeline_windows"].slider.value = 1
            assert engine.settings.pipeline_windows == 1
    finally:
        panel.close()


@pytest.fixture
def unread(monkeypatch):
    monkeypatch.setattr(Store, "fill", lambda *_: pytest.fail("it began to load"))


def test_inspect_gives_the_plan_that_load_makes(small):
    with strata.load(small, **SETTINGS, layer_split=[2], ram="1GiB") as engine:
        plans = engine._split.plans
    found = strata.inspect(small, **SETTINGS, layer_split=[2], ram="1GiB")
    assert found.plans == plans and "layers 2 to 3 on cpu" in found._repr_html_()
    assert sum(part.total() for part in found.sizes.values()) == sum(
        tensor.data.nbytes for tensor in ModelFile(small).tensors.values()
    )


def test_inspect_refuses_torchrun(unread, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(strata.SettingError, match="without torchrun"):
        strata.inspect("pocket", device="cpu")
    assert strata.inspect("pocket", device="cpu", layer_split="off").plans


def test_inspect_from_the_command_line(unread, capsys):
    main(["inspect", "pocket", "--device", "cpu", "--mtp", "OFF"])
    shown = capsys.readouterr().out
    assert POCKET.name in shown and "no MTP layer" in shown and "predict does not know the cpu" in shown
    main(["inspect", "pocket", "--device", "cpu", "--ram", "1MiB"])
    assert "It does not fit" in capsys.readouterr().out


@pytest.mark.parametrize("cuts", ["auto", [2]])
@pytest.mark.parametrize("card", ["NVIDIA GeForce RTX 5070", "NVIDIA T4"])
def test_inspect_says_what_predict_does_not_know(small, unread, monkeypatch, card, cuts):
    monkeypatch.setattr(EmulatedGpu, "name", card)
    monkeypatch.setattr("strata_nb.engine.site.open_device", lambda _: EmulatedGpu())
    found = strata.inspect(small, context=64, expert_cache=10, layer_split=cuts)
    if "T4" in card:
        assert not found.prediction and "does not know the NVIDIA T4" in str(found)
    else:
        assert found.prediction.slots <= 10 and "only a rough guess" in str(found), str(found)

"""The dashboard's logic, with no browser, and the scripts that measure the lab on a GPU."""

import base64
import gc
import json
import runpy
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import strata_nb as strata
from strata_nb.experts.jobs import Rates
from strata_nb.experts.policies import Lru
from strata_nb.lab.dashboard import Dashboard
from strata_nb.lab.rig import LIVE
from strata_nb.model.draft import write_small_model

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
SAMPLING = {"temperature": 1, "seed": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_small_model(tmp_path_factory.mktemp("lab") / "small.gguf")


@pytest.fixture
def engine(model):
    with strata.load(model, device="cpu", context=512, pool_workers=1, spec=1) as engine:
        yield engine


@pytest.fixture
def panel(engine):
    panel = strata.dashboard(engine, max_tokens=40, **SAMPLING)
    yield panel
    panel.close()


def drawn(chart, trace, key="y"):
    array = json.loads(chart.frame)["traces"][trace][key]
    return np.frombuffer(base64.b64decode(array["bdata"]), array["dtype"])


def test_it_shows_the_engines_own_counts(engine, panel):
    panel.start()
    reply, points = panel.wait(), list(panel.monitor.points)
    assert reply.tokens == engine.generate([1, 2, 3], 40, **SAMPLING).tokens
    assert " ".join(map(str, reply.tokens)) in panel.text.value
    windows = np.diff([0, *(point.clock for point in points)]) * [point.decode_tps for point in points]
    assert np.average([point.shares[0] for point in points], weights=windows) == pytest.approx(reply.stats.hit_rate)
    assert (drawn(panel.chart, -1, "z") > 0).sum() == reply.stats.expert_cache == 16


@pytest.mark.filterwarnings("ignore:.*no MTP layer")
def test_every_live_setting_has_a_control_that_works_both_ways(engine, panel):
    controls = panel.controls.named
    assert controls.keys() == set(LIVE) - {"pipeline_windows"}
    values = {"pcie_frac": 0.3, "expert_cache": 40, "tail_skip": 1, "link_gbs": 3, "spec": 3, "spec_min_p": 0.25}
    for name, value in values.items():
        controls[name].slider.value = value
    controls["policy"].menu.value = "lru"
    assert vars(engine.settings).items() >= (values | {"policy": "lru"}).items()
    controls["pcie_frac"].menu.value = "auto"
    assert engine.settings.pcie_frac == "auto"

    panel.start()
    panel.wait()
    engine.tune(expert_cache=12, policy=(policy := Lru()))
    tuned = engine.settings
    panel.start()
    panel.wait()
    assert (controls["expert_cache"].slider.value, controls["policy"].menu.value) == (12, "Lru")
    assert engine.settings is tuned and "policy=Lru" in panel.chart.frame
    for choice in ("heat", "Lru"):
        controls["policy"].menu.value = choice
    assert engine.settings.policy is policy


def test_the_prediction_follows_the_card(panel):
    panel.start()
    panel.wait()
    slower = drawn(panel.chart, 1)
    panel.card.value = "RTX PRO 6000"
    assert (drawn(panel.chart, 1) > slower).all() and "RTX PRO 6000, predicted" in panel.figures.value


def test_beside_a_gpu_nothing_is_predicted(engine):
    class OnCard:
        device, rates = SimpleNamespace(is_gpu=True, name="a card", pool=engine.device.pool), Rates(52.5, 41)

        def __getattr__(self, name):
            return getattr(engine, name)

    panel = Dashboard(OnCard(), None, {"max_tokens": 10})
    panel.start()
    panel.wait()
    assert "measured" in panel.figures.value and "predicted" not in panel.figures.value
    assert not len(drawn(panel.chart, 1)) and panel.controls.named["link_gbs"].slider.value == 52.5
    panel.close()


def test_stop_keeps_the_text_and_the_engine(engine, panel):
    reached, windows = threading.Event(), iter(range(100))

    def hold_until_stopped(report):
        if next(windows) == 5:
            reached.set()
            while not panel._run._stream._generation.over:
                threading.Event().wait(0.001)

    engine.observers.append(hold_until_stopped)
    panel.start()
    assert reached.wait(60) and panel.running
    panel.stop_button.click()
    tokens = panel.reply.tokens
    assert 0 < len(tokens) < 10 and not panel.running and not panel.error and not panel.start_button.disabled
    assert engine.generate([1, 2, 3], len(tokens), **SAMPLING).tokens == tokens


def test_errors_appear_in_the_panel(engine, panel):
    class Broken:
        def update(self, used):
            raise ZeroDivisionError("<b>oops")

    for text, message in [("words", "Type token ids"), ("", "empty"), ("999", "outside the vocabulary")]:
        panel.prompt.value = text
        panel.start()
        assert message in panel.status.value and not panel.running
    panel.prompt.value = "1 2"
    engine.tune(policy=Broken())
    panel.start()
    panel.wait()
    assert "&lt;b&gt;oops" in panel.status.value
    engine.tune(policy="lru")
    engine.close()
    panel.start()
    assert "closed" in panel.status.value


def test_a_second_dashboard_replaces_the_first(engine, panel):
    second = strata.dashboard(engine)
    assert len(engine.observers) == 1 and panel.comm is None
    second.close()
    assert not engine.observers


def collected(reference):
    """Whether it goes, given time for the panel's own thread to come by."""
    deadline = time.monotonic() + 30
    while reference() is not None and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    return reference() is None


def test_only_the_newest_dashboard_keeps_its_engine_and_only_until_that_is_closed(model):
    def run_the_cell():
        engine = strata.load(model, device="cpu", context=512, pool_workers=1, spec=1)
        return strata.dashboard(engine, max_tokens=5), weakref.ref(engine)

    first, old = run_the_cell()
    gc.collect()
    first.start()
    assert len(first.wait().tokens) == 5
    second, new = run_the_cell()
    assert collected(old) and first._closed.wait(30) and new().is_open
    new().close()
    assert collected(new) and second._closed.wait(30)


def test_bad_arguments_are_named(engine):
    with pytest.raises(strata.SettingError, match="takes an engine"):
        strata.dashboard("model.gguf")
    with pytest.raises(strata.SettingError, match="Did you mean temperature"):
        strata.dashboard(engine, temperatur=1)


def test_with_no_engine_both_sliders_move_the_predicted_curves():
    what_if = strata.dashboard()
    for name, value, other_curve in [("expert_cache", 900, 0), ("pcie_frac", 0.05, 2)]:
        before = drawn(what_if.chart, other_curve)
        what_if.controls.named[name].slider.value = value
        assert (drawn(what_if.chart, other_curve) != before).any()
    assert what_if.prediction == strata.predict(expert_cache=900, pcie_frac=0.05)
    what_if.menus["card"].value = "2x MI50"
    assert what_if.prediction == strata.predict("2x MI50", pcie_frac=0.05)


def test_the_dashboard_cost_script(engine, tmp_path):
    measure = runpy.run_path(BENCHMARKS / "dashboard_cost.py")["dashboard_cost"]
    result = measure(engine, tmp_path / "cost.json", pairs=2, seconds=0.05)
    assert json.loads((tmp_path / "cost.json").read_text()) == result
    assert [(run["open"], run["sent_bytes"] > 0) for run in result["runs"]] == [(each, each) for each in (0, 1, 1, 0)]
    assert all(run["same_text"] for run in result["runs"]) and not engine.observers
    assert [resize["to"] for resize in result["summary"]["resizes"]] == [32, 64, 0, 64]
    assert engine.settings.expert_cache == "auto"


def test_the_share_search_script(engine, tmp_path):
    search = runpy.run_path(BENCHMARKS / "share_search.py")["share_search"]
    sweeps = search(engine, tmp_path, expert_cache=16, skip_windows=2, windows=4)
    assert len(sweeps) == 4 and [strata.Results.open(path) for path in sorted(tmp_path.glob("*.json"))]
    for results in sweeps:
        shares = [arm.settings["pcie_frac"] for arm in results.measured_arms]
        assert results.complete and results.same_text and {"auto", "strata-start", "strata-measured"} < set(shares)
    assert engine.settings.link_gbs == "auto"

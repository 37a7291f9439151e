"""The cost model: its error on machines that it was not fitted to, its laws, and its errors for bad input."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

import strata_nb as strata
from strata_nb.costs.machines import CARDS, MACHINES, PACKS, Machine
from strata_nb.costs.parts import Constants, constants_of, mean_window, read_data
from strata_nb.costs.stages import Case, StageTime, chained_seconds, evaluate, paired_seconds
from strata_nb.lab import fit, second_card
from strata_nb.lab.results import METRICS, Arm, Results

RESULTS = Path(__file__).parent.parent / "benchmarks"


def test_strata_is_predicted_with_each_machine_left_out():
    reports = fit.strata_reports()
    assert (len(reports), len({each.group for each in reports})) == (37, 19)
    errors = fit.median_errors(reports, fit.held_out(reports))
    assert errors["decode_tps"] <= 0.25
    assert errors == pytest.approx(read_data("fitted.json")["engines"]["strata"]["held_out_error"], abs=0.005), (
        "make refit"
    )


def test_our_constants_are_those_of_the_committed_results():
    measurements, stored = fit.saved_measurements(RESULTS.rglob("*.json")), read_data("fitted.json")["engines"]
    assert asdict(fit.fit(measurements)) == pytest.approx(stored["strata_nb"]["constants"], rel=0.02), "make refit"
    assert stored["strata_nb"]["held_out_error"]["decode_tps"] <= 0.15


def test_a_fit_never_sees_the_group_that_it_predicts(monkeypatch):
    reports, seen = fit.strata_reports(), {}

    def remembering_fit(measurements):
        seen[len(seen)] = {each.group for each in measurements}
        return len(seen) - 1

    monkeypatch.setattr(fit, "fit", remembering_fit)
    monkeypatch.setattr(fit, "predicted", lambda which, measurement: measurement.group in seen[which])
    assert not any(fit.held_out(reports)) and len(seen) == 19


def test_the_four_ratios_come_from_a_fit_without_their_machines():
    others = second_card.other_reports()
    assert (len(others), len({each.group for each in others})) == (29, 17)
    assert not any(each.case.pipelined or "PG500" in each.group or "5700X" in each.group for each in others)
    ratios = second_card.four_ratios()
    assert [round(each.published, 2) for each in ratios.values()] == [1.41, 1.98, 1.19, 1.36]
    stated = {"context": 262144, "spec_min_p": 0.7, "pcie_frac": 0.33, "vram": "31468MiB"}
    alone = strata.predict("2x V100 DDR3", cards=1, prompt=4300, **stated, engine="strata", constants=fit.fit(others))
    assert ratios["second V100, IQ3_XXS"].before.decode_tps == alone.decode_tps
    assert [each.predicted for each in ratios.values()] == pytest.approx([1.16, 1.97, 1.25, 1.42], abs=0.01)


def test_each_published_ratio_is_predicted_within_a_fifth():
    assert [name for name, ratio in second_card.four_ratios().items() if abs(ratio.error) > 0.2] == []


def test_a_ram_budget_slows_only_strata_and_only_where_it_misses():
    def gain(card):
        plain, budget = (strata.predict(card, engine="strata", ram_budget=each).decode_tps for each in (False, True))
        return budget / plain

    assert gain("RTX 3090") < 0.95 and gain("H200") == 1
    with pytest.raises(strata.SettingError, match='engine="strata"'):
        strata.predict(ram_budget=True)


def test_the_slider_shows_what_predict_says():
    steps = second_card.cut_figure("RTX 3070 Ti", "RTX 3090", "IQ3_S").layout.sliders[0].steps
    each = strata.predict(["RTX 3070 Ti", "RTX 3090"], "IQ3_S", spec=4, layer_split=[10], pipeline_windows=1)
    speeds, slots, times = next(step for step in steps if step.label == "10").args[0]["y"]
    assert speeds[0] == each.decode_tps and sum(slots) == pytest.approx(each.slots, abs=1)
    assert times == [1e3 * stage.total for stage in each.stages]


@pytest.mark.parametrize("min_p", [0, 0.5, 0.9])
def test_a_mean_window_is_that_of_a_simulated_drafter(min_p):
    rng = np.random.default_rng(0)
    sure = rng.beta(3, 1, (100_000, 4))  # a mean of 0.75
    right = (rng.random(sure.shape) < sure).cumprod(1)
    kept = (sure[:, :3] >= min_p).cumprod(1)
    drafts = kept.sum(1)
    simulated = 1 + drafts, 1 + (kept * right[:, :3]).sum(1), np.minimum(drafts + 1, 3), right[range(len(sure)), drafts]
    assert mean_window(4, 0.75, min_p) == pytest.approx([each.mean() for each in simulated], abs=0.01)


def taking(*seconds, pool=0):
    return [StageTime(CARDS["V100"], 10, 0, 0, 0, 0, 0, {"dense": each}, pool) for each in seconds]


def test_overlapped_windows_take_what_a_timeline_shows():
    two, skipped = taking(4, 6), 10 * 15 * 1.5e-6
    assert [chained_seconds(two, 1, holds) for holds in (1, 0.5, 0.1)] == [7, 9, 11]
    assert chained_seconds(taking(4, 6, pool=4), 1, 1) == 8
    assert paired_seconds(two, two, 1, holds=1) == 4 + 6 + 6
    assert paired_seconds(two, two, 1, holds=0) == pytest.approx(4 + 6 + skipped)
    assert paired_seconds(two, two, 5, holds=1) == 5 + 6 + 6  # the last card is still drafting
    assert paired_seconds(taking(6, 4), taking(6, 4), 1, holds=0) == pytest.approx(6 + 6 + skipped)
    assert paired_seconds(taking(4, 6, pool=4), taking(4, 6, pool=4), 1, holds=1) == 4 + 8 + 6
    assert paired_seconds(taking(3, 3, 3), taking(3, 3, 3), 1, holds=1) == 4 * 3


def test_each_stage_has_its_own_card_and_cache():
    pair = {"card": ["RTX 3060", "RTX 5090"], "spec": 4, "pipeline_windows": 1}
    small, large = strata.predict(**pair, layer_split=[24]).stages
    assert small.slots < large.slots == 24 * 512 and small.missed > large.missed == 0 and small.total > large.total
    assert (small.card.link_gbs, large.card.link_gbs) == (26, 52)
    auto = strata.predict(**pair)
    assert auto.decode_tps > strata.predict(**pair, layer_split=[24]).decode_tps
    assert strata.predict(["RTX 3060", "H200"]).cards_left_out == 1
    assert strata.predict(["RTX 3060", "H200"]).decode_tps == strata.predict("H200").decode_tps


def test_a_split_gains_only_from_overlap_once_all_is_cached():
    host = {"card": "H200", "spec": 4, "prompt": 131072}
    one, in_turn = strata.predict(**host), strata.predict(**host, cards=2, layer_split=24, pipeline_windows=1)
    assert 0.99 < in_turn.decode_tps / one.decode_tps < 1 and 1.6 < in_turn.prefill_tps / one.prefill_tps < 2
    pair = host | {"cards": 2, "layer_split": 24}
    assert strata.predict(**pair).decode_tps == strata.predict(**pair, pipeline_windows=2).decode_tps > one.decode_tps
    assert strata.predict(**pair, acceptance=0.1).pipeline_windows == 1


def simulated_arm(constants, link, pool, slots, share, spec):
    """An arm as a sweep on a card would save it, if the engine obeyed the model with these constants."""
    chosen = {"pcie_frac": share, "spec": spec, "expert_cache": slots, "link_gbs": link}
    case = Case(
        Machine.of("H200").changed(link_gbs=link, pool_gbs=pool),
        PACKS["IQ3_XXS"],
        expert_cache=slots,
        pcie_frac=share,
        spec=spec,
    )
    figures = {name: getattr(evaluate(constants, case), name) for name in METRICS}
    setup = {
        "model": {"file": "twin.gguf", "pack": asdict(case.pack), "has_mtp": True},
        "device": "NVIDIA H200",
        "chosen": chosen,
        "resolved": {"expert_cache": slots, "slots": slots, "context": 8192},
        "rates_gbs": {"link": link, "pool": pool},
    }
    return Arm(
        chosen,
        setup,
        [
            figures
            | {
                "prefilled": 4096,
                "decoded": 100 * figures["tokens_per_window"],
                "drafted": 100 * (spec - 1),
                "prompt": 0,
                "digest": "",
            }
        ],
    )


def test_refit_learns_an_engine_from_saved_sweeps(tmp_path, monkeypatch):
    provisional = Constants(**read_data("provisional.json")["strata_nb"])
    true = replace(provisional, layer_kilocycles=50, pool_efficiency=0.5, row_cost=0.3, prefill_us=1)
    mixes = [(3, 40, 3400), (13, 12, 3400), (50, 40, 10000), (50, 12, 24576)]
    arms = [simulated_arm(true, *mix, share, spec) for mix in mixes for share, spec in [(0.1, 1), (0.5, 1), (0.3, 4)]]
    lossy = replace(arms[0], setup=arms[0].setup | {"chosen": {"tail_skip": 7}})
    Results({}, {"versions": {}}, [*arms, lossy]).save(tmp_path / "sweep.json")
    shutil.copy(Path(__file__).parent / "fixtures/converted.json", tmp_path)  # JSON of another kind is passed over
    monkeypatch.setattr(fit, "strata_reports", list)
    assert "12 measurements" in fit.refit(tmp_path, tmp_path / "fitted.json")
    fitted = json.loads((tmp_path / "fitted.json").read_text())["engines"]["strata_nb"]
    measurements = fit.saved_measurements([tmp_path / "sweep.json"])
    before = fit.median_errors(measurements, [fit.predicted(provisional, each) for each in measurements])
    assert fitted["held_out_error"]["decode_tps"] < 0.05 < before["decode_tps"]


@pytest.mark.parametrize("engine", ["strata_nb", "strata"])
def test_every_preset_predicts(engine):
    for card in [*CARDS, *MACHINES]:
        each = strata.predict(card, "Q2_0", engine=engine)
        assert each.hit_rate + each.pcie_share + each.cpu_share == pytest.approx(1)
        assert each.decode_tps == pytest.approx(each.tokens_per_window / sum(each.seconds.values()))
        assert 0 < each.slots <= 24576 and 10 < each.decode_tps < each.prefill_tps


def test_more_of_anything_is_faster():
    host = {"card": "RTX 5070", "link_gbs": 13, "pool_gbs": 20}
    base = strata.predict(**host)
    for more in [
        {"vram": "16GiB"},
        {"link_gbs": 26},
        {"pool_gbs": 40},
        {"cards": 2},
        {"pack": "Q2_0"},
        {"acceptance": 0.9},
    ]:
        assert strata.predict(**host | more).decode_tps > base.decode_tps, more
    assert strata.predict(**host | {"link_gbs": 3}).prefill_tps < base.prefill_tps
    assert strata.predict(**host, prompt=131072).slots < base.slots
    assert (
        strata.predict(**host | {"link_gbs": 3}).best_share
        < base.best_share
        < strata.predict(**host | {"link_gbs": 50}).best_share
    )


@pytest.mark.parametrize("engine", ["strata_nb", "strata"])
def test_more_vram_is_never_slower(engine):
    speeds = [strata.predict("RTX 5070", vram=f"{gib}GiB", engine=engine).decode_tps for gib in range(10, 56, 3)]
    assert min(np.diff(speeds)) > -1e-6 and speeds[-1] > 1.05 * speeds[0]


def test_only_our_engine_reads_prompts_slower_for_a_v100s_tensor_cores(monkeypatch):
    def speeds():
        return [strata.predict("V100", vram="80GiB", engine=each).prefill_tps for each in ("strata_nb", "strata")]

    ours, theirs = speeds()
    monkeypatch.setitem(CARDS, "V100", CARDS["V100"]._replace(is_volta=False))
    assert ours < speeds()[0] and theirs == speeds()[1]


def test_auto_is_the_best_share_and_width():
    auto = strata.predict("V100 EPYC")
    fixed = [
        strata.predict("V100 EPYC", pcie_frac=share, spec=spec) for share in (0, 0.2, 0.36, 1) for spec in (1, 4, 8)
    ]
    assert auto.decode_tps >= max(each.decode_tps for each in fixed) and auto.pcie_frac == auto.best_share
    assert strata.predict(acceptance=0).spec == 1


def test_strata_follows_its_own_rules():
    assert strata.predict("V100 EPYC", engine="strata", pcie_frac="strata-start").pcie_frac == pytest.approx(
        0.36, abs=0.005
    )
    assert 0.10 <= strata.predict("V100 EPYC", engine="strata").pcie_frac <= 0.15
    assert "37 measurements" in constants_of("strata")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"card": "RTX 507"}, "Did you mean RTX 5070"),
        ({"card": "RTX 3060 Ti"}, "no card named RTX 3060 Ti"),
        ({"pack": "Q9"}, "no pack named Q9"),
        ({"cpu": "abacus"}, "no cpu named abacus"),
        ({"engine": "vllm"}, "no engine named vllm"),
        ({"pcie_fraq": 1}, "Did you mean pcie_frac"),
        ({"tail_skip": 7}, "no predicted setting named tail_skip"),
        ({"pcie_frac": 30}, "pcie_frac must be"),
        ({"pool_gbs": -1}, "pool_gbs must be a number above 0"),
        ({"pool_gbs": float("nan")}, "pool_gbs must be a number above 0"),
        ({"cards": 1.5}, "cards must be a whole number"),
        ({"acceptance": 75}, "acceptance must be"),
        ({"prompt": "hello"}, "prompt must be"),
        ({"prompt": 9000, "context": 4096}, "context holds 4,096"),
        ({"vram": "4GiB"}, "too little"),
        ({"expert_cache": 20000}, "has room for"),
        ({"card": "2x MI50", "cpu": "server"}, "has its pool already"),
        ({"card": []}, "list of cards is empty"),
        ({"card": ["RTX 5070", "RTX 507"]}, "Did you mean RTX 5070"),
        ({"card": ["RTX 5070", "RTX 3060"], "cards": 3}, "number of like cards"),
        ({"layer_split": [24]}, "0, not 1"),
        ({"cards": 2, "layer_split": "half"}, "layer_split must be"),
        ({"cards": 2, "layer_split": [1.5]}, "layer_split must be"),
        ({"cards": 2, "layer_split": [48]}, "at most 47"),
        ({"cards": 2, "layer_split": [2], "vram": "4GiB"}, "too little .* of 46 layers"),
        ({"cards": 2, "vram": "2GiB"}, "too little for any split"),
        ({"pipeline_windows": 2}, "at least two cards"),
        ({"cards": 2, "pipeline_windows": 3}, "pipeline_windows must be"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(strata.StrataError, match=message):
        strata.predict(**arguments)

"""Sweeps, their saved results, the benchmark, and comparisons of quality."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import strata_nb as strata
from strata_nb.cli import main
from strata_nb.experts.policies import Lru
from strata_nb.lab.bench import bench, walk
from strata_nb.lab.results import Results
from strata_nb.lab.sweep import digest
from strata_nb.model.draft import write_small_model

QUICK = {"prompts": [1, 2, 3], "max_tokens": 8, "repeats": 1, "warmups": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_small_model(tmp_path_factory.mktemp("lab") / "small.gguf")


@pytest.fixture
def engine(model):
    with strata.load(model, device="cpu", context=128, pool_workers=1, expert_cache=8, spec=1) as engine:
        yield engine


def stop_at(engine, window):
    """Press Stop once, at that window."""
    windows = iter(range(10**6))

    def observer(report):
        if next(windows) == window:
            raise KeyboardInterrupt

    engine.observers.append(observer)


def test_importing_needs_no_widgets():
    code = (
        "import sys, strata_nb as s; s.sweep, s.compare, s.predict; print({'ipywidgets', 'plotly'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_arms_are_interleaved_and_start_alike(engine):
    visited, before = [], engine.settings
    engine.observers.append(lambda report: visited.append(engine.settings.expert_cache))
    results = strata.sweep(
        engine, [[1, 2, 3], np.arange(9)], expert_cache=np.array([4, 16, 32]), pcie_frac=0.5, max_tokens=12
    )
    assert [size for size, after in zip(visited, [*visited[1:], 0], strict=True) if size != after] == [
        4,
        16,
        32,
        16,
        4,
        16,
        32,
    ]
    assert results.complete and results.same_text and engine.settings == before and len(engine.observers) == 1
    for arm in results.arms:  # whatever ran before it, a visit has the same hits
        assert arm.values("hit_rate") == arm.values("hit_rate")[:2] * 3
        assert arm.setup["resolved"]["expert_cache"] == arm.settings["expert_cache"]
    assert results.arms[0].median("hit_rate") < results.arms[2].median("hit_rate")
    assert results.arms[0].runs[0]["digest"] == digest(engine.generate([1, 2, 3], 12, temperature=0).tokens)


def test_a_policy_from_a_cell_is_fresh_at_each_visit(engine):
    policy = Lru()
    results = strata.sweep(engine, **QUICK | {"repeats": 2}, policy=[policy, "lru"], pcie_frac=1)
    assert [arm.settings["policy"] for arm in results.arms] == ["Lru", "lru"]
    assert len({rate for arm in results.arms for rate in arm.values("hit_rate")}) == 1


def test_a_reload_is_in_place_and_undone(engine):
    seen = []
    engine.observers.append(seen.append)
    results = strata.sweep(engine, **QUICK, pcie_frac=[0, 1], context=[32, 64])
    assert [arm.setup["resolved"]["context"] for arm in results.arms] == [32, 64, 32, 64]
    assert len({arm.setup["load_seconds"] for arm in results.arms}) == 2  # one load for each context
    seen.clear()
    assert engine.plan.context == 128 and engine.generate([1], 2).tokens and seen


def test_stop_loses_nothing(engine, tmp_path):
    stop_at(engine, 20)
    results = strata.sweep(engine, **QUICK, expert_cache=[0, 16, 32, 64], path=tmp_path / "new/sweep.json")
    assert [len(arm.runs) for arm in results.arms] == [1, 1, 0, 0] and not results.complete
    assert Results.open(tmp_path / "new/sweep.json") == results and "stopped before its end" in results.markdown()
    assert engine.generate([1], 2).stats.expert_cache == 8


def test_an_arm_that_fails_is_recorded_and_the_rest_run(engine):
    results = strata.sweep(
        engine, **QUICK, arms=[{"pcie_frac": 0}, {"mtp": "missing.gguf"}, {"policy": "lru"}, {"context": 64}]
    )
    assert [len(arm.runs) for arm in results.arms] == [1, 0, 1, 1] and "missing.gguf" in results.markdown()
    assert engine.plan.context == 128 and engine.generate([1], 2).tokens


def test_a_policy_that_raises_costs_only_its_arm(engine):
    class Broken:
        def update(self, used):
            raise ZeroDivisionError("oops")

    results = strata.sweep(engine, **QUICK, policy=["lru", Broken(), "heat"])
    assert [(len(arm.runs), arm.error) for arm in results.arms] == [(1, ""), (0, "ZeroDivisionError: oops"), (1, "")]


def test_warmups_can_have_settings_of_their_own(engine):
    shares = []
    engine.observers.append(lambda report: report.tokens and shares.append(report.link_share))
    strata.sweep(engine, **QUICK | {"warmups": [4, 5]}, pcie_frac=[0], warmup_with={"pcie_frac": 1, "max_tokens": 4})
    assert shares == [1] * 3 + [0] * 7


def test_a_time_limit_ends_a_sweep(engine):
    results = strata.sweep(engine, **QUICK, pcie_frac=[0, 1], seconds=1e-9)
    assert [len(arm.runs) for arm in results.arms] == [1, 0] and not results.complete


def test_skipped_windows_are_left_out(engine):
    reports = []
    engine.observers.append(reports.append)
    (arm,) = strata.sweep(engine, **QUICK, skip_windows=4).arms
    last, *kept = [report for report in reports if report.tokens][3:]
    assert arm.median("decode_tps") == pytest.approx(len(kept) / (kept[-1].time - last.time))
    assert arm.median("hit_rate") == sum(each.counts[0] for each in kept) / sum(sum(each.counts) for each in kept)


def test_results_reopen_show_and_export(engine, tmp_path):
    results = strata.sweep(engine, **QUICK | {"repeats": 2}, pcie_frac=[0.25, "auto"], expert_cache=[4, 32])
    results.save(tmp_path / "sweep.json")
    reopened = strata.Results.open(tmp_path / "sweep.json")
    assert reopened == results and reopened.environment["versions"]["torch"] == torch.__version__
    assert reopened.markdown().startswith("| pcie_frac | expert_cache | decode (tok/s) |")
    assert reopened._repr_html_().count("<tr>") == 5
    figure = reopened.figure("hit_rate", x="expert_cache")
    assert [trace.name for trace in figure.data] == ["pcie_frac=0.25", "pcie_frac=auto"]
    assert list(figure.data[0].y) == [arm.median("hit_rate") for arm in results.arms[:2]]
    with pytest.raises(strata.SettingError, match="Did you mean hit_rate"):
        reopened.figure("hitrate")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b'{"format": "strata_nb.sweep", "vers', "damaged"),
        (b"\x80\x04pickle", "damaged"),
        (b"[]", "not the results of a sweep"),
        (b'{"format": "strata_nb.sweep", "version": 2}', "version 2"),
        (b'{"format": "strata_nb.sweep", "version": 1, "protocol": {}, "environment": {}, "arms": [3]}', "damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "sweep.json").write_bytes(content)
    with pytest.raises(strata.FileError, match=message):
        Results.open(tmp_path / "sweep.json")


def test_bad_sweeps_fail_before_any_run(engine, tmp_path):
    seen = []
    engine.observers.append(seen.append)
    for arguments, message in [
        ({"pcie_fraq": [0, 1]}, "Did you mean pcie_frac"),
        ({"pcie_frac": [0, 1, 30]}, "pcie_frac must be"),
        ({"pcie_frac": []}, "no values"),
        ({"arms": {"pcie_frac": 1}}, "arms must be a list"),
        ({"arms": [{"spec": 1}], "spec": [2]}, "Give it once"),
        ({"quant": ["Q8_0", "Q4_0"]}, "Give their source"),
        ({"repeats": 0}, "repeats must be"),
        ({"prompts": [None]}, "prompts must be"),
        ({"warmup_with": 3}, "warmup_with must be"),
        ({"prompts": []}, "prompts must be"),
        ({"prompts": "text"}, "no tokenizer"),
        ({"prompts": [[1, 2], [999]]}, "outside the vocabulary"),
        ({"skip_windows": 8}, "Raise max_tokens"),
        ({"path": tmp_path}, "cannot be saved"),
    ]:
        with pytest.raises(strata.StrataError, match=message):
            strata.sweep(engine, **QUICK | arguments)
    assert not seen


def test_bench_is_a_sweep_with_the_protocol(model, tmp_path, capsys):
    main(
        [
            "bench",
            str(model),
            "--prompt=16",
            "--tokens=8",
            "--pool-workers=1",
            "--device=cpu",
            f"--output={tmp_path}/b.json",
        ]
    )
    results = Results.open(tmp_path / "b.json")
    assert json.loads(capsys.readouterr().out)["summary"] == results.summary
    assert results.protocol["prompts"] == [walk(start, 16, 256) for start in (20000, 40000, 60000)]
    assert results.protocol["warmups"] == [walk(0, 16, 256)]
    summary, (arm,) = results.summary, results.arms
    assert min(summary[name] for name in ("decode_tps", "prefill_tps", "load_seconds", "ram_bytes", "expert_bytes")) > 0
    assert summary["vram_bytes"] == 0 and summary["followed_walk"] is False
    assert arm.values("prefilled") == [16] * 3 and vars(strata.Stats()).keys() <= arm.runs[0].keys()


def test_bench_knows_a_reply_that_follows_the_walk(engine, monkeypatch):
    first = engine.generate(walk(20000, 8, 256), 4, temperature=0).tokens
    monkeypatch.setattr("strata_nb.lab.bench.walk", lambda start, length, vocab: walk(start, 8, vocab) + first)
    assert bench(engine, prompt=8, tokens=4, runs=1).summary["followed_walk"]


TEXT = list(b"The same text for both sides.")


def test_compare_agrees_with_torch_on_two_packs(engine, tmp_path):
    other = write_small_model(tmp_path / "other.gguf", formats=("Q8_0",))
    comparison = strata.compare(engine, TEXT, source=other)
    with strata.load(other, device="cpu", pool_workers=1) as second:
        p, q = (each.logits(TEXT, window=1)[:-1] for each in (engine, second))
    kl = torch.nn.functional.kl_div(q.log_softmax(1), p.log_softmax(1), reduction="batchmean", log_target=True)
    surprises = [torch.nn.functional.cross_entropy(each, torch.tensor(TEXT[1:])).exp().item() for each in (q, p)]
    assert comparison.kl == pytest.approx(kl.item(), rel=1e-3) and comparison.kl > 0
    assert comparison.top1 == (p.argmax(1) == q.argmax(1)).double().mean()
    assert [comparison.perplexity, comparison.reference_perplexity] == pytest.approx(surprises, rel=1e-4)


def test_tail_skip_is_lossy_only_where_experts_are_missed(engine):
    assert strata.compare(engine, TEXT, tail_skip=1).kl > 0
    assert strata.compare(engine, TEXT, {"expert_cache": 64}, tail_skip=1).kl == 0
    assert (engine.settings.tail_skip, engine.settings.expert_cache) == (0, 8)


def test_bad_comparisons_are_named(engine, model):
    for text, arguments, message in [
        (TEXT, {}, "nothing to compare"),
        (TEXT, {"reference": str(model), "spec": 2}, "give source="),
        (TEXT, {"tail_skp": 1}, "Did you mean tail_skip"),
        (TEXT, {"source": model.with_name("missing.gguf")}, "missing.gguf"),
        (TEXT, {"window": 9, "spec": 2}, "window must be"),
        ([1], {"spec": 2}, "at least two tokens"),
        ("text", {"spec": 2}, "no tokenizer"),
        (TEXT * 9, {"spec": 2}, "context holds 128"),
    ]:
        with pytest.raises(strata.StrataError, match=message):
            strata.compare(engine, text, **arguments)
    assert engine.generate([1], 2).tokens

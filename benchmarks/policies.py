#!/usr/bin/env python3
"""Compare the cache policies by replay, on the twin's routing and on Granite's, and time the replay.

The default policy was tuned on the twin of seed 0 and on the "tuning" prompts. Every figure written here comes from
the twin of seed 1 and from the "held out" prompts. It needs no GPU, and takes a few minutes.
"""

import argparse
import json
import platform
import runpy
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

import strata_nb as strata
from strata_nb.experts.policies import POLICIES, Heat, Lfu, SwapRule
from strata_nb.files import atomic, cache_dir
from strata_nb.lab.replay import hit_rates, replay
from strata_nb.lab.traces import Trace, TracedWindow, load_trace, make_routing, record, trace_of

HERE = Path(__file__).parent
TWIN = runpy.run_path(str(HERE / "twin.py"))
LAYERS, EXPERTS, USED = 48, TWIN["EXPERTS"], 10
REPLY_TOKENS, REPLIES, REPLY_STRIDE = 512, 3, 4000  # replies start far apart on the walk, so each is a new subject
ACCEPT, WIDTH = 0.75, 4


def twin_sizes() -> list[int]:
    """The bytes of an expert in each layer of the IQ3_XXS twin."""

    def row_bytes(weights: dict[str, int]) -> np.ndarray:
        kinds = np.random.default_rng(0).permutation(np.repeat(list(weights), list(weights.values())))
        return np.array([TWIN["TYPES"][kind][2] / TWIN["TYPES"][kind][1] for kind in kinds])

    pack = TWIN["PACKS"]["IQ3_XXS"]
    return ((2 * row_bytes(pack["up"]) + row_bytes(pack["down"])) * TWIN["D"] * TWIN["WIDTH"]).astype(int).tolist()


def twin_traces(seed: int) -> tuple[dict[str, Trace], np.ndarray]:
    """Plain windows, windows with drafts, and a profile from the rest of the walk. The MTP layer is left out."""
    rng, sizes = np.random.default_rng(seed), twin_sizes()
    walk, wrong = TWIN["routing_signal"](rng)
    routers = rng.standard_normal((TWIN["ROUTE"], LAYERS * EXPERTS), "f4")

    def route(signal: np.ndarray) -> np.ndarray:
        return np.argsort(-(signal @ routers).reshape(-1, LAYERS, EXPERTS))[..., :USED]

    plain, drafted = [], []
    for start in range(0, REPLIES * REPLY_STRIDE, REPLY_STRIDE):
        right, beside = (route(signal[start : start + 2 * REPLY_TOKENS + WIDTH]) for signal in (walk, wrong))
        plain.append(right[:REPLY_TOKENS])
        position = 0
        while position < 2 * REPLY_TOKENS:
            is_right = np.r_[True, rng.random(WIDTH - 1) < ACCEPT]
            span, kept = slice(position, position + WIDTH), int(is_right.cumprod().sum())
            rows = np.where(is_right[:, None, None], right[span], beside[span])
            drafted.append(TracedWindow(make_routing(range(LAYERS), list(rows.swapaxes(0, 1))), tokens=kept))
            position += kept
    trace = trace_of(np.concatenate(plain), EXPERTS, sizes)
    profile = trace_of(route(walk[REPLIES * REPLY_STRIDE :: 24]), EXPERTS).profile()
    return {"plain": trace, "drafts": replace(trace, windows=drafted)}, profile


def granite_trace(prompts: str) -> Trace:
    """The default model's replies to one set of prompts, recorded once and kept in the cache folder."""
    path = cache_dir() / "traces" / f"granite {prompts}.trace"
    if not path.exists():
        with strata.load(device="cpu", context=1024, pool_workers=1) as engine, record(engine) as trace:
            for prompt in json.loads((HERE / "policy_prompts.json").read_text(encoding="utf-8"))[prompts]:
                engine.chat([{"role": "user", "content": prompt}], max_tokens=200, temperature=0.7, seed=1)
        trace.save(path)
    return load_trace(path)


class CountedSwaps(SwapRule):
    """Counts the hits that Strata's rule would get with its newcomers copied at once, however busy the link."""

    def hit_rate(self, trace: Trace, slots: int, profile: np.ndarray) -> float:
        self.see((np.argsort(np.argsort(-profile.ravel(), kind="stable")) < slots).reshape(profile.shape))
        hits = needed = 0
        for window in trace.windows:
            used = np.bincount(trace.requests(window), minlength=trace.count).reshape(profile.shape) > 0
            if window.tokens:
                hits, needed = hits + (used & self.kept).sum(), needed + used.sum()
            self.update(used)
        return float(hits / needed)


def study(name: str, trace: Trace, profile: np.ndarray, sizes: list[int], share: float) -> dict:
    policies = {name: name for name in (*POLICIES, "belady")}
    variants = {"heat, any churn": Heat(daring=2), "lfu, half-life 8": Lfu(8), "lfu, half-life 48": Lfu(48)}
    rates, others = (hit_rates(trace, sizes, each, pcie_frac=share, profile=profile) for each in (policies, variants))
    others["strata, copied at once"] = {size: CountedSwaps().hit_rate(trace, size, profile) for size in sizes}
    print(f"\n{name}, pcie_frac {share}\n{'slots':24}", *(f"{size:6}" for size in sizes))
    for policy, curve in (rates | others).items():
        print(f"{policy:24}", *(f"{100 * rate:6.2f}" for rate in curve.values()), flush=True)
    head = {"routing": name, "experts": trace.count, "windows": len(trace.windows), "pcie_frac": share}
    return head | {"hit_rates": rates, "variants": others}


def requests_a_second(trace: Trace, slots: int, policy: str) -> float:
    """The median of three whole replays, checks and set-up included, on this thread's clock."""
    seconds = []
    for _ in range(3):
        began = time.thread_time()
        requests = replay(trace, slots, policy, pcie_frac=0.5).counts.sum()
        seconds.append(time.thread_time() - began)
    return round(requests / np.median(seconds))


def save(results: dict, out: Path) -> None:
    with atomic(out) as partial:
        partial.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def main(out: Path, speed_only: bool) -> None:
    twin, twin_profile = twin_traces(seed=1)
    nine_sizes = replace(twin["plain"], layer_sizes=[1 + layer % 9 for layer in range(LAYERS)])  # as the real pack has
    speeds = {name: {slots: requests_a_second(nine_sizes, slots, name) for slots in (3300, 10000)} for name in POLICIES}
    print("Requests a second:", speeds)
    if speed_only:
        return save(json.loads(out.read_text(encoding="utf-8")) | {"requests_a_second": speeds}, out)
    granite, granite_profile = granite_trace("held out"), granite_trace("tuning").profile()
    studies = []
    for share in (0.5, 0.1):
        studies.append(study("Granite", granite, granite_profile, [50, 100, 200, 300, 400, 600], share))
        for kind, trace in twin.items():
            studies.append(study(f"twin, {kind}", trace, twin_profile, [1600, 3300, 6400, 10000], share))
    machine = {"system": platform.platform(), "python": platform.python_version(), "numpy": version("numpy")}
    head = {"format": "strata_nb.policies", "version": 1, "machine": machine, "granite": granite.model}
    save(head | {"requests_a_second": speeds, "studies": studies}, out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE / "results/policies.json")
    parser.add_argument("--speed-only", action="store_true", help="time the replay again, and keep the other results")
    main(**vars(parser.parse_args()))

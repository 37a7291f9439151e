"""How near pcie_frac="auto" comes to the best fixed share, beside Strata's two rules, at four mixes of link and pool.

    python benchmarks/share_search.py MODEL.gguf [--expert-cache 4400] [--folder DIR]

Each mix is one sweep, saved as JSON. The notebook lab/15_share_search shows them.
"""

import argparse
import time
from pathlib import Path

import strata_nb as strata
from strata_nb.lab.bench import walk
from strata_nb.lab.rig import Rig

FOLDER = Path(__file__).parent / "results/share_search"
MIXES = [(3, 14), (50, 4), (13, 14), (13, 4)]  # link_gbs and pool_workers
WORKER_GBS = 2.9  # on the H200's host. It only places the fixed shares.
PROMPT, WARMUP, ONWARD = 64, 16, 8  # ids in the warm-up's prompt, in its reply, and in the timed prompt after them


def shares_to_try(link_gbs, workers):
    """The rules, the end of the range that may win, and from a quarter of the odds at which both roads should finish
    together up to those odds."""
    odds = link_gbs / (WORKER_GBS * workers)
    near = [round(times * odds / (1 + times * odds), 2) for times in (0.5, 1, 0.25)]
    return ["auto", float(odds > 1), *near, "strata-measured", "strata-start"]


def share_search(engine, folder=FOLDER, expert_cache=4400, skip_windows=100, windows=56, repeats=1, seconds=73):
    """Run the sweeps within `seconds`, and return them. The engine keeps its settings.

    Every arm starts from the same warm cache, filled over the full link with the tokens just before its own. A
    slow link would take seconds an arm to fill it.
    """
    deadline, sweeps = time.monotonic() + seconds, []
    ids = walk(0, PROMPT + WARMUP + ONWARD, engine.model.vocab)
    with Rig(engine) as rig:
        rig.arrange({"expert_cache": expert_cache, "spec": 1})
        for index, (link_gbs, workers) in enumerate(MIXES):
            if (left := deadline - time.monotonic()) <= 0:
                break
            path = Path(folder, f"link{link_gbs}_pool{workers}.json")
            results = strata.sweep(
                engine,
                ids[-ONWARD:],
                pcie_frac=shares_to_try(link_gbs, workers),
                link_gbs=link_gbs,
                pool_workers=workers,
                warmups=ids[:PROMPT],
                warmup_with={"max_tokens": WARMUP, "pcie_frac": 1, "link_gbs": "auto"},
                max_tokens=skip_windows + windows + 1,
                skip_windows=skip_windows,
                repeats=repeats,
                seconds=min(left, 1.2 * left / (len(MIXES) - index)),
                path=path,
            )
            print(f"\n{path.name}, {deadline - time.monotonic():.0f} s left\n{results.markdown()}", flush=True)
            sweeps.append(results)
    return sweeps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--expert-cache", type=int, default=4400)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    with strata.load(arguments.source, context=1024, expert_cache=arguments.expert_cache) as engine:
        share_search(engine, arguments.folder, arguments.expert_cache)

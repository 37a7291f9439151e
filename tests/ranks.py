"""What each rank runs in test_split.py: a task, or with none, replies without end."""

import json
import runpy
import sys
import threading
from pathlib import Path

import strata_nb as strata
from strata_nb.engine import ranks


class Odd(Exception):
    def __init__(self, needs, two):
        super().__init__(needs)


def lock(_):
    return threading.Lock()


def odd(_):
    raise Odd("it cannot be rebuilt", 2)


path, device, *task = sys.argv[1:]
ranks.STALL_SECONDS = 60 if task else 4
engine = strata.load(path, device=device, layer_split=[2], context=1024, expert_cache=20, pool_workers=1)
if not task:
    print("generating", flush=True)
    while True:
        engine.generate([1, 2, 3], 500)


class Late:
    """The other rank never gets this far."""

    def update(self, used):
        return used


def failure(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return type(error).__name__


locked, remote = Late(), engine._windows.stages[1]
locked.lock = threading.Lock()
errors = [failure(engine.tune, policy=Late()), failure(engine.tune, pcie_frac=locked)]
errors += [failure(remote.ask, lock), failure(remote.ask, odd)]
task, tokens, reports = json.loads(task[0]), [], []
oracle, rights = runpy.run_path(Path(__file__).with_name("devices.py"))["oracle"], iter([1, 8, 4] * 99)
engine.observers.append(reports.append)
knowing = oracle(task["prompts"][0] + task["expected"][0], lambda: next(rights))
for drafter, parts in [("mtp", 1), ("mtp", 2), (knowing, 2)]:
    engine.tune(spec=3, drafter=drafter, pipeline_windows=parts)
    tokens.append([engine.generate(prompt, 30, **task["options"]).tokens for prompt in task["prompts"]])
held = sorted({report.held for report in reports if report.cuts})
layers = [list(stage.cache.store.span) for stage in engine.stages]
with strata.record(engine) as trace:
    engine.generate([1, 2], 3)
assert trace.profile()[:4].any(1).all() and trace.is_live
print(json.dumps({"tokens": tokens, "layers": layers, "held": held, "errors": errors}))

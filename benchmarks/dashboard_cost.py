"""What an open dashboard costs in decode speed, and how long a resize of the cache takes.

    python benchmarks/dashboard_cost.py MODEL.gguf [--vram 12GiB] [--output FILE.json]

There is no browser. The dashboard's messages are serialised and signed as a kernel's would be, and then dropped.
"""

import argparse
import hmac
import json
import statistics
import time
from collections import deque
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import comm
import torch

import strata_nb as strata
from strata_nb.lab.dashboard import prompt_for
from strata_nb.lab.results import to_json, write_text
from strata_nb.lab.rig import Rig, describe, environment

OUTPUT = Path(__file__).parent / "results/dashboard_cost.json"


class SerialisingComm(comm.base_comm.BaseComm):
    sent_bytes = 0

    def publish_msg(self, msg_type, data=None, metadata=None, buffers=None, **keys):
        message = json.dumps({"data": data, "metadata": metadata, "comm_id": self.comm_id, **keys}).encode()
        hmac.digest(b"key", message, "sha256")
        SerialisingComm.sent_bytes += len(message)


def watched_run(engine, text, history, **options):
    """Generate from a dashboard whose curves already have `history`. Return it, closed, and the bytes it sent."""
    with patch("comm.create_comm", SerialisingComm):
        panel = strata.dashboard(engine, text, **options)
    try:
        panel.monitor.points.extend(history)
        before = SerialisingComm.sent_bytes
        panel.start()
        panel.wait()
        if panel.error:
            raise strata.StrataError(panel.error)
        return panel, SerialisingComm.sent_bytes - before
    finally:
        panel.close()


def decode_speeds(engine, pairs, seconds):
    """Runs of about `seconds` each, on one text: closed, open, open, closed and so on."""
    text, greedy = "Count on from here." if engine.tokenizer else "1 2 3", {"temperature": 0, "ignore_eos": True}
    trial, _ = watched_run(engine, text, [], max_tokens=64, **greedy)
    history = list(islice(cycle(trial.monitor.points), trial.monitor.points.maxlen))  # full curves cost the most
    options = greedy | {"max_tokens": max(32, round(seconds * trial.reply.stats.decode_tps))}

    def unwatched_run():
        stream = engine.stream(prompt_for(engine, text), **options)
        deque(stream, maxlen=0)
        return stream.reply

    expected, runs = unwatched_run().tokens, []  # and now the cache has seen the text, as it will have for every run
    for is_open in islice(cycle([False, True, True, False]), 2 * pairs):
        panel, sent = watched_run(engine, text, history, **options) if is_open else (None, 0)
        reply = panel.reply if panel else unwatched_run()
        runs.append({"open": is_open, "sent_bytes": sent, "same_text": reply.tokens == expected} | vars(reply.stats))
    return runs


def resize_seconds(engine, slots):
    """Down to half and back, then down to nothing and back."""
    resizes, now = [], slots
    for size in (slots // 2, slots, 0, slots):
        began = time.perf_counter()
        engine.tune(expert_cache=size)
        if engine.device.is_gpu:
            torch.cuda.synchronize(engine.device.torch_device)
        resizes.append({"from": now, "to": size, "seconds": time.perf_counter() - began})
        now = size
    return resizes


def dashboard_cost(engine, output=OUTPUT, pairs=3, seconds=1.1):
    """Measure with plain decoding, whose short windows leave Python the least time. The engine keeps its settings."""
    slots = engine.plan.slots if engine.settings.expert_cache == "auto" else engine.settings.expert_cache
    with Rig(engine) as rig:
        rig.arrange({"spec": 1, "expert_cache": slots})
        runs = decode_speeds(engine, pairs, seconds)
        closed, opened = (
            statistics.median(run["decode_tps"] for run in runs if run["open"] == state) for state in (0, 1)
        )
        summary = {"closed_tps": closed, "open_tps": opened, "cost": 1 - opened / closed}
        summary["resizes"] = resize_seconds(engine, slots)
        result = {"format": "strata_nb.dashboard_cost", "version": 1, "summary": summary, "runs": runs}
        result |= {"setup": describe(engine, slots), "environment": environment()}
        write_text(output, to_json(result))
    print(to_json(summary))
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--vram", default="auto")
    parser.add_argument("--output", type=Path, default=OUTPUT)
    arguments = parser.parse_args()
    with strata.load(arguments.source, vram=arguments.vram, context=2048) as engine:
        dashboard_cost(engine, arguments.output)

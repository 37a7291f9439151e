"""Every figure of the benchmarks page that needs a card, measured on the twin of Flash-Next.

    python benchmarks/flash_next.py [STAGE ...] [--scratch /dev/shm] [--disk DIR] [--folder DIR] [--llama PROGRAM]

The twin is written to `scratch`, which needs 50 GB, and the engine needs as much RAM again. Each measurement is a
sweep, saved as JSON. What a stage cost in time and memory goes into STAGE.json.
"""

import argparse
import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partialmethod
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import strata_nb as strata
from strata_nb.engine.settings import Settings
from strata_nb.lab.bench import bench, walk
from strata_nb.lab.rig import environment
from strata_nb.lab.sweep import digest
from strata_nb.ops.gpu import Gpu
from strata_nb.weights.gguf import LazyTensor, ModelFile, write_gguf

HERE = Path(__file__).parent
SEED = "7"  # the kernels were tuned on seed 0
PACKS = {name: ("--pack", name) for name in ("Q2_0", "IQ2_XS", "IQ3_S")} | {"IQ3_XXS": ()}
PACKS["UD-IQ4_XS"] = ("--pack", "UD-IQ4_XS", "--layers", "32")  # with all 48, file and store would not both fit in RAM
TABLE, TABLE_HEADS = "per_layer_token_embd.weight", 20_000_003 + 2 * np.arange(16, dtype="u8")


class Stages:
    def __init__(self, wanted, scratch, disk, folder, llama=None):
        self.twin, self.folder, self.llama = scratch / "twin.gguf", folder, llama
        self.table, self.on_disk = disk / "twin-table.gguf", disk / "twin.gguf"
        self.wanted, self._written = wanted, None

    def write_twin(self, *flags):
        if self._written != flags:
            subprocess.run([sys.executable, HERE / "twin.py", self.twin, "--seed", SEED, *flags], check=True)
            self._written = flags

    @contextmanager
    def engine(self, name, file=None, **settings):
        """A loaded engine, with the card's memory polled for as long as it lives."""
        poll = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "200"]
        watcher, began = subprocess.Popen(poll, stdout=subprocess.PIPE), time.perf_counter()
        try:
            with strata.Engine(file or ModelFile(self.twin), Settings().changed(settings)) as engine:
                costs = {"load_seconds": time.perf_counter() - began, "expert_bytes": engine.store.nbytes}
                yield engine
                costs["ram_bytes"] = psutil.Process().memory_info().rss
                costs["peak_ram_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        finally:
            watcher.terminate()
        costs["peak_vram_bytes"] = max(map(int, watcher.communicate()[0].split())) << 20
        print(name, costs, flush=True)
        self.save(name, {"settings": settings, "device": engine.device.name, **costs})

    def save(self, name, record):
        (self.folder / f"{name}.json").write_text(
            json.dumps({"version": 1, **record, **environment()}, indent=1) + "\n"
        )

    def keep(self, name, results):
        results.save(self.folder / f"{name}.json")
        names = "decode_tps", "prefill_tps", "tokens_per_window", "hit_rate", "pcie_frac", "followed_walk"
        for arm in results.measured_arms:
            figures = {each: round(arm.median(each), 3) for each in names if each in arm.runs[0]}
            print(f"  {name} {arm.setup['chosen'] if len(results.arms) > 1 else ''} {figures}", flush=True)

    def walks(self, name, engine, prompt, tokens, starts, warmups=0, **settings):
        texts = [walk(start, prompt + tokens) for start in starts]
        prompts = [text[:prompt] for text in texts]
        results = strata.sweep(engine, prompts, max_tokens=tokens, repeats=1, warmups=warmups, **settings)
        for arm in results.measured_arms:
            for run, text in zip(arm.runs, texts, strict=False):
                run["followed_walk"] = run["digest"] == digest(text[prompt:])
        self.keep(name, results)

    def protocol(self, name, engine):
        self.keep(f"{name}-default", bench(engine))
        self.keep(f"{name}-plain", bench(engine, spec=1))

    def prompts(self, name, engine):
        self.walks(f"{name}-64", engine, 64, 2, [20000, 30000, 40000, 50000, 60000], warmups=walk(0, 64))
        self.walks(f"{name}-32K", engine, 32768, 256, [20000])

    def all(self):
        self.write_twin()
        with first_load(), self.engine("all", context=33792) as engine:
            self.protocol("all", engine)
            self.prompts("all", engine)
            if "interfaces" in self.wanted:
                from interfaces import interfaces

                self.save("interfaces", interfaces(engine))

    def small(self):
        self.write_twin()
        with self.engine("12GiB", vram="12GiB", context=33792) as engine:
            self.protocol("12GiB", engine)
            self.prompts("12GiB", engine)
            self.save("12GiB-logits", {"digest": logits_digest(engine)})
            if "lab" in self.wanted:
                from dashboard_cost import dashboard_cost
                from share_search import share_search

                dashboard_cost(engine, self.folder.parent / "dashboard_cost.json")
                share_search(engine, self.folder.parent / "share_search", expert_cache=engine.plan.slots, seconds=64)

    def medium(self):
        self.write_twin()
        with self.engine("24GiB", vram="24GiB", context=1 << 18) as engine:
            self.protocol("24GiB", engine)
            self.walks("24GiB-32K", engine, 32768, 2, [20000], spec=1)
            self.walks("24GiB-128K", engine, 131072, 512, [20000], spec=1)

    def disk(self):
        """With an n-gram table of the real size on a disk, and none of it in the page cache."""
        self.write_twin("--accept", "0.2")
        file = ModelFile(self.twin)
        if not self.table.exists():
            write_table(self.table, file.tensors[TABLE])
        evict(self.table)
        file.tensors[TABLE] = ModelFile(self.table).tensors[TABLE]
        file.metadata["qwen4exp.ple.head_vocab_sizes"] = TABLE_HEADS
        file.metadata["qwen4exp.ple.head_offsets"] = TABLE_HEADS.cumsum() - TABLE_HEADS
        with self.engine("disk", file, vram="24GiB", context=33792, spec=1) as engine:
            self.walks("disk-4K", engine, 4096, 256, [20000])

    def poor_drafts(self):
        self.write_twin("--accept", "0.2")
        with self.engine("accept-0.2", vram="24GiB", context=1 << 20) as engine:
            self.protocol("accept-0.2-24GiB", engine)
            if "million" in self.wanted:  # with no drafts, it does not matter how good the twin's are
                self.walks("24GiB-1M", engine, (1 << 20) - 128, 128, [0], spec=1)

    def packs(self):
        for pack in ("IQ2_XS", "IQ3_S"):
            self.write_twin(*PACKS[pack])
            with self.engine(pack, vram="12GiB", context=4608) as engine:
                self.walks(f"{pack}-12GiB", engine, 4096, 256, [20000])

    def versus(self, packs=("IQ3_XXS", "Q2_0", "UD-IQ4_XS")):
        """Beside llama.cpp, at 12 GiB. Our figure for IQ3_XXS is that of the stage `small`."""
        import llama_cpp

        for pack in packs:
            self.write_twin(*PACKS[pack])
            if pack != "IQ3_XXS":
                with self.engine(pack, vram="12GiB", context=4608) as engine:
                    self.keep(f"{pack}-12GiB", bench(engine))
            for way in llama_cpp.WAYS:
                flags = llama_cpp.flags_for_12_gib(ModelFile(self.twin), way)
                self.save(f"{pack}-llama.cpp-{way}", theirs := llama_cpp.measure(self.llama, self.twin, flags))
                print(" ", pack, way, {name: theirs[name] for name in ("decode_tps", "prefill_tps")}, flush=True)

    def formats(self):
        from formats import format_rates

        with closing(Gpu()) as card:
            self.save("formats", format_rates(card))

    def architectures(self):
        from architectures import architecture_speeds

        self.save("architectures", architecture_speeds())

    def batch(self):
        """Four streams against one, each with a prompt of the protocol. Then the same engine behind the server."""
        from server import crowd, one_stream

        self.write_twin()
        with self.engine("batch", batch=4, context=4608) as engine:
            runs = [
                together(engine, starts)
                for first in (0, 2000, 4000, 6000)
                for starts in ([first], range(first, 80000, 20000))
            ]
            self.save("batch-runs", {"device": engine.device.name, "runs": runs[2:]})
            print(" ", [round(run["total_tps"]) for run in runs], flush=True)
            one_stream(engine, self.folder / "server_stream.json")
            crowd(engine, self.folder / "server_crowd.json")

    def halves(self):
        """Two stages on the two halves of the card, with everything cached: in turn, and pipelined."""
        from half_cards import half_cards

        self.write_twin()
        with half_cards(), self.engine("halves", device=[0, 0], context=33792) as engine:
            timelines, hand_offs, prefill = {}, [], {"in turn": [], "pipelined": []}
            for name, parts in {"in turn": 1, "pipelined": 2}.items():
                with reports_of(engine, timeline) as windows:
                    self.keep(f"halves-{name.replace(' ', '-')}", bench(engine, pipeline_windows=parts))
                timelines[name] = windows[-12:-4]
                hand_offs += [hand_off(window) for window in windows if parts == 1]
            self.walks("halves-widths", engine, 64, 700, [20000], spec=[2, 3], pipeline_windows=[1, 2])
            # The protocol's three texts leave the ratio of the two speeds uncertain by over 1%.
            self.walks("halves-12-texts", engine, 64, 512, range(0, 96000, 8000), pipeline_windows=[1, 2])
            turns, _ = engine._windows.depth, engine.generate(walk(0, 32768), 1)
            for run, (name, depth) in enumerate([("pipelined", turns), ("in turn", 1), ("pipelined", turns)]):
                engine.reset()
                engine._windows.depth = depth
                prefill[name].append(engine.generate(walk(20000 * run, 32768), 1).stats.prefill_tps)
            record = {
                "layers": list(map(len, engine.layers)),
                "hand_off_seconds": np.median(hand_offs),
                "prefill_32K": prefill,
            }
            print(" ", record, flush=True)
            self.save("split", {"device": engine.device.name, **record, "timelines": timelines})

    def two_budgets(self):
        """Two stages of 12 GiB, beside one. They share the card's link, so they take turns."""
        self.write_twin(*PACKS["UD-IQ4_XS"])
        with self.engine("UD-one", vram="12GiB", context=4608) as engine:
            self.keep("UD-one-default", bench(engine))
        with self.engine("UD-two", device=[0, 0], vram="12GiB", context=4608, pipeline_windows=1) as engine:
            with reports_of(engine, timeline) as windows:
                self.keep("UD-two-default", bench(engine))
        seconds = [hand_off(window) for window in windows]
        self.save("UD-hand-off", {"median_seconds": np.median(seconds), "99th_percentile": np.quantile(seconds, 0.99)})
        print("  hand-off", np.quantile(seconds, [0.5, 0.99]), flush=True)

    def low_ram(self):
        """From a real disk, with none of the file in the page cache. Run it in a process of its own, for the peak."""
        if not self.on_disk.exists():
            self.write_twin()
            shutil.copyfile(self.twin, self.on_disk)
        with self.engine("low-ram", ModelFile(self.on_disk), vram="12GiB", ram="28GiB", context=4608) as engine:
            evict(self.on_disk)
            self.walks("low-ram-4K", engine, 4096, 512, [20000])
            self.save("low-ram-logits", {"digest": logits_digest(engine), "in_ram": engine.plan.in_ram})

    def older_cards(self, paths=("RTX30", "V100")):
        """The kernels of an RTX 30 and of a V100, on this card, with the slots that each budget gave its own."""
        self.write_twin()
        slots = {vram: self.slots_at(vram) for vram in ("12GiB", "24GiB")} | {"all": "auto"}
        for name in paths:
            with forced(name), self.engine(f"forced/{name}-path", context=4608) as engine:
                for vram, count in slots.items():
                    engine.tune(expert_cache=count)
                    self.walks(f"forced/{name}-path-{vram}", engine, 4096, 512, [20000], warmups=[walk(0, 64)])

    def slots_at(self, vram):
        return int(strata.Results.open(self.folder / f"{vram}-default.json").arms[0].median("expert_cache"))

    def throttled(self):
        """The RTX 30's kernels, with a host like a desktop's."""
        self.write_twin()
        with forced("RTX30"), mock.patch.object(Gpu, "__init__", partialmethod(Gpu.__init__, instructions="avx2")):
            with self.engine("forced/throttled", vram="12GiB", link_gbs=25, pool_workers=6, context=4608) as engine:
                self.keep("forced/throttled-default", bench(engine))


def forced(path):
    return mock.patch.dict(os.environ, STRATA_NB_ARCHITECTURE={"RTX30": "86", "V100": "70"}[path])


@contextmanager
def first_load():
    """As on a new machine, no kernel has been compiled."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, STRATA_NB_CACHE=empty):
        yield


@contextmanager
def reports_of(engine, kept=lambda report: report):
    """What is `kept` of each window that decodes inside the block."""
    reports = []
    engine.observers.append(observer := lambda report: report.tokens and reports.append(kept(report)))
    yield reports
    engine.observers.remove(observer)


def together(engine, starts, prompt=4096, tokens=512):
    """Some streams' tokens a second, from the end of their last prompt to the end of their last reply."""
    texts = [walk(start, prompt + tokens) for start in starts]
    with reports_of(engine) as reports:
        replies = engine.generate([text[:prompt] for text in texts], tokens, temperature=0)
    return {
        "streams": len(texts),
        "total_tps": sum(report.tokens for report in reports[1:]) / (reports[-1].time - reports[0].time),
        "rows": np.mean([report.rows for report in reports]).item(),
        "followed_walk": all(reply.tokens == text[prompt:] for reply, text in zip(replies, texts, strict=True)),
    }


def hand_off(window):
    """From the end of the first stage's layers to the start of the last one's."""
    first, last = window["stages"]
    return last[0][0] - first[0][1]


def timeline(report):
    stages = [stage.parts for stage in report.stages]
    return {"opened": report.stages[-1].opened, "tokens": report.tokens, "held": report.held, "stages": stages}


def logits_digest(engine):
    """The walk would survive a wrong expert. The logits' bits would not."""
    found = hashlib.sha256(engine.logits(walk(30000, 40), window=4).numpy().tobytes()).hexdigest()[:16]
    print("  logits", found, flush=True)
    return found


def evict(path):
    with path.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_table(path, small):
    """The twin's small table, over and over."""
    rows = int(TABLE_HEADS.sum())
    pieces = (small.data[: rows - done] for done in range(0, rows, len(small.data)))
    write_gguf(path, {}, [LazyTensor(TABLE, small.format, (rows, small.shape[1]), pieces)])


STAGES = ["all", "interfaces", "small", "lab", "medium", "batch", "halves", "older_cards", "throttled", "versus"]
STAGES += ["two_budgets", "packs", "formats", "architectures", "poor_drafts", "million", "disk", "low_ram"]
WITHIN = {"interfaces": "all", "lab": "small", "million": "poor_drafts"}  # these run inside other stages

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", help=f"Of {', '.join(STAGES)}. Some need another: {WITHIN}.")
    parser.add_argument("--scratch", type=Path, default=Path("/dev/shm"))
    parser.add_argument(
        "--disk", type=Path, default=Path("."), help="For an n-gram table of 28.8 GB, and for the twin."
    )
    parser.add_argument("--folder", type=Path, default=HERE / "results/h200")
    parser.add_argument("--llama", default="llama-server", help="See llama_cpp.py for how to build it.")
    arguments = parser.parse_args()
    (arguments.folder / "forced").mkdir(parents=True, exist_ok=True)
    stages = Stages(arguments.stages or STAGES, arguments.scratch, arguments.disk, arguments.folder, arguments.llama)
    for stage in stages.wanted:
        if stage not in WITHIN:
            getattr(stages, stage)()

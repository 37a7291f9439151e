"""How fast the pool reads experts of each format, beside the rate at which the same threads read the RAM.

    python benchmarks/pool_rates.py [--workers 14] [--instructions avx2] [--formats Q4_K IQ3_S] [--out FILE.json]

The experts have Flash-Next's shapes. A block of 256 does not fit their width of 640, so those formats are gate and up
only, with IQ4_NL as down. A trial reads every expert of the store once, in random order, in jobs of 2 or 16 experts
that each have 1 or 2 of a window's rows. Each figure is that of the fastest trial.
"""

import argparse
import json
import timeit
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch

from strata_nb.experts.jobs import Jobs, run_experts
from strata_nb.experts.store import Store, random_experts
from strata_nb.lab.results import write_text
from strata_nb.lab.rig import environment
from strata_nb.ops.compile import INSTRUCTION_SETS, compile_c, ffi
from strata_nb.ops.device import Device, standalone, to_c
from strata_nb.ops.host import host_memory
from strata_nb.ops.pool import default_workers, usable_cores
from strata_nb.ops.products import receive
from strata_nb.weights.formats import FORMATS

HERE = Path(__file__).resolve().parent
HIDDEN, WIDTH, WINDOW = 2560, 640, 4
EXPERTS, ROWS = (2, 16), (1, 2)


def best_gbs(run, size, trials):
    return size / min(timeit.repeat(run, number=1, repeat=trials)) / 1e9


def ram_gbs(device, memory, trials):
    ffi.cdef("void read_ram(const void *, void *);", override=True)
    kernel, sums = compile_c(str(HERE / "read_ram.c"), {}).read_ram, torch.empty(len(memory) >> 18)
    args = ffi.new("DequantizeArgs *", to_c({"table": {"data": memory, "row_bytes": 1 << 18}, "out": sums}))
    args.rows = len(sums)
    steps = {"steps": ffi.new("Step[]", [(kernel, args)]), "count": 1}
    return best_gbs(lambda: device.pool.run(steps), len(memory), trials)


def record(device, ffn, addresses, rows):
    """A function that runs a job for each row of `addresses`."""
    program, (_, experts) = standalone(device, WINDOW), addresses.shape
    x = receive(program, "x", device.mapped("x", WINDOW, HIDDEN).normal_())
    program, out = replace(program, on_pool=True), device.mapped("out", WINDOW, experts, HIDDEN)
    jobs = np.zeros((*addresses.shape, 4), np.int64)  # a Job's third word is its first pair, and how many it has
    jobs[..., 0], jobs[..., 2] = addresses, rows * np.arange(experts) + (rows << 32)
    count, pairs = torch.tensor([experts]).int(), torch.arange(rows * experts).view(rows, -1).T.contiguous().int()
    for job in torch.from_numpy(jobs):
        run_experts(program, Jobs(count, job, pairs), [ffn], x, out, None)
    run = device.build(program)
    return lambda held=program: run()


def measure(device, ffn, memory, trials):
    one, count = Store([ffn]), len(memory) // ffn.nbytes // max(EXPERTS) * max(EXPERTS)
    one.fill(device)
    memory.numpy()[: count * ffn.nbytes].reshape(count, -1)[:] = one.memory.numpy()
    addresses = memory.data_ptr() + ffn.nbytes * np.random.default_rng(0).permutation(count)
    jobs = []
    for experts, rows in product(EXPERTS, ROWS):
        run = record(device, ffn, addresses.reshape(-1, experts), rows)
        jobs.append({"experts": experts, "rows": rows, "gbs": best_gbs(run, count * ffn.nbytes, trials)})
    return {"up": ffn.up.format.name, "down": ffn.down.format.name, "expert_bytes": ffn.nbytes, "jobs": jobs}


def main(workers, instructions, formats, megabytes, trials, out):
    device, memory = Device(workers, instructions), host_memory(megabytes << 20)
    ffns = [random_experts(1, HIDDEN, WIDTH, up, "IQ4_NL" if WIDTH % FORMATS[up].block else up) for up in formats]
    record(device, ffns[0], np.zeros((0, 1)), 1)  # makes the buffers that the threads share
    with ThreadPoolExecutor(usable_cores()) as threads:  # compiles them side by side
        list(threads.map(lambda ffn: record(device, ffn, np.zeros((1, 1)), 1), ffns))
    with device.pool.at_home():
        memory.numpy().fill(1)
    ram, results = ram_gbs(device, memory, 3 * trials), []
    print(
        f"{workers} threads, {instructions}: the RAM gives {ram:.1f} GB/s. GB/s and share of that, by experts x rows:"
    )
    print(" " * 16, *(f"{experts:>6} x {rows}" for experts, rows in product(EXPERTS, ROWS)))
    for ffn in ffns:
        results.append(found := measure(device, ffn, memory, trials))
        rates = (f"{job['gbs']:5.1f} {job['gbs'] / ram:4.0%}" for job in found["jobs"])
        print(f"{found['up']:8}{found['down']:8}", *rates, flush=True)
    setup = {"workers": workers, "instructions": instructions, "store_bytes": len(memory), "ram_gbs": ram}
    result = environment() | setup | {"hidden": HIDDEN, "width": WIDTH, "window": WINDOW, "formats": results}
    write_text(out, json.dumps(result, indent=1) + "\n")
    print(f"Wrote {out}")


if __name__ == "__main__":
    packed = [name for name, format in FORMATS.items() if format.block > 1]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=default_workers(beside_gpu=True))
    parser.add_argument("--instructions", choices=INSTRUCTION_SETS, default="native")
    parser.add_argument("--formats", nargs="+", choices=packed, default=packed, metavar="FORMAT")
    parser.add_argument("--megabytes", type=int, default=768, help="the store's size, to be far above the L3 cache's")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--out", type=Path, default=HERE / "results/pool_rates.json")
    main(**vars(parser.parse_args()))

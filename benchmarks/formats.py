"""How fast a card multiplies each format, for a window of 1 row and of 4. flash_next.py runs it.

The small case is a chain of square matrices, and the large one a single matrix like a model's head.
"""

import time
from itertools import product

import numpy as np
import torch

from strata_nb.ops.device import standalone
from strata_nb.ops.products import project, random_matrix, receive
from strata_nb.weights.formats import FORMATS
from strata_nb.weights.gguf import Tensor

COLUMNS, SHAPES = 2560, {"small": (24, 2560), "large": (1, 98304)}  # how many matrices, and their rows


def matrices(format, count, rows):
    sample = random_matrix(format, 256, COLUMNS)
    data = np.tile(sample.data, (rows // 256, 1))
    return [Tensor(f"{format} {rows} {index}", sample.format, (rows, COLUMNS), data) for index in range(count)]


def seconds_for(device, run, repeats):
    def once():
        began = time.perf_counter()
        for _ in range(repeats):
            run()
        torch.accelerator.synchronize() if device.is_gpu else None
        return (time.perf_counter() - began) / repeats

    return min(once() for _ in range(3))


def format_rates(device, formats=FORMATS, repeats=20):
    """GB/s, by format and then by case."""
    weights = {key: matrices(key[0], *SHAPES[key[1]]) for key in product(formats, SHAPES)}
    rates = {format: {} for format in formats}
    for rows in (1, 4):
        setup = standalone(device, rows)
        x = receive(setup, "x", device.mapped("x", rows, COLUMNS).normal_())
        programs = [standalone(device, rows) for _ in weights]
        for program, tensors in zip(programs, weights.values(), strict=True):
            for tensor in tensors:
                project(program, x, [tensor], split=len(tensors) > 1)
        prepare, *runs = device.build_all([setup, *programs])
        prepare()
        for ((format, size), tensors), run in zip(weights.items(), runs, strict=True):
            gigabytes = sum(tensor.data.nbytes for tensor in tensors) / 1e9
            rates[format][f"{size}, {rows}"] = gigabytes / seconds_for(device, run, repeats)
    return {"device": device.name, "columns": COLUMNS, "shapes": SHAPES, "gbs": rates}

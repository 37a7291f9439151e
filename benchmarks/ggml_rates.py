"""How fast one core gets through each format with ggml's dot products, which are those of Strata's CPU pool.

    python benchmarks/ggml_rates.py llama.cpp/build/bin/libggml-cpu.so

One row of activations meets matrices of an expert's shape, 64 MB of them in all, so they come from RAM. The formats
take turns, and each keeps its least CPU time.
"""

import argparse
import ctypes
import time
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p

import numpy as np

from strata_nb.weights.formats import FORMATS, random_blocks

COLUMNS = dict.fromkeys("IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS Q4_K Q5_K".split(), 2560)  # gate and up
COLUMNS |= dict.fromkeys("Q2_0 IQ4_NL Q5_1 Q8_0".split(), 640)  # down
BYTES, ROUNDS = 64 << 20, 9


class Memory(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


def bind(path):
    ggml = ctypes.CDLL(path)
    for name, arguments in {
        "ggml_init": [Memory],
        "ggml_new_tensor_2d": [c_void_p, c_int, c_int64, c_int64],
        "ggml_get_data": [c_void_p],
        "ggml_mul_mat": [c_void_p] * 3,
        "ggml_new_graph": [c_void_p],
        "ggml_build_forward_expand": [c_void_p] * 2,
        "ggml_graph_compute_with_ctx": [c_void_p, c_void_p, c_int],
    }.items():
        getattr(ggml, name).argtypes, getattr(ggml, name).restype = arguments, c_void_p
    return ggml


def product(ggml, format, columns, rng):
    """A function that multiplies on one thread, and the bytes that it reads."""
    context = ggml.ggml_init(Memory(BYTES + (8 << 20), None, False))

    def tensor(kind, data):
        made = ggml.ggml_new_tensor_2d(context, kind.id, columns, len(data))
        ctypes.memmove(ggml.ggml_get_data(made), data.ctypes.data, data.nbytes)
        return made

    matrix = random_blocks(format, 640 * 2560 // columns, columns, rng, rms=0.02)
    weights = np.tile(matrix, (BYTES // matrix.nbytes, 1))
    row, graph = tensor(FORMATS["F32"], rng.standard_normal((1, columns), np.float32)), ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, ggml.ggml_mul_mat(context, tensor(format, weights), row))
    return lambda: ggml.ggml_graph_compute_with_ctx(context, graph, 1), weights.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    ggml, rng = bind(parser.parse_args().library), np.random.default_rng(0)
    products = {name: product(ggml, FORMATS[name], columns, rng) for name, columns in COLUMNS.items()}
    rates = dict.fromkeys(products, 0.0)
    for _ in range(ROUNDS):
        for name, (run, size) in products.items():
            start = time.thread_time()
            run()
            rates[name] = max(rates[name], round(size / (time.thread_time() - start) / 1e9, 1))
    print(rates, "GB/s")


if __name__ == "__main__":
    main()

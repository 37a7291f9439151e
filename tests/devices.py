"""The devices that tests run on: the CPU in each instruction set, a real card, and an emulated one."""

import ctypes
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

import strata_nb as strata
from strata_nb.experts.share import Rates
from strata_nb.ops.compile import KERNEL_ARGS, KERNELS, cached_build, codebooks, defines, ffi
from strata_nb.ops.device import Device, compile_all
from strata_nb.ops.gpu import Gpu

HERE = Path(__file__).parent
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")


@cache
def _emulated_library(file, constants):
    kernels = [kernel for kernel in KERNEL_ARGS if f"KERNEL({kernel}," in (KERNELS / file).read_text()]
    entries = "".join(f"#define emulate run_{k}\nEMULATE({k}, {KERNEL_ARGS[k]})\n#undef emulate\n" for k in kernels)
    source = f'#include <chrono>\n#include "cuda.h"\n#include "{KERNELS / file}"\n{entries}'
    flags = "-O1 -std=c++17 -shared -fPIC -w -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE".split()
    flags += ["-D__CUDA_ARCH__=900", "-fno-gnu-unique", *defines(dict(constants))]

    def build(out):
        with tempfile.TemporaryDirectory() as generated:
            Path(generated, "codebooks.h").write_text(codebooks())
            command = ["c++", *flags, "-I", generated, "-I", HERE / "emulated", "-x", "c++", "-", "-o", out]
            subprocess.run(command, input=source.encode(), check=True)

    recipe = flags, source, [path.read_text() for path in sorted((HERE / "emulated").glob("*.h"))]
    return ctypes.CDLL(str(cached_build(file, recipe, ".so", build)))


class EmulatedGpu(Gpu):
    """Runs the kernels' GPU build, warps and all, on the CPU. It talks to a real pool through the mailbox."""

    name, resident_blocks, free, context_bytes = "emulated GPU", 3, 4 << 30, 300 << 20
    __init__, close, is_idle, trim, pin = Device.__init__, Device.close, Device.is_idle, Device.trim, Device.pin
    reserve, allocate, allocate_mapped = Device.reserve, Device.allocate, Device.allocate_mapped

    def build(self, program):
        self.register_jobs(program)
        libraries = compile_all(program.launches, lambda file, known: _emulated_library(file, tuple(known.items())))
        steps = [
            (getattr(library, f"run_{launch.kernel}"), launch.struct(), min(launch.tasks, 5))
            for library, launch in zip(libraries, program.launches, strict=True)
        ]

        def replay():
            for kernel, struct, blocks in steps:
                kernel(ctypes.c_void_p(int(ffi.cast("size_t", struct))), blocks)

        return replay


def make_device(kind, **options):
    if kind in ("cuda", "emulated"):
        return {"cuda": Gpu, "emulated": EmulatedGpu}[kind](**options)
    return Device(instructions="native" if kind == "cpu" else kind, **options)


def load_on(kind, source, **settings):
    if kind in ("cpu", "cuda"):
        return strata.load(source, device=kind, **settings)
    with (
        mock.patch("strata_nb.engine.engine.open_device", lambda _: make_device(kind)),
        mock.patch("strata_nb.engine.engine.measure_rates", lambda *_: Rates(link=1, pool=1)),
    ):
        return strata.load(source, **settings)


def row_errors(found, expected):
    expected = torch.as_tensor(expected).cpu()
    return (found.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)

"""Every format in every kernel variant, against gguf's dequantiser."""

from functools import cache

import numpy as np
import pytest
import torch
from devices import AVX2, CUDA, make_device, row_errors

from strata_nb.decode.recording import Recording, store_of
from strata_nb.experts.jobs import expert_args, job_list, run_experts, scratch_bytes
from strata_nb.experts.store import Store, random_experts
from strata_nb.model.config import RandomWeights, small_config
from strata_nb.model.draft import DraftLayer
from strata_nb.model.transformer import Transformer
from strata_nb.ops.compile import KERNELS, compile_cuda
from strata_nb.ops.device import KvLayout, Launch, Span, Tally, compile_all, standalone
from strata_nb.ops.memory import Extent
from strata_nb.ops.products import floats, project, random_matrix, receive
from strata_nb.weights.formats import FORMATS, dequantize

VARIANTS = ["cpu", AVX2, "portable", "emulated", CUDA]


def widths(format):
    return [640, 2560] if FORMATS[format].block < 256 else [768, 2560]


@pytest.mark.parametrize("format", FORMATS)
def test_row_reader_equals_gguf(format):
    for columns in widths(format):
        matrix = random_matrix(format, 40, columns)
        assert np.array_equal(floats(matrix), dequantize(matrix.data, matrix.format))


def as_mapped(device, name, values):
    return device.mapped(name, *values.shape).copy_(values)


@cache
def products(variant, rows, in_halves=False):
    """Each format's products with whole numbers that int8 holds exactly, from one program."""
    device, found = make_device(variant), {}
    device.capacity = 32 if in_halves else 8
    program, generator = standalone(device, rows), torch.Generator().manual_seed(0)
    for format in FORMATS:
        for columns in widths(format):
            x = torch.randint(-127, 128, (19, columns), generator=generator).float()[:rows]
            x[:, 5::32] = 127
            matrix, name = random_matrix(format, 70, columns), f"{format} {columns}"
            given = receive(program, "x", as_mapped(device, name, x))
            if in_halves:
                given = given._replace(halves=device.buffer((name, "halves"), *x.shape, dtype=torch.half).copy_(x))
            (out,) = project(program, given, [matrix], True, name=name)
            found[format, columns] = x, matrix, out
    device.stretch(Extent(1, rows))
    device.build(program)(Span(0, rows))
    found = {key: (x, matrix, out.values[:rows].sum(1).cpu()) for key, (x, matrix, out) in found.items()}
    device.close()
    return found


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("variant", VARIANTS)
def test_product_equals_gguf(variant, rows, format):
    for columns in widths(format):
        x, matrix, found = products(variant, rows)[format, columns]
        expected = x.double() @ torch.from_numpy(dequantize(matrix.data, matrix.format)).double().T
        assert (found[:, : len(matrix.data)] - expected).abs().max() < 1e-5 * expected.std()


@pytest.mark.parametrize("variant", ["emulated", CUDA])
def test_eight_rows_on_the_tensor_cores_have_the_bits_of_one(variant):
    one, several = products(variant, 1), products(variant, 5)
    assert [key for key in one if not torch.equal(one[key][2][0], several[key][2][0])] == []


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("variant", ["emulated", CUDA])
def test_product_in_halves_equals_gguf(variant, format):
    for columns in widths(format):
        for long_or_window in (products(variant, 9), products(variant, 19, in_halves=True)):
            x, matrix, found = long_or_window[format, columns]
            expected = x @ torch.from_numpy(dequantize(matrix.data, matrix.format)).T
            assert row_errors(found[:, : len(matrix.data)], expected).max() < 1e-3


@cache
def expert_outputs(variant, rows):
    """One expert of each format, which a GPU first copies from the store."""
    device = make_device(variant)
    layers = [random_experts(2, 2560, widths(name)[0], name, name) for name in FORMATS]
    store, program = Store(layers), standalone(device, rows)
    store.fill(device)
    inputs = torch.randn(5, 2560, generator=torch.Generator().manual_seed(0))[:rows]
    inputs[:, :64] *= torch.tensor([0, 1e-39]).repeat_interleave(32)  # an empty block, and a subnormal one
    x, outputs = receive(program, "x", as_mapped(device, "x", inputs)), {}
    scratch = device.buffer("scratch", 3, scratch_bytes(layers), dtype=torch.uint8)
    for index, (name, layer) in enumerate(zip(FORMATS, layers, strict=True)):
        work = job_list(device, 1 + index, 8, mapped=False)
        work.count[0], work.pairs[:] = 1, torch.arange(8)
        work.jobs[0] = torch.tensor([0, store.device_address + int(store.starts[2 * index + 1]), rows << 32, 0])
        outputs[name] = device.buffer(name, 8, 1, 2560)
        run_experts(program, work, [layer], x, outputs[name], scratch)
    device.build(program)()
    found = {name: (inputs, layer, outputs[name][:rows, 0].cpu()) for name, layer in zip(FORMATS, layers, strict=True)}
    device.close()
    return found


def in_floats(x, layer, expert):
    gate, up, down = (torch.from_numpy(dequantize(tensor.data[expert], tensor.format)) for tensor in layer)
    return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


@pytest.mark.parametrize("format", FORMATS)
def test_expert_is_close_to_floats(format):
    x, layer, found = expert_outputs("cpu", 5)[format]
    assert row_errors(found, in_floats(x, layer, 1)).max() < (1e-5 if layer.up.format.block == 1 else 0.02)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("variant", VARIANTS)
def test_expert_has_the_same_bits_everywhere(variant, rows):
    here, on_cpu = expert_outputs(variant, rows), expert_outputs("cpu", 5)
    assert [name for name in FORMATS if not torch.equal(here[name][2], on_cpu[name][2][:rows])] == []


@pytest.mark.parametrize("variant", ["emulated", "emulated V100", CUDA])
def test_long_experts_are_close_to_floats(variant):
    device, names, rows = make_device(variant), list(FORMATS), 19
    layers = [random_experts(1, 256, 256, name, name) for name in names]
    layers.append(random_experts(1, 256, 96, "Q4_K", "Q8_0")._replace(up=random_experts(1, 256, 96, "Q2_0", "F16").up))
    store, program, inputs = Store(layers), standalone(device, rows), torch.randn(rows, 256)
    store.fill(device)
    x, outputs = receive(program, "x", as_mapped(device, "x", inputs)), device.buffer("out", len(layers), rows, 1, 256)
    pairs = device.buffer("pairs", rows, dtype=torch.int32).copy_(torch.randperm(rows))
    for index, layer in enumerate(layers):
        work = job_list(device, 1 + index, rows, mapped=False)._replace(pairs=pairs)
        work.count[1] = 1
        work.jobs[0] = torch.tensor([store.device_address + int(store.starts[index]), 0, rows << 32, 0])
        for kernel in ("up", "down"):
            args, formats = expert_args(program, work, [layer], x, outputs[index]), [tensor.format for tensor in layer]
            program.launch(f"experts_long.cu:long_experts_{kernel}", 3, {}, args, formats)
    device.stretch(Extent(1, rows))
    device.build(program)(Span(0, rows))
    errors = [
        row_errors(out[:, 0], in_floats(inputs, layer, 0)).max() for layer, out in zip(layers, outputs, strict=True)
    ]
    device.close()
    assert max(errors) < 3e-3, dict(zip(names, errors, strict=False))


@pytest.mark.parametrize("architecture", [70, 75, 80, 86, 89, 90, 100, 120])
def test_every_cuda_source_compiles(architecture):
    from cuda.bindings import nvrtc

    if architecture not in nvrtc.nvrtcGetSupportedArchs()[1]:
        pytest.skip("this NVRTC does not know that card")
    weights = RandomWeights({}, formats=("Q4_K", "IQ3_S", "Q8_0") if architecture == 70 else ("Q8_0",))
    drafter = DraftLayer(model := Transformer(small_config(), weights), weights)
    card, launches = make_device("emulated"), [Launch("branch.cu", "decide", {})]
    for card.in_halves in {False, architecture > 70}:
        recording = Recording(
            model, drafter, store_of(model, drafter), Tally(card), KvLayout(8, 4) if architecture < 80 else None
        )
        recording.record([1, card.limit.rows])
        launches += [launch for program in recording.programs.values() for launch in program.kernels]
    files = {path.name for path in KERNELS.glob("*.cu") if architecture > 70 or "_tensor" not in path.name}
    assert {launch.file for launch in launches} == files
    codes = compile_all(launches, lambda file, constants: compile_cuda(file, constants, architecture))
    assert all(launch.kernel.encode() in code.read_bytes() for launch, code in zip(launches, codes, strict=True))

import struct

import gguf
import numpy as np
import pytest

from strata_nb.errors import SettingError
from strata_nb.weights.formats import FORMATS, WRITABLE, dequantize, quantize, random_blocks

Q2_0 = FORMATS["Q2_0"]


def rng():
    return np.random.default_rng(0)


def round_trip(values, name):
    return dequantize(quantize(values, FORMATS[name]), FORMATS[name])


def test_sizes_are_those_of_the_published_packs():
    matrix = {"Q2_0": 460_800, "IQ1_M": 358_400, "IQ3_XXS": 627_200, "Q4_K": 921_600, "Q8_0": 1_740_800}
    assert {name: FORMATS[name].nbytes(2560 * 640) for name in matrix} == matrix
    assert len({format.id for format in FORMATS.values()}) == 23


def test_q2_0_follows_its_formula():
    blocks = random_blocks(Q2_0, 3, 640, rng())
    expected = [
        (((block[2 + j // 4] >> 2 * (j % 4)) & 3) - 1) * struct.unpack("<e", bytes(block[:2]))[0]
        for block in blocks.reshape(-1, 18).tolist()
        for j in range(64)
    ]
    assert dequantize(blocks, Q2_0).ravel().tolist() == expected


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("rms", [0.02, 1.0])
def test_random_blocks_are_finite_and_have_their_rms(format, rms):
    blocks = random_blocks(format, 40, 2560, rng(), rms)
    values = dequantize(blocks, format)
    assert blocks.dtype == np.uint8 and blocks.shape == (40, format.nbytes(2560))
    assert values.dtype == np.float32 and np.sqrt(np.mean(values**2)) == pytest.approx(rms, rel=0.1)
    assert abs(values.mean()) < 0.1 * rms


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_dequantize_takes_strided_stacks_and_single_rows(format):
    blocks = random_blocks(format, 12, 512, rng())
    values = dequantize(blocks, format)
    assert np.array_equal(dequantize(blocks.reshape(3, 4, -1)[:, 2:], format), values.reshape(3, 4, -1)[:, 2:])
    assert np.array_equal(dequantize(blocks[5], format), values[5])


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q8_0", "Q4_0"])
def test_pieces_join_to_the_bytes_that_gguf_writes(name):
    values = rng().standard_normal((3, 150, 640), np.float32)  # more than two pieces
    values[0, 0, :32], values[0, 1, :6] = 0, [127, 0.5, -0.5, 2.5, -126.5, np.nextafter(np.float32(0.5), 0)]  # ties
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[name]).view(np.uint8)
    assert np.array_equal(quantize(values, FORMATS[name]), expected)


@pytest.mark.parametrize(("name", "levels"), [("IQ4_NL", gguf.quants.IQ4_NL.kvalues), ("Q2_0", (-1, 0, 1, 2))])
def test_scales_are_close_to_the_best_possible(name, levels):
    values, levels = rng().standard_normal((200, FORMATS[name].block), np.float32), np.array(levels)
    peaks = np.abs(values).max(1)[:, None, None] / np.abs(levels).max()
    tries = [*np.linspace(-2, -0.3, 200), *np.linspace(0.3, 2, 200)]
    best = np.min([((values[..., None] - peaks * t * levels) ** 2).min(2).sum(1) for t in tries], 0).sum()
    assert np.sqrt(((round_trip(values, name) - values) ** 2).sum() / best) < 1.05


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WRITABLE)
def test_zeros_and_tiny_weights_stay_zero(name):
    values = np.array([[0.0] * 64, [1e-20] * 64], np.float32)
    assert np.abs(round_trip(values, name)).max() < 1e-19


def test_refusals_name_the_cause():
    with pytest.raises(SettingError, match="Q4_K.*Q8_0"):
        quantize(np.zeros((1, 256)), FORMATS["Q4_K"])
    with pytest.raises(SettingError, match="64.*160"):
        quantize(np.zeros((2, 160)), Q2_0)

"""Other tools' token files."""

import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import TESTS, articles_of

from fastai_lmfast import TokenStore

FAULTS = TESTS / "faults"


def test_token_files_whose_marker_comes_first():
    np.save("a.npy", np.array([2, 3, 4, 2, 3], np.uint16))
    np.save("b.npy", np.array([4, 2, 3], np.uint16))
    assert articles_of(TokenStore.from_token_files("*.npy", eos=2)) == [[2, 3, 4], [2, 3], [4], [2, 3]]
    np.array([20240801, 7, 5, *[0] * 253, 1, 3, 4, 1, 3], np.uint32).tofile("llama.bin")
    assert articles_of(TokenStore.from_token_files("llama.bin", tok=FAULTS / "bos_tokenizer")) == [[1, 3, 4], [1, 3]]


@pytest.mark.parametrize(("code", "dtype"), [(1, np.uint8), (2, np.int8), (3, np.int16)])
def test_megatrons_narrow_types(code, dtype):
    np.array([5, 6, 7], dtype).tofile("m.bin")
    index = struct.pack("<9sQBQQ2i5q", b"MMIDIDX\0\0", 1, code, 2, 3, 2, 1, 0, 2 * dtype().itemsize, 0, 1, 2)
    Path("m.idx").write_bytes(index)
    assert articles_of(TokenStore.from_token_files("m")) == [[5, 6], [7]]

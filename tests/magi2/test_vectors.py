"""MAGI-2 against the official code's outputs. SPLITREEL_MAGI2_VECTORS names another folder of vector files."""

import os
from pathlib import Path

import pytest

from support.magi2_vectors import VECTORS, check_vector

FOLDER = Path(os.environ.get("SPLITREEL_MAGI2_VECTORS") or VECTORS)
FILES = sorted(FOLDER.glob("*.safetensors"))

pytestmark = pytest.mark.magi2_vectors


def test_the_folder_holds_vectors():
    assert FILES, f"{FOLDER} has no .safetensors files"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_vector(magi2, count, path):
    check_vector(path, magi2(count))

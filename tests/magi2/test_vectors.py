"""MAGI-2 against the official code's outputs.

SPLITREEL_MAGI2_VECTORS names another folder of vector files. They are run on the tiny checkpoint of tests/data, or on a
`tiny_ckpt` folder in or beside theirs.
"""

import functools
import os
from pathlib import Path

import pytest

from splitreel.models.magi2.config import read_config
from splitreel.models.magi2.workers import Workers
from splitreel.parallel.files import file_ref
from support.magi2_tiny import VECTORS
from support.magi2_vectors import check_vector, is_vector

FOLDER = Path(os.environ.get("SPLITREEL_MAGI2_VECTORS") or VECTORS).absolute()
FILES = sorted(filter(is_vector, FOLDER.rglob("*.safetensors")))

pytestmark = pytest.mark.magi2_vectors


@pytest.fixture(scope="module")
def model(request, workers):
    own = [path for path in (FOLDER / "tiny_ckpt", FOLDER.parent / "tiny_ckpt") if path.is_dir()]
    if not own:
        return request.getfixturevalue("magi2")
    return functools.cache(lambda count: Workers(file_ref(own[0]), read_config(own[0]), workers(count)))


def test_the_folder_holds_vectors():
    assert FILES, f"{FOLDER} has no vector files"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
@pytest.mark.release_except("1-", "3-")
def test_vector(model, count, path):
    check_vector(path, model(count))

import functools

import pytest

from splitreel.models.magi2.config import read_config
from splitreel.parallel.files import file_ref
from support.magi2_tiny import write_magi2


@pytest.fixture(scope="session")
def magi2_folder(tmp_path_factory):
    return write_magi2(tmp_path_factory.mktemp("models") / "magi2")


@pytest.fixture(scope="session")
def config(magi2_folder):
    return read_config(magi2_folder)


@pytest.fixture(scope="session")
def magi2(magi2_folder, config, workers):
    """magi2(3, layout="ring") is the tiny model on three workers. The handles are kept, so that nothing reloads."""
    from splitreel.models.magi2.workers import Workers  # not at the top: some tests here run with torch alone

    return functools.cache(lambda count, **options: Workers(file_ref(magi2_folder), config, workers(count, **options)))

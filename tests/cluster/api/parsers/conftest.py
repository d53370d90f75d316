import functools

import pytest

from tests.support.call_families import Model


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @functools.cache
    def made(family, published, **options):
        return Model(tmp_path_factory.mktemp("family"), family, published, **options)

    return lambda family, published=None, **options: made(family, published, **options)

import shutil

import pytest

import statetree as st
from tests.ranks import on_ranks
from tests.storage.samples import LAYOUTS, share, use_tiny_chunks


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """Holds `LAYOUT/SEED` for the seeds 0 and 1, each saved by three ranks. Not to be changed.

    `incremental/LAYOUT/SEED` is the same in format 2, where 0 shares some of its objects with 1.
    """
    folder = tmp_path_factory.mktemp("originals")

    def save(rank):
        use_tiny_chunks()
        for layout in LAYOUTS:
            for seed in (0, 1):
                st.save(share(seed, rank, 3), folder / layout / str(seed), layout=layout)
            base = folder / "incremental" / layout / "1"
            for seed in (1, 0):
                st.save(share(seed, rank, 3), base.with_name(str(seed)), layout=layout, base=base)

    on_ranks(3, save)
    return folder


@pytest.fixture
def saved(originals, layout, path):
    """A checkpoint of `whole(0)` for the test to do with as it likes."""
    return shutil.copytree(originals / layout / "0", path)


@pytest.fixture
def other(originals, layout):
    """A checkpoint of `whole(1)`, whose files have the same names and sizes."""
    return originals / layout / "1"

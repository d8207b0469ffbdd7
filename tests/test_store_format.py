"""The stored format: a store of version 1 stays usable."""

import shutil
from pathlib import Path

import pytest
from fixtures.make_store_v1 import STEPS, field, gappy
from stores import assert_holds, contents

import dmast


@pytest.mark.filterwarnings("error")
def test_a_store_of_version_1_opens_and_updates(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "store_v1.zip", store := tmp_path / "v1.zarr")
    assert_holds(contents(store), gappy()[:STEPS])
    assert dmast.info(store)["format_version"] == 1
    assert not dmast.update(store, gappy()[STEPS:]).refitted
    result = contents(store)
    assert_holds(result, gappy())
    assert abs(result.sst - field()).where(gappy().isnull())[STEPS:].mean() < 0.3 * field().std()

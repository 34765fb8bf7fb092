"""A column with an id name whose values start to repeat after the rows that give the provisional schema."""

import numpy as np
import pytest

from bochner.store.dataset import open_dataset


@pytest.mark.parametrize(("repeat_count", "expected"), [(8_000, ["user_id", "x"]), (100, ["x"])])
def test_all_rows_decide_whether_a_column_is_an_id(cli, tmp_path, repeat_count, expected):
    user_ids = np.append(np.arange(12_000), np.arange(repeat_count))
    rows = (f"{user_id},{index + 0.5},{index % 2}\n" for index, user_id in enumerate(user_ids))
    (tmp_path / "rows.csv").write_text("user_id,x,y\n" + "".join(rows))
    cli("ingest", tmp_path / "rows.csv", tmp_path / "rows.zarr", "--target", "y")
    assert list(open_dataset(tmp_path / "rows.zarr").schema.names) == expected

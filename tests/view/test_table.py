import csv
import io
import sys

import numpy as np
import pandas
import pytest

import statetree as st

TREE = {"small": np.ones(2), "broken": np.full(2, np.nan), "large": np.full(2, 9.0)}


def test_a_table_becomes_a_data_frame():
    table = st.stats(TREE)
    for frame in (table.to_pandas(), pandas.DataFrame(table)):
        assert tuple(frame.columns) == table.columns
        assert frame.set_index("path").loc["large", "max"] == 9
    assert tuple(table[:0].to_pandas().columns) == table.columns


def test_sorting_puts_nan_first_and_then_the_largest():
    assert st.stats(TREE).sort("max")[:2].column("path") == ["broken", "large"]
    with pytest.raises(ValueError, match="no column 'biggest', only path"):
        st.stats(TREE).sort("biggest")


def test_a_wrong_path_suggests_near_ones():
    with pytest.raises(KeyError, match="did you mean 'large'"):
        st.stats(TREE)["larg"]


def test_names_stay_text_in_csv_terminals_and_html():
    table = st.stats({"=1+1": np.full(1, -2.0), 'a,"b"\n\x1b[2J': np.ones(1), "<i>": np.ones(1)})
    rows = list(csv.DictReader(io.StringIO(table.to_csv())))
    assert [row["path"] for row in rows] == ["'=1+1", 'a,"b"\\n\\x1b[2J', "<i>"]
    assert rows[0]["min"] == "-2.0"
    assert "\x1b" not in repr(table) and len(repr(table).splitlines()) == 4
    assert "<i>" not in table._repr_html_() and "&lt;i&gt;" in table._repr_html_()


def test_a_long_table_shows_its_start_and_counts_the_rest():
    table = st.stats([np.full(1, i) for i in range(100)])
    assert repr(table).endswith("... and 40 more rows") and "40 more rows" in table._repr_html_()


def test_a_missing_extra_is_named_with_the_command_that_installs_it(monkeypatch):
    for name in ("pandas", "matplotlib"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"pandas.*pip install 'statetree\[pandas\]'"):
        st.stats(TREE).to_pandas()
    with pytest.raises(ImportError, match=r"matplotlib.*pip install 'statetree\[plot\]'"):
        st.plot.histogram(np.ones(2))

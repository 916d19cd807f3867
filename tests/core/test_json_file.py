import json

from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook_core.json_file import read_json

TEXT = st.text('x/*"\\\né😀\u2028', max_size=6)
SCALARS = st.none() | st.booleans() | st.integers(-(2**80), 2**80) | st.floats(-1e30, 1e30) | TEXT


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.dictionaries(TEXT, SCALARS | st.lists(SCALARS, max_size=3), max_size=3), st.booleans())
def test_plain_json_reads_back_exactly(tmp_path_factory, value, escaped):
    file = tmp_path_factory.getbasetemp() / "settings.json"
    file.write_text(json.dumps(value, ensure_ascii=escaped), encoding="utf-8")
    assert json.dumps(read_json(file, "it", "{}"), ensure_ascii=False) == json.dumps(
        value, ensure_ascii=False
    )

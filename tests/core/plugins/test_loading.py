import pytest

from rollbook_core.errors import ConfigError
from rollbook_core.plugins.loading import load_function


def test_a_users_function_loads_by_file_or_module_and_mistakes_are_named(tmp_path):
    (tmp_path / "json.py").write_text("import json\ndef mine(): return json.dumps(1)\n")
    (tmp_path / "broken.py").write_text("def (")
    assert load_function(f"{tmp_path}/json.py:mine")() == "1"
    assert load_function("math:sqrt")(4) == 2
    for name, message in {
        f"{tmp_path}/json.py:mien": "Did you mean mine",
        f"{tmp_path}/absent.py:f": "no file",
        f"{tmp_path}/broken.py:f": "SyntaxError.*line 1",
        "no_such_module:f": "ModuleNotFoundError",
    }.items():
        with pytest.raises(ConfigError, match=message):
            load_function(name)

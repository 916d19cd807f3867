"""The code and data that a user's function depends on are found without running it."""

import shutil
from textwrap import dedent

import pytest

from rollbook_core.plugins.data_files import data_files_of, source_fingerprint


def write(file, source):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(dedent(source))


PROJECT = {
    "reward.py": """
        import importlib, json, numpy
        import first
        def f(completion):
            from package.inner import late
            return importlib.import_module(f"graders.{completion}").K
    """,
    "first.py": "import second",
    "second.py": "import first",
    "package/__init__.py": "K = 1",
    "package/inner/late.py": "from ..sibling import K",
    "package/sibling.py": "K = 1",
    "graders/one.py": "K = 1",
}


def test_the_fingerprint_follows_every_import_from_the_project(tmp_path):
    for file, source in PROJECT.items():
        write(tmp_path / "here" / file, source)
    name = f"{tmp_path}/here/reward.py:f"
    seen = [source_fingerprint(name)]
    write(tmp_path / "here" / "unused.py", "K = 2")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert source_fingerprint(name.replace("/here/", "/there/")) == seen[0]
    for file, source in PROJECT.items():
        write(tmp_path / "here" / file, dedent(source) + "\n# edited")
        seen.append(source_fingerprint(name))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(): return json.load(open('a.json'))", ["a.json"]),
        ("D = Path(__file__).parent / 'data'\ndef f(): (D / 'b.csv').read_text()", ["b.csv"]),
        ("def f(): pd.read_csv(os.path.join(HERE, 'data', 'b.csv'))", ["b.csv"]),
        ("def f(): open(f'{HERE}/data/b.csv', 'rb')", ["b.csv"]),
        ("def get(p): return Path(p).open()\ndef f(): get('a.json')", ["a.json"]),
        ("class A:\n  def f(self, table): self.p = table\n  def g(self): open(self.p)", ["a.json"]),
        ("def f(): ConfigParser().read('a.json')", ["a.json"]),
        ("def f(name): open(f'data/{name}.csv')", ["b.csv"]),
        ("def f(name): open(f'data/{name}.csv'); open(name, 'w')", []),
        ("def f(): subprocess.run(['python', 'check.py'])", ["check.py"]),
        ("def f(): runpy.run_path(HERE / 'data' / 'rules.py')", ["rules.py"]),
        ("def f(code): Path('check.py').write_text(code); run(['python', 'check.py'])", []),
        ("def f(): open('a.json'); open('log.txt', 'a')", ["a.json"]),
        ("C = 'a.json'\ndef f(): open(C); Path(C).write_text('')", []),
        ("def f(): open('a.json'); Path('a.json').open(mode='w')", []),
        ("def f(): FileHandler('log.txt'); open('.env'); open('absent'); open('a\\0')", []),
    ],
)
def test_data_files_are_those_that_the_code_reads_and_does_not_write(tmp_path, source, expected):
    for file in ("a.json", "data/b.csv", "log.txt", ".env", "check.py", "data/rules.py"):
        write(tmp_path / file, "1")
    found = data_files_of({tmp_path / "r.py": source.encode()}, [], {"table": "a.json"})
    assert [file.name for file in found] == expected

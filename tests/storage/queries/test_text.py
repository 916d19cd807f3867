import psycopg
import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from rollbook_storage.db.columns import Text
from rollbook_storage.queries.text import Phrase

CASES = [
    ("über", "Das Über-Ich", True),
    ("ÜBER", "darüber", True),
    ("uber", "Über", False),
    ("привет", "ПРИВЕТ", True),
    ("οδος", "ΟΔΟΣ", True),
    ("istanbul", "İSTANBUL", True),
    ("STRASSE", "Straße", True),
    ("maßstab", "MASSSTAB", True),
    ("𐐨", "𐐀", True),
    ("two words", "two\r\n\t words", True),
    ("two \n words", "two\u00a0\u3000words", True),
    ("two words", "twowords", False),
    (" cat ", "a\ncat\n", True),
    (" cat ", "concatenate", False),
    ("\\boxed{}", "so \\boxed{}", True),
    ("a.c", "abc", False),
    ("100%_", "100 x", False),
    ("***=(?i)[a-z]$^#&~|", "***=(?I)[A-Z]$^#&~|", True),
    ("Ж " * 500, "ж\n" * 500, True),
]


def in_database(db, phrase, text):
    return bool(db.scalar(sa.select(Phrase(phrase).found_in(sa.literal(text, Text)))))


def test_python_and_the_database_find_the_same_phrases(store):
    with store.database.read() as db:
        for phrase, text, expected in CASES:
            assert bool(Phrase(phrase).regex.search(text)) == expected, phrase
            assert in_database(db, phrase, text) == expected, phrase


@pytest.mark.parametrize(
    "kind",
    [
        "ENCODING 'UTF8' LOCALE 'C'",
        "ENCODING 'UTF8' LOCALE 'C.UTF-8'",
        "ENCODING 'SQL_ASCII' LOCALE 'C'",
    ],
)
def test_the_locale_and_encoding_of_postgres_change_nothing(new_server_store, kind):
    root, name = new_server_store.postgres.root, "".join(filter(str.isalnum, kind)).lower()
    with psycopg.connect(f"{root}/postgres", autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name} TEMPLATE template0 {kind}")
    url = f"{root}/{name}?client_encoding=utf8".replace("postgresql:", "postgresql+psycopg:")
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as db:
        assert [in_database(db, phrase, text) for phrase, text, _ in CASES] == [
            expected for *_, expected in CASES
        ]


@given(st.text(min_size=1).filter(lambda text: "\0" not in text))
def test_any_text_finds_itself(text):
    assert Phrase(text).regex.search(f"<{text}>")

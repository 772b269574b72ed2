"""Runs each line of its input, and answers with one line: what that printed, or the message of its exception."""
import contextlib, fcntl, io, mmap, os, sqlite3, sys


def connect(mode="wal"):
    global db
    db = sqlite3.connect("db", isolation_level=None, timeout=60)
    db.executescript(f"pragma journal_mode={mode}; create table if not exists t(v)")


def insert(value):
    db.execute("insert into t values(?)", (value,))


def rows():
    assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
    print("".join(value for (value,) in db.execute("select v from t")))


def open_file():
    return open("file", "r+b", buffering=0)


def map_file():
    global m
    with open_file() as file:
        m = mmap.mmap(file.fileno(), 0)


for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            exec(line)
        except Exception as error:
            print(getattr(error, "strerror", error))
    print(output.getvalue().strip())

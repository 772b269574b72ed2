"""Runs each line from the FIFO /in, and writes what it printed, or the message of its exception, to /out."""
import contextlib, mmap, os, sqlite3


def connect():
    global db
    db = sqlite3.connect("/mnt/db", isolation_level=None)
    db.executescript("pragma journal_mode=wal; create table if not exists t(v)")


def insert(value):
    db.execute("insert into t values(?)", (value,))


def rows():
    print("".join(value for (value,) in db.execute("select v from t")))


def map_file():
    global f, m
    f = open("/mnt/file", "r+b", buffering=0)
    m = mmap.mmap(f.fileno(), 0)


os.mkfifo("/in")
os.mkfifo("/out")
while True:
    with open("/in") as commands:
        line = commands.readline()
    with open("/out", "w") as output, contextlib.redirect_stdout(output):
        try:
            exec(line)
        except Exception as error:
            print(getattr(error, "strerror", error))

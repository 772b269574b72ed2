"""Changes files and a SQLite database by a seeded model. At each start it first checks what it finds.

It prints "recovered STEP ROWS" if the files are exactly the model's after STEP steps and the database is whole, and
"synced STEP ROWS" after each sync. Any other state ends it with a traceback.
"""

import copy
import os
import random
import sqlite3
import sys

ROOT = "/model"
NAMES = [f"{ROOT}/{directory}/{name}" for directory in "ab" for name in range(6)]
Tree = dict[str, bytearray]


def step(seed: str, number: int, tree: Tree, is_real: bool, is_short: bool = False) -> None:
    """Makes one change in the model, and with `is_real` on disk too, by a single system call.

    With `is_short`, a write stops at the end of its first page, as it can when the upper is full.
    """
    chance = random.Random(f"{seed}-{number}")
    name, other, action = chance.choice(NAMES), chance.choice(NAMES), chance.random()
    if name not in tree:
        tree[name] = bytearray()
        if is_real:
            os.mknod(name)
    elif action < 0.6:
        offset, data = chance.randrange(150_000), chance.randbytes(chance.randrange(1, 3000))
        data = data[: 4096 - offset % 4096] if is_short else data
        tree[name].extend(bytes(max(0, offset - len(tree[name]))))
        tree[name][offset : offset + len(data)] = data
        if is_real:
            with open(name, "r+b") as file:
                assert os.pwrite(file.fileno(), data, offset) == len(data), "the upper is full"
    elif action < 0.7:
        del tree[name][len(tree[name]) // 2 :]
        if is_real:
            os.truncate(name, len(tree[name]))
    elif action < 0.8 and other not in tree:
        tree[other] = tree[name]
        if is_real:
            os.link(name, other)
    elif action < 0.9 and tree.get(other) is not tree[name]:
        tree[other] = tree.pop(name)
        if is_real:
            os.rename(name, other)
    else:
        del tree[name]
        if is_real:
            os.unlink(name)


def differences(tree: Tree, found: dict[str, bytes]) -> list[str]:
    """Describes each file that differs from the model, by its two lengths and the first and last offsets that differ."""
    described = []
    for name in NAMES:
        wanted, actual = bytes(tree.get(name, b"")), found.get(name, b"")
        offsets = [offset for offset, pair in enumerate(zip(wanted, actual)) if pair[0] != pair[1]]
        if wanted != actual or (name in tree) != (name in found):
            described.append(f"{name} has {len(actual)} of {len(wanted)} bytes, wrong at {offsets[:1] + offsets[-1:]}")
    return described


def recover(seed: str, counter: int) -> tuple[int, Tree]:
    """Returns the step after which the model equals the files. The counter may lag by one step."""
    found = {name: open(name, "rb").read() for name in NAMES if os.path.exists(name)}
    count, tree = int(os.pread(counter, 20, 0) or 0), Tree()
    for number in range(count):
        step(seed, number, tree, False)
    if tree != found:
        after_short_write, before = copy.deepcopy(tree), copy.deepcopy(tree)
        step(seed, count, after_short_write, False, is_short=True)
        step(seed, count, tree, False)
        if found == after_short_write != tree:
            step(seed, count, before, True)
            return count + 1, tree
        count += 1
    assert tree == found, f"the files are those of no instant near step {count}: {differences(tree, found)}"
    return count, tree


def main(seed: str) -> None:
    for name in NAMES:
        os.makedirs(os.path.dirname(name), exist_ok=True)
    counter = os.open(f"{ROOT}/count", os.O_RDWR | os.O_CREAT)
    count, tree = recover(seed, counter)
    database = sqlite3.connect(f"{ROOT}/db", isolation_level=None)
    database.executescript("pragma journal_mode = wal; create table if not exists t(n integer primary key, pad)")
    assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
    rows, last = database.execute("select count(*), coalesce(max(n), 0) from t").fetchone()
    assert rows == last
    assert (count + 4) // 5 <= rows <= count // 5 + 1, f"the database has {rows} rows at step {count}"
    print("recovered", count, rows, flush=True)
    while True:
        os.pwrite(counter, b"%20d" % count, 0)
        if count % 5 == 0:
            rows = count // 5 + 1
            database.execute("insert or ignore into t values (?, randomblob(500))", [rows])
        if count % 200 == 0:
            os.sync()
            print("synced", count, rows, flush=True)
        step(seed, count, tree, True)
        count += 1


main(sys.argv[1])

"""operations.py DIR SEED COUNT STRIDE: runs random file operations in DIR, and prints each outcome.

After every STRIDE operations, the script waits for SIGUSR1.
"""

import hashlib
import os
import random
import signal
import sys

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.chdir(sys.argv[1])
draw = random.Random(int(sys.argv[2]))
held = [os.open("first", os.O_RDWR | os.O_CREAT)]


def path():
    return "/".join(draw.choice("abcd") for _ in range(draw.choice([1, 1, 1, 2, 2, 3])))


def status(s):
    return oct(s.st_mode), s.st_uid, s.st_nlink, s.st_size


def hold():
    flags = draw.choice([0, 0, os.O_APPEND, os.O_TRUNC, os.O_EXCL])
    held.append(os.open(path(), os.O_RDWR | os.O_CREAT | flags, 0o666))
    if len(held) > 4:
        os.close(held.pop(0))


def write():
    data = draw.randbytes(draw.choice([1, 5000, 300_000]))
    return os.pwrite(draw.choice(held), data, draw.randrange(100_000))


def read():
    return hashlib.md5(os.pread(draw.choice(held), 200_000, draw.randrange(50_000))).hexdigest()


def touch():
    name, time = path(), draw.randrange(10**18)
    os.utime(name, ns=(time, time), follow_symlinks=False)
    return os.lstat(name).st_mtime_ns


OPERATIONS = [hold, hold, write, write, read, read, touch] + [
    lambda: os.mkdir(path()),
    lambda: os.mkdir(path()),
    lambda: os.rmdir(path()),
    lambda: os.unlink(path()),
    lambda: os.rename(path(), path()),
    lambda: os.link(path(), path(), follow_symlinks=False),
    lambda: os.symlink(path(), path()),
    lambda: os.readlink(path()),
    lambda: os.chmod(path(), draw.randrange(0o10000)),
    lambda: os.lchown(path(), draw.randrange(3), -1),
    lambda: os.ftruncate(draw.choice(held), draw.randrange(200_000)),
    lambda: os.fsync(draw.choice(held)),
    lambda: os.setxattr(path(), "user.x", draw.randbytes(9)),
    lambda: os.getxattr(path(), "user.x"),
    lambda: sorted(os.listdir(draw.choice([".", path()]))),
    lambda: status(os.lstat(path())),
    lambda: status(os.fstat(draw.choice(held))),
]

for step in range(int(sys.argv[3])):
    if step and step % int(sys.argv[4]) == 0:
        signal.sigwait([signal.SIGUSR1])
    which = draw.randrange(len(OPERATIONS))
    try:
        outcome = OPERATIONS[which]()
    except OSError as error:
        outcome = error.strerror
    print(step, which, outcome, flush=True)

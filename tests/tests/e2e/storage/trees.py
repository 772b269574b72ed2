"""`mutate SEED ROOT...` changes trees at random, and `list ROOT...` prints all that is in them."""

import contextlib
import json
import os
import random
import shutil
import sys
import zlib


def everything(root):
    return sorted(os.path.join(top, name) for top, dirs, files in os.walk(root) for name in dirs + files)


def mutate(root):
    known = [root, *everything(root)]
    for _ in range(60):
        old = random.choice(known[1:] or [root + "/a"])
        new = os.path.join(random.choice(known), random.choice("abc"))
        path = random.choice([old, new])
        if any(os.path.realpath(os.path.dirname(name)) != os.path.dirname(name) for name in (old, new)):
            continue
        with contextlib.suppress(OSError):
            step = random.randrange(9)
            if step < 2 and not os.path.islink(new):
                os.makedirs(new + "/a")
                known.append(new)
            elif step < 5 and not os.path.islink(path):
                with open(path, random.choice(["ab", "r+b", "wb"])) as file:
                    file.write(random.randbytes(random.choice([1, 9000])))
                known.append(path)
            elif step == 5:
                (shutil.rmtree if os.path.isdir(old) and not os.path.islink(old) else os.remove)(old)
                if random.random() < 0.5:
                    os.symlink("/tmp/outside", old)
            elif step == 6:
                random.choice([os.rename, os.link])(old, new)
            elif step == 7 and not os.path.islink(old):
                os.chmod(old, 0o711)
            else:
                os.lchown(old, 7, 7)


def describe(path):
    status = os.lstat(path)
    content = os.readlink(path) if os.path.islink(path) else ""
    if not content and os.path.isfile(path):
        with open(path, "rb") as file:
            content = zlib.crc32(file.read())
    return [status.st_mode, status.st_uid, status.st_gid, content]


if sys.argv[1] == "mutate":
    random.seed(sys.argv[2])
    for tree in sys.argv[3:]:
        mutate(tree)
print(json.dumps({path: describe(path) for tree in sys.argv[2:] for path in everything(tree)}))

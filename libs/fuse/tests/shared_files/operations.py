"""Changes a mapped file in every way that one program can, in a random order."""
import ctypes, mmap, os, random

SIZE = 5 * 4096
PUNCH_HOLE_AND_KEEP_SIZE = 3
fallocate = ctypes.CDLL(None).fallocate
fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]

random.seed(SEED)
fd = os.open("file", os.O_RDWR)
writer = os.open("file", os.O_WRONLY)
appender = os.open("file", os.O_WRONLY | os.O_APPEND)
os.ftruncate(fd, SIZE)
mapping = mmap.mmap(fd, SIZE)
for _ in range(2000):
    offset = random.choice([random.randrange(SIZE), random.randrange(5) * 4096])
    data = random.randbytes(min(random.choice([1, 100, 4096, 9000]), SIZE - offset))
    operation = random.randrange(9)
    if operation < 3:
        mapping[offset : offset + len(data)] = data
    elif operation == 3:
        mapping.flush()
    elif operation == 4:
        os.pwrite(random.choice([fd, writer]), data, offset)
    elif operation == 5:
        assert os.pread(fd, len(data), offset) == mapping[offset : offset + len(data)]
    elif operation == 6:
        assert fallocate(fd, PUNCH_HOLE_AND_KEEP_SIZE, offset, len(data)) == 0
    elif operation == 7:
        os.ftruncate(fd, offset)
        os.write(appender, data)
        mapping[offset : offset + 1] = b"!"
        mapping.flush()
        os.ftruncate(fd, SIZE)
    elif random.random() < 0.2:
        os.close(os.open("file", os.O_WRONLY | os.O_TRUNC))
        os.ftruncate(fd, SIZE)
mapping.flush()

"""What a failing disk, a power cut or a careless copy does to a file."""

import os


def cut(path, count=300):
    os.truncate(path, max(0, path.stat().st_size - count))


def zero(path, start, count=100):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(count))


def remove(path):
    path.unlink()

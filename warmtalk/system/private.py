"""Keeps files from the machine's other users, whatever the umask."""

import os
import stat
from pathlib import Path

_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(path: Path) -> bool:
    """Leave a file, or a folder and all that is in it, to its owner alone. Links inside the folder are not followed.

    Returns False if `path` is still open to others: it is someone else's, or its volume ignores permissions.
    No file is opened, which would drop this process's locks on it.
    """
    try:
        if (mode := path.stat().st_mode) & _GROUP_AND_OTHERS:
            path.chmod(stat.S_IMODE(mode) & ~_GROUP_AND_OTHERS)
            mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            with os.scandir(path) as entries:
                for entry in entries:
                    if not entry.is_symlink():
                        make_private(Path(entry))
    except FileNotFoundError:
        return True
    except OSError:
        return False
    return not mode & _GROUP_AND_OTHERS

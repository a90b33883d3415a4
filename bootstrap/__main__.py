"""`python3 -m bootstrap`. Any Python 3 can read this file, so that one too old or too new is told so plainly."""

import os
import shutil
import subprocess
import sys

PYTHONS = ("3.11", "3.12")  # those that the lock serves

running = ".".join(map(str, sys.version_info[:2]))
if running not in PYTHONS:
    for version in reversed(PYTHONS):
        other = shutil.which("python" + version)
        if other and subprocess.call([other, "-c", ""], stderr=subprocess.DEVNULL) == 0:
            os.execv(other, [other, "-m", "bootstrap", *sys.argv[1:]])
    sys.exit("warmtalk needs Python " + " or ".join(PYTHONS) + ", and this is " + running + ": install one of those.")

from bootstrap.install.launcher import main  # noqa: E402

main(sys.argv[1:])

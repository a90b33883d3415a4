"""`python3 -m bootstrap`. Any Python 3 can parse this file, and an unsupported one hands over to a supported one."""

import os
import sys

PYTHONS = ("3.11", "3.12")  # as in install/pins.py, which a very old Python cannot import

running = ".".join(map(str, sys.version_info[:2]))
if running not in PYTHONS:
    problem = "warmtalk needs Python " + " or ".join(PYTHONS) + ", and this is " + running
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit(problem + ": install one of those.")

    from bootstrap.install.pins import ROOT
    from bootstrap.install.uv import SetupError, find_python

    try:
        python = find_python(ROOT)
    except (SetupError, OSError) as error:
        sys.exit(problem + ". " + str(error))
    os.execv(python, [python, "-m", "bootstrap", *sys.argv[1:]])

from bootstrap.install.launcher import main  # noqa: E402

main(sys.argv[1:])

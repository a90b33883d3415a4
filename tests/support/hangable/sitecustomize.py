"""Python imports this as it starts. SIGUSR1 then blocks the main thread for good, as a hung GPU would."""

import signal
import threading


def hang(*_):
    signal.setitimer(signal.ITIMER_REAL, 0)  # a driver's call is not interrupted either
    threading.Event().wait()


signal.signal(signal.SIGUSR1, hang)

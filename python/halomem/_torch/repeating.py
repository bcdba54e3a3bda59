"""Whether this thread is running a block for the second time, which our hooks must not see."""

import threading


class _State(threading.local):
    is_on = False


state = _State()

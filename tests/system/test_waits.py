import os
import signal
import threading

from stolon.system.waits import SturdyFuture
from tests.helpers.systems import forks


@forks
def test_a_child_can_ask_a_future_whose_lock_a_thread_held():
    future, held, forked = SturdyFuture(), threading.Event(), threading.Event()

    def hold():
        with future._condition:
            held.set()
            forked.wait()

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        os._exit(future.done() or future.running() or not future.cancel())
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0

import gc
import os
import threading

import pytest

from shardfmt.engine.gc_pause import gc_paused


@pytest.fixture(params=[True, False], ids=["enabled", "disabled by the trainer"])
def enabled(request):
    (gc.enable if request.param else gc.disable)()
    yield request.param
    gc.enable()


def test_a_child_forked_during_another_threads_pause_has_the_trainers_setting(enabled):
    inside, done = threading.Event(), threading.Event()

    @gc_paused()
    def plan():
        inside.set()
        done.wait()

    thread = threading.Thread(target=plan)
    thread.start()
    inside.wait()
    if (child := os.fork()) == 0:
        os._exit(gc.isenabled())
    paused = not gc.isenabled()
    done.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == enabled
    assert paused and gc.isenabled() == enabled


def test_pauses_that_overlap_end_with_the_last(enabled):
    first, second = gc_paused(), gc_paused()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not gc.isenabled()
    second.__exit__(None, None, None)
    assert gc.isenabled() == enabled

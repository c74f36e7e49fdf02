import gc
import sys
import threading
import traceback

from autodist_ray.common import process
from tests.support.cluster import ROOT, run_python

# At a threshold of 1, any allocation collects, and this finalizer needs the interpreter's lock on its threads.
SCRIPT = """
import faulthandler, gc, sys, threading
from autodist_ray.common import process

class Garbage:
    def __del__(self):
        threading.Thread(target=int).start()

def look(thread):
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    return process.stack_of(thread)

faulthandler.dump_traceback_later(30, exit=True)
for threshold in range(1, 200):
    gc.set_threshold(threshold % 10 + 1)
    stack = look(threading.get_ident())
gc.collect()  # No thread can start once Python is ending.
print(stack, gc.isenabled())
"""


def test_asking_for_a_stack_survives_a_garbage_collection():
    assert run_python("-c", SCRIPT, cwd=ROOT).endswith("in stack_of True\n")


def test_no_garbage_is_collected_while_another_threads_frames_are_read():
    """A finalizer would let that thread return from them. Python 3.11 then reads freed memory, now and then."""
    thresholds, has_ended, collected_in = gc.get_threshold(), threading.Event(), set()

    def note(phase, info):
        collected_in.add(sys._getframe(1).f_code.co_filename)

    thread = threading.Thread(target=has_ended.wait)
    thread.start()
    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        stacks = process.stack_of(thread.ident), process.all_stacks()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
        has_ended.set()
    assert all("in run" in stack or "in _bootstrap" in stack for stack in stacks)
    assert collected_in and traceback.__file__ not in collected_in


def test_free_memory_is_what_is_left_of_a_containers_limit(tmp_path):
    for name, text in {"max": "10000\n", "current": "7000\n", "stat": "anon 6000\ninactive_file 500\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert process.free_bytes(tmp_path) == 3500
    (tmp_path / "memory.max").write_text("max\n")
    assert process.free_bytes(tmp_path) > 1e7

from tests.support.cluster import ROOT, run_python

# At a threshold of 1, any allocation collects, and this finalizer needs the interpreter's lock on its threads.
SCRIPT = """
import faulthandler, gc, sys, threading
from autodist_ray.engine import process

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
print(stack, gc.isenabled())
"""


def test_asking_for_a_stack_survives_a_garbage_collection():
    assert run_python("-c", SCRIPT, cwd=ROOT).endswith("in stack_of True\n")

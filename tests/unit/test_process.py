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
print(stack, gc.isenabled())
"""


def test_asking_for_a_stack_survives_a_garbage_collection():
    assert run_python("-c", SCRIPT, cwd=ROOT).endswith("in stack_of True\n")


def test_free_memory_is_what_is_left_of_a_containers_limit(tmp_path):
    for name, text in {"max": "10000\n", "current": "7000\n", "stat": "anon 6000\ninactive_file 500\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert process.free_bytes(tmp_path) == 3500
    (tmp_path / "memory.max").write_text("max\n")
    assert process.free_bytes(tmp_path) > 1e7

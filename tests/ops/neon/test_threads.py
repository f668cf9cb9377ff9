"""A session's helper threads, under Ctrl-C and fork. Each case has a process of its own."""

import subprocess
import sys

SESSION = """
import gc, os, signal, threading, weakref, numpy as np, edgepool
rng, graph = np.random.default_rng(0), edgepool.Graph()
weights, x = rng.standard_normal((256, 256), np.float32) / 16, graph.input("x", ["n", 256])
graph.output("y", graph.fully_connected(graph.fully_connected(x, weights), weights))
session = edgepool.Session(graph, "neon", threads=3)
one, other = rng.random((2, 2000, 256), np.float32)
wanted = one @ weights @ weights

def check():
    for call in (session.run, session.map):
        assert np.allclose(call({"x": one})["y"], wanted, atol=1e-4)

check()
"""


def after_use(program):
    subprocess.run([sys.executable, "-c", SESSION + program], check=True, timeout=120)


def test_a_session_works_after_ctrl_c_at_any_moment():
    after_use("""
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(150):
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 4e-4 if turn % 3 else 5e-3))
        (session.run, session.map)[turn % 2]({"x": other})
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        check()
""")


def test_a_forked_child_has_helpers_of_its_own():
    after_use("""
if not (child := os.fork()):
    check()
    rows = other.copy()
    session.map({"x": rows})
    watched = weakref.ref(rows)
    del rows
    gc.collect()
    os._exit(threading.active_count() != 3 or watched() is not None)
assert os.waitpid(child, 0)[1] == 0
""")


def test_helpers_leave_with_their_session():
    after_use("""
helpers = [thread for thread in threading.enumerate() if thread.name == "neon"]
assert len(helpers) == 2
del session
while any(thread.is_alive() for thread in helpers):
    gc.collect()
    helpers[0].join(0.05)
""")

"""The example notebook, in a real IPython kernel."""

import json
import re
import time

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from autodist_ray.driver.monitoring import status
from tests.support.cluster import ROOT, eventually, everything_is_free

CELLS = json.loads((ROOT / "examples/notebook.ipynb").read_text())["cells"]
START, MAKE, TRAIN, EXPLAIN, STOP = ("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code")


def runners():
    return {
        each.pid for each in psutil.process_iter(["cmdline"]) if "ray::TFRunner" in " ".join(each.info["cmdline"] or ())
    }


@pytest.mark.long
def test_running_again_interrupting_and_restarting_lose_nothing_and_leak_nothing(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    before, (manager, client) = runners(), start_new_kernel()

    def run(cell, ending="ok", on_output=lambda text: None):
        shown = []

        def note(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("data", {}).get("text/plain") or content.get("evalue", ""))
            on_output(shown[-1])

        reply = client.execute_interactive(cell, output_hook=note, timeout=200)
        assert reply["content"]["status"] == ending, shown
        return "".join(shown)

    def interrupt(text):
        if "under way" in text:
            time.sleep(1)
            manager.interrupt_kernel()

    try:
        for cell in (START, MAKE):
            run(cell)
        assert "after 80 steps" in run(TRAIN) and "after 160 steps" in run(TRAIN)
        assert eventually(lambda: status.of_cluster()[-1].script == "a notebook")
        assert "160 training steps ran on 1 host" in run(START)
        assert "after 240 steps" in run(TRAIN) and "Replicas (1)" in run(EXPLAIN)
        run(
            "print('under way', flush=True); model.fit(x, y, 2000, epochs=10**6, shuffle=False, verbose=0)",
            "error",
            interrupt,
        )
        steps = int(run("print(int(model.optimizer.iterations))"))
        assert steps > 240 and f"after {steps + 80} steps" in run(TRAIN)
        assert re.search(r"training steps ran.*\[\[", run(STOP), re.DOTALL)
        assert everything_is_free() and eventually(lambda: runners() <= before)

        for is_abrupt in (False, True):
            for cell in (START, MAKE, TRAIN):
                run(cell)
            assert runners() - before
            manager.restart_kernel(now=is_abrupt)
            assert everything_is_free() and eventually(lambda: runners() <= before)
            client.wait_for_ready(60)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

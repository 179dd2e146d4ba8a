"""torch cannot forget a device, so the tests on the stand-in for a GPU get a process of their own."""

import os
import subprocess
import sys

from tests.support import ROOT


def test_the_networks_on_a_stand_in_for_a_gpu():
    command = [sys.executable, "-m", "pytest", "-q", "tests/stand_in/checks.py"]
    without_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    done = subprocess.run(command, cwd=ROOT, env=without_gpus, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout

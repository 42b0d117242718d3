import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Importing readline, as pytest does, sets a width that the commands under test would inherit.
os.environ["COLUMNS"] = "160"

# Some tests import ONNX Runtime themselves, as an oracle.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# A job in the background ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    """The folder of public models and tensor files."""
    if "TENSORKIND_CORPUS" not in os.environ:
        pytest.skip("TENSORKIND_CORPUS is not set")
    return Path(os.environ["TENSORKIND_CORPUS"]).resolve()


@pytest.fixture(scope="session")
def cli():
    """Runs the real command in a process of its own."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "tensorkind", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **options)

    return run


@pytest.fixture(scope="session")
def examples():
    return Path(__file__).parents[1] / "examples"

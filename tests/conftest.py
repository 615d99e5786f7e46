import os
from pathlib import Path

import pytest

# Tests run in several processes, where the idle threads of BLAS and torch double the CPU time.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def corpus():
    if not (SHARED_DIRECTORY / "corpus").is_dir():
        pytest.skip("needs real recordings in ../shared/corpus")
    return SHARED_DIRECTORY / "corpus"

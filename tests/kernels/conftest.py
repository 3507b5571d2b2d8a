import os

import pytest

# In the interpreter, a warpgroup that waits at a barrier holds one of XLA's threads. With a thread for each core,
# a small machine has none left for the warpgroup that is waited for, and hangs.
os.environ.setdefault("PJRT_NPROC", "8")


@pytest.fixture(autouse=True)
def as_users_compile(fully_optimised):
    pass

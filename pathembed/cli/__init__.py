"""Click commands: parse, call the library, print. Heavy imports wait until a command runs."""

import os

# Threads that spin while they wait for each other take many times as long on a busy machine.
# OpenMP's can be told to sleep soon. OpenBLAS's cannot, and most of our products are small.
# The libraries read these when they load, which is after this.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")

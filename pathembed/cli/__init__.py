"""Click commands: parse, call the library, print. Heavy imports wait until a command runs."""

import os

# Threads that spin while they wait for each other take many times as long on a busy machine.
# OpenMP's can sleep instead. OpenBLAS's cannot, and our products are too small to need them.
# The libraries read these when they load, which is after this.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

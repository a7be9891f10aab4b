"""How many programs may run at once."""

import os
import threading

CORES = os.process_cpu_count() or 1

# A batched LAPACK call holds one of XLA's threads while it waits for the others to do its work. If every thread
# is in such a call, they wait for ever. So programs that call LAPACK hold this, which leaves one thread free.
LAPACK_TURN = threading.Semaphore(max(CORES - 1, 1))

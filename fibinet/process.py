"""Process-wide settings. Only commands apply them; importing fibinet never does."""

import atexit
import ctypes
import gc
import os
import sys

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "FEAST_USAGE": "False",
    "GX_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def configure_process() -> None:
    """Disable telemetry and tune the runtime. Call it before torch or Polars is imported."""
    os.environ.update(NO_TELEMETRY)
    # OpenMP threads busy-wait at barriers. With the default spin count of 300,000, one other busy
    # process makes training ten times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # By default Polars returns freed memory after half a second, which costs the next block page
    # faults.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:10000,muzzy_decay_ms:10000")
    # Importing the libraries allocates about a million long-lived objects, which frequent garbage
    # collections, and the one at exit, would scan for nothing.
    gc.set_threshold(100_000, 20, 20)
    atexit.register(_skip_final_collection)


def retain_freed_memory() -> None:
    """Stop glibc from returning freed memory, since each training step allocates it again."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # Triton reports its uncollected objects as leaks.
        gc.freeze()

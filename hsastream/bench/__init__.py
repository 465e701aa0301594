"""The benchmark harness: device-timed kernels, sweeps, concurrency, and reports of them."""

from hsastream.bench.cases import Case
from hsastream.bench.cluster.opening import Cluster, open_cluster
from hsastream.bench.comparison import Change, compare
from hsastream.bench.racing import race
from hsastream.bench.report import Report
from hsastream.bench.result import Result
from hsastream.bench.sampling import measure
from hsastream.bench.scaling import concurrency
from hsastream.bench.sweeping import sweep
from hsastream.bench.tuning import tune

__all__ = [
    "Case",
    "Change",
    "Cluster",
    "Report",
    "Result",
    "compare",
    "concurrency",
    "measure",
    "open_cluster",
    "race",
    "sweep",
    "tune",
]

"""The tests that were written for a real GPU, and that the fake can serve too.

The rest need PyTorch, NVIDIA's machine code, a GPU's speed, or branches side by side.
"""

# ruff: noqa: F401
import re

import pytest

from tests.backends.cuda import test_batches
from tests.backends.cuda.test_batches import (
    test_what_needs_an_unheld_launch_finishes_while_a_later_kernel_spins,
)
from tests.backends.cuda.test_copies import (
    test_a_fault_straight_after_one_names_its_kernel,
    test_other_streams_follow_them,
    test_they_finish_while_a_kernel_fills_the_gpu,
)
from tests.backends.cuda.test_gpu import (
    test_a_fault_is_named,
    test_a_full_ring_behind_a_gate_holds_up_nobody,
    test_a_load_that_waits_for_a_gate_stalls_no_stream,
    test_all_of_shared_memory,
    test_closing_ends_the_thread,
    test_device_memory_comes_and_goes_beside_a_gate,
    test_fills_of_any_pattern_size,
    test_the_process_exits_past_a_kernel_that_never_ends,
)
from tests.backends.cuda.test_replays import (
    test_a_dropped_graph_goes_with_its_module,
    test_a_long_graph_is_built_and_run_beside_a_gate_and_instantiated_later,
    test_replays_behind_a_gate_hold_up_no_other_stream,
    test_values_change_behind_a_gate_and_hold_up_no_other_stream,
)


@pytest.fixture(autouse=True)
def _on_the_host(monkeypatch):
    """None of these tests reaches the line of PTX."""
    monkeypatch.setattr(test_batches, "SOURCE", re.sub(r"asm volatile.*", "", test_batches.SOURCE))

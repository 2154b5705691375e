"""The memory that tensors take on a CPU, counted as a GPU's allocator would. A process's own size varies too much."""

from contextlib import contextmanager
from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


@contextmanager
def peak_of_tensors():
    """A list that holds the peak in bytes once the block has ended."""
    peak = []
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield peak
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak.append(max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")))

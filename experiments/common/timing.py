"""Time functions, and take medians of interleaved measurements."""

import functools
import statistics
import time

import jax


def measure_call(function, clock=time.perf_counter):
    """Return the result of `function()` and its duration in seconds on `clock`."""
    start_time = clock()
    result = jax.block_until_ready(function())
    return result, clock() - start_time


def measure_cpu_time(function):
    """Return the result of `function()` and the CPU time of this process during it, in seconds."""
    return measure_call(function, time.process_time)


def measure_seconds(function, clock=time.perf_counter):
    """Return the duration of `function()` in seconds on `clock`."""
    return measure_call(function, clock)[1]


def measure_medians(measurements, round_count):
    """Return the median return value of each function in the dict `measurements`.

    Each of the `round_count` rounds calls every function once, so that changes in system load
    affect all functions equally.
    """
    rounds = [
        {name: function() for name, function in measurements.items()} for _ in range(round_count)
    ]
    return {name: statistics.median(values[name] for values in rounds) for name in measurements}


def measure_median_seconds(functions, round_count, clock=time.perf_counter):
    """Return the median duration of each of `functions` over `round_count` interleaved rounds."""
    measurements = {
        name: functools.partial(measure_seconds, function, clock)
        for name, function in functions.items()
    }
    return measure_medians(measurements, round_count)

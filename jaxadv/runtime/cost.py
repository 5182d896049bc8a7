"""Run time and compile time estimates, used to choose batch sizes and compilation settings.

The estimates depend only on the traced model, never on measured time. The batch size affects float
rounding, so identical calls must choose identical batch sizes to be reproducible.
"""

from typing import NamedTuple

import jax

# The throughput of one CPU core, and the speedup factor of an accelerator.
FLOPS_PER_SECOND, VALUES_PER_SECOND, WEIGHT_BYTES_PER_SECOND = 1.2e11, 3e9, 9e9
ACCELERATOR_SPEEDUP = 200
# The run time of the attack's update step, in seconds per image element and network pass.
ATTACK_SECONDS_PER_VALUE = 4e-8
# The host overhead of dispatching one network pass and its attack code, in seconds per device.
DISPATCH_SECONDS = 3e-4
ATTACK_COMPILE_SECONDS, LAYER_COMPILE_SECONDS = 1.0, 0.2


class ModelCost(NamedTuple):
    """The cost of one forward pass.

    Attributes:
        weight_bytes: The total size of the model's arrays.
        input_values: The number of values in one image.
        max_layer_values: The largest output size of any equation, per image.
        total_values: The summed output size of all equations; a backward pass needs far fewer.
        flops: The floating-point operations of convolutions and matrix products, per image.
        layer_count: The number of convolutions and matrix products.
    """

    weight_bytes: int = 0
    input_values: int = 0
    max_layer_values: int = 0
    total_values: int = 0
    flops: int = 0
    layer_count: int = 0

    @property
    def image_seconds(self) -> float:
        """The estimated run time per image of one network pass, in seconds."""
        model = self.flops / FLOPS_PER_SECOND + self.total_values / VALUES_PER_SECOND
        return (model + self.input_values * ATTACK_SECONDS_PER_VALUE) / _get_speedup()

    @property
    def weight_read_seconds(self) -> float:
        """The estimated time to read the weights in one network pass, for any batch size."""
        return self.weight_bytes / WEIGHT_BYTES_PER_SECOND / _get_speedup()

    @property
    def compile_seconds(self) -> float:
        """The estimated time to compile the model and one attack for one batch size, in seconds."""
        return ATTACK_COMPILE_SECONDS + LAYER_COMPILE_SECONDS * self.layer_count

    def estimate_pass_seconds(self, batch_size: int, device_count: int, inline: bool) -> float:
        """Return the estimated seconds per network pass, without dispatch overhead if `inline`."""
        dispatch_seconds = 0 if inline else DISPATCH_SECONDS * device_count
        return batch_size * self.image_seconds + self.weight_read_seconds + dispatch_seconds

    def has_negligible_batch(self, batch_size: int) -> bool:
        """Return whether computing `batch_size` images takes less than `DISPATCH_SECONDS`."""
        return batch_size * self.image_seconds < DISPATCH_SECONDS

    def is_dispatch_bound(self, batch_size: int, device_count: int) -> bool:
        """Return whether dispatch overhead adds more than 10% to the run time of a network pass.

        The pass runs with `batch_size` images on each of `device_count` devices.
        """
        dispatched, inline = (
            self.estimate_pass_seconds(batch_size, device_count, flag) for flag in (False, True)
        )
        return dispatched > 1.1 * inline


def _get_speedup() -> float:
    return 1 if jax.default_backend() == "cpu" else ACCELERATOR_SPEEDUP

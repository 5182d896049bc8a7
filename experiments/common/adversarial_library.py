"""The minimum-norm attacks of adversarial-library, as baselines."""

import functools
import math
import sys
from unittest import mock

# adversarial-library imports visdom only for plots, and visdom no longer builds.
sys.modules["visdom"] = mock.Mock()
from adv_lib import attacks as adv_lib_attacks  # noqa: E402

NORM_ORDERS = {"Linf": math.inf, "L2": 2, "L1": 1, "L0": 0}


def create_fmn_and_pdpgd(norm, step_count):
    """Return a dict of the FMN and PDPGD attacks for `norm`, each with `step_count` steps."""
    order, initial_step_size = NORM_ORDERS[norm], 10 if norm == "Linf" else 1
    return {
        "fmn": functools.partial(
            adv_lib_attacks.fmn, norm=order, steps=step_count, α_init=initial_step_size
        ),
        "pdpgd": functools.partial(adv_lib_attacks.pdpgd, norm=order, num_steps=step_count),
    }

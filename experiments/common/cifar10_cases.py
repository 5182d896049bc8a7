"""The CIFAR-10 models and threats on which jaxadv is compared with pyautoattack."""

from typing import NamedTuple

import jaxadv as ja

IMAGE_COUNT = 500


class Case(NamedTuple):
    """A model and a threat. `is_tuning_case` is true if the case was used to tune `auto`."""

    model_name: str
    norm: str
    epsilon: float
    is_tuning_case: bool

    @property
    def name(self):
        """The key of this case in the result files."""
        epsilon = f"{self.epsilon * 255:g}/255" if self.norm == "Linf" else f"{self.epsilon:g}"
        return f"{self.model_name} {self.norm} {epsilon}"

    @property
    def threat(self):
        return getattr(ja, self.norm)(self.epsilon)


CASES = [
    Case("cifar10-resnet18", "Linf", 8 / 255, is_tuning_case=True),
    Case("cnn_a_adv", "Linf", 2 / 255, is_tuning_case=True),
    Case("resnet2b", "L2", 0.5, is_tuning_case=True),
    Case("cnn_a_adv4", "Linf", 8 / 255, is_tuning_case=True),
    Case("cifar10-resnet18", "Linf", 2 / 255, is_tuning_case=True),
    Case("cifar10-resnet18", "L2", 0.5, is_tuning_case=True),
    Case("resnet2b", "Linf", 2 / 255, is_tuning_case=False),
    Case("cnn_a_adv", "L2", 0.5, is_tuning_case=False),
    Case("cnn_a_adv4", "L2", 0.25, is_tuning_case=False),
    Case("resnet20", "Linf", 1 / 255, is_tuning_case=False),
    Case("cifar10-resnet18-robust", "Linf", 8 / 255, is_tuning_case=False),
    Case("cifar10-resnet18-robust", "L2", 1.0, is_tuning_case=False),
]

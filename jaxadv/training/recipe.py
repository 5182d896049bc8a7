"""The hyperparameters of a training run."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import optax

from jaxadv.errors import InputError
from jaxadv.models.layers import Activation

Stem = Literal["imagenet", "cifar", "cifar-pool"]
Augmentation = Literal["crop-flip", "crop", "ioai", "none"]
Adversary = Literal["none", "single-step", "pgd", "trades"]
NormName = Literal["linf", "l2"]
OptimizerName = Literal["adam", "sgd", "muon"]
Optimizer: TypeAlias = (
    OptimizerName
    | optax.GradientTransformation
    | Callable[[optax.Schedule], optax.GradientTransformation]
)

ARCHITECTURE_PATTERN = re.compile(r"resnet18|preact-resnet18|wrn-([1-9]\d\d?)-([1-9]\d?)")
# The default (learning_rate, weight_decay) of each optimizer.
ADAM_DEFAULTS, SGD_DEFAULTS = (4e-3, 0.2), (0.2, 5e-4)
# The exclusive upper bound of `weight_decay` for SGD, which fails to train at larger values.
MAX_SGD_WEIGHT_DECAY = 0.1


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The hyperparameters of `train`, with or without adversarial training.

    Attributes:
        epochs: The number of passes over the training set.
        batch_size: The number of images per step. Each epoch drops its last incomplete batch.
        learning_rate: The peak of the one-cycle schedule; by default 0.004, or 0.2 for SGD.
        weight_decay: The weight decay coefficient of the kernels. The default is 0.2 (decoupled),
            or 0.0005 (added to the gradient) for SGD.
        label_smoothing: The fraction of each label's probability that is spread over all classes.
        augmentation: The data augmentation: "crop-flip"; "crop", for digits and text; "ioai", which
            adds rotation, shear, zoom and color jitter; or "none".
        stem: The input layers of "resnet18". "imagenet" is torchvision's; "cifar" is one 3 x 3
            convolution, and "cifar-pool" adds a max-pool.
        width: The channel count of the first stage; ResNet-18 has 64. A WideResNet's width is
            set by `architecture` instead.
        seed: The random seed for weight initialization, shuffling, augmentation and dropout.
        float16: Whether to store the final weights as float16, which halves their size.
        adversary: Adversarial training: "single-step" (N-FGSM; de Jorge et al., arXiv 2202.01181),
            "pgd" (Madry et al., arXiv 1706.06083) or "trades" (Zhang et al., arXiv 1901.08573).
        norm: The adversary's norm, "linf" or "l2".
        radius: The adversary's epsilon.
        attack_steps: The number of attack steps per batch, for "pgd" and "trades".
        trades_weight: The weight of the robustness term of "trades"; the paper's 1 / lambda.
        architecture: "resnet18", "preact-resnet18", or a WideResNet such as "wrn-28-10".
        activation: "relu" or "silu".
        optimizer: "adam", "sgd" or "muon"; an Optax factory such as `optax.lion`, which is called
            with the one-cycle schedule; or an `optax.GradientTransformation`, used unchanged.
        momentum: The Nesterov momentum of SGD.
        averaging: The per-step decay of an exponential moving average of the weights, such as
            0.995. The average is then validated and stored as the model. 0 disables it.
        validation: The number of images that are held out and attacked after each epoch. By
            default 0 in standard training, and 5%, up to 1,000, in adversarial training.
        stride: The stride of a WideResNet's first convolution. Stride 2 reduces the compute cost
            by a factor of 4.

    Example:
        >>> recipe = ja.Recipe(epochs=30, adversary="trades", radius=4 / 255)
        >>> print(recipe.norm, recipe.attack_steps, recipe.trades_weight)
        linf 10 6.0
    """

    epochs: int = 12
    batch_size: int = 256
    learning_rate: float = None  # type: ignore[assignment]
    weight_decay: float = None  # type: ignore[assignment]
    label_smoothing: float = 0.1
    augmentation: Augmentation = "crop-flip"
    stem: Stem = "imagenet"
    width: int = 64
    seed: int = 0
    float16: bool = False
    adversary: Adversary = "none"
    norm: NormName = "linf"
    radius: float = 8 / 255
    attack_steps: int = 10
    trades_weight: float = 6.0
    architecture: str = "resnet18"
    activation: Activation = "relu"
    optimizer: Optimizer = "adam"
    momentum: float = 0.9
    averaging: float = 0.0
    validation: int | None = None
    stride: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.optimizer, optax.MultiSteps):
            object.__setattr__(self, "optimizer", self.optimizer.gradient_transformation())
        is_sgd = self.optimizer == "sgd"
        for name, default in zip(
            ("learning_rate", "weight_decay"),
            SGD_DEFAULTS if is_sgd else ADAM_DEFAULTS,
            strict=True,
        ):
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        is_transformation = isinstance(self.optimizer, optax.GradientTransformation)
        is_custom = is_transformation or callable(self.optimizer)
        architecture_match = ARCHITECTURE_PATTERN.fullmatch(str(self.architecture))
        constraints = {
            "epochs": (self.epochs >= 1, "at least 1"),
            "batch_size": (self.batch_size >= 2, "at least 2"),
            "learning_rate": (0 < self.learning_rate < math.inf, "above 0"),
            "weight_decay": (
                0 <= self.weight_decay < (MAX_SGD_WEIGHT_DECAY if is_sgd else math.inf),
                f"at least 0, and for SGD below {MAX_SGD_WEIGHT_DECAY}, such as {SGD_DEFAULTS[1]}",
            ),
            "label_smoothing": (0 <= self.label_smoothing < 1, "in [0, 1)"),
            "augmentation": (self.augmentation in get_args(Augmentation), get_args(Augmentation)),
            "stem": (self.stem in get_args(Stem), get_args(Stem)),
            "width": (1 <= self.width <= 512, "from 1 to 512"),
            "seed": (0 <= self.seed < 2**32, "from 0 to 2**32 - 1"),
            "adversary": (self.adversary in get_args(Adversary), get_args(Adversary)),
            "norm": (self.norm in get_args(NormName), get_args(NormName)),
            "radius": (
                0 < self.radius < (1 if self.norm == "linf" else math.inf),
                "above 0, on a pixel scale of 0 to 1, such as 8/255",
            ),
            "attack_steps": (self.attack_steps >= 1, "at least 1"),
            "trades_weight": (0 <= self.trades_weight < math.inf, "at least 0"),
            "architecture": (
                architecture_match and int(architecture_match[1] or 10) % 6 == 4,
                "resnet18, preact-resnet18 or wrn-DEPTH-WIDTH, with a depth of 10, 16, 22, ...",
            ),
            "activation": (self.activation in get_args(Activation), get_args(Activation)),
            "optimizer": (
                is_custom or self.optimizer in get_args(OptimizerName),
                "adam, sgd, muon or an Optax optimizer",
            ),
            "momentum": (0 <= self.momentum < 1, "in [0, 1)"),
            "averaging": (0 <= self.averaging < 1, "in [0, 1), such as 0.995"),
            "validation": (
                self.validation is None or (self.validation >= 0 and self.validation % 1 == 0),
                "a non-negative integer number of images",
            ),
            "stride": (self.stride in (1, 2), "1 or 2"),
        }
        for name, (is_valid, expected) in constraints.items():
            if not is_valid:
                raise InputError(f"`{name}` is {getattr(self, name)!r}, but must be {expected}.")
        if self.architecture != "resnet18":
            self.validate_unused_fields(self.architecture, "stem")
        self.validate_unused_fields(
            self.architecture, "width" if architecture_match and architecture_match[1] else "stride"
        )
        if not is_sgd:
            self.validate_unused_fields("any optimizer except sgd", "momentum")
        if is_custom:
            self.validate_unused_fields(
                "a custom optimizer", "weight_decay", *["learning_rate"] * is_transformation
            )

    def validate_unused_fields(self, component: str, *field_names: str) -> None:
        """Raise `InputError` if a field in `field_names` differs from its default value.

        `component` is the name of the component that ignores these fields.
        """
        defaults = {"learning_rate": ADAM_DEFAULTS[0], "weight_decay": ADAM_DEFAULTS[1]}
        for name in field_names:
            if getattr(self, name) != defaults.get(name, getattr(Recipe, name)):
                raise InputError(
                    f"`{name}` has no effect on {component}, but is set to "
                    f"{getattr(self, name)!r}; omit it."
                )

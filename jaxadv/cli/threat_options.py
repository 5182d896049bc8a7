"""Convert the options of `jaxadv evaluate` and `jaxadv universal` to threat models."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxadv as ja
from jaxadv.cli.options import format_given_options
from jaxadv.core.threat import THREATS_BY_NORM
from jaxadv.data.mask_files import is_image_file, read_mask, read_pixel_map


class ThreatFlags(NamedTuple):
    """The options of one threat model. `name` is a norm, "patch" or "spatial"."""

    name: str
    epsilons: list[float] | None
    is_curve: bool
    is_quantized: bool
    mask_path: Path | None
    epsilon_map_path: Path | None
    center_size: int | None
    center_epsilon: float | None
    max_shift: float = 0

    def validate_combination(self) -> None:
        """Reject conflicting options, before any model or dataset is loaded."""
        given = format_given_options(
            {"--radius-map": self.epsilon_map_path, "--center-size": self.center_size}
        )
        given = " and ".join(filter(None, ["--curve" * self.is_curve, given]))
        if self.name not in THREATS_BY_NORM and (
            self.is_curve or self.epsilon_map_path or self.center_size
        ):
            raise ja.InputError(
                f"The {self.name} threat model does not support {given}, because it is not an "
                f"Lp-norm ball; omit {given}."
            )
        has_center = self.center_size is not None
        if has_center != (self.center_epsilon is not None):
            center_option = format_given_options(
                {"--center-size": self.center_size, "--center-eps": self.center_epsilon}
            )
            raise ja.InputError(
                f"Got only {center_option}, but --center-size and --center-eps require each "
                "other; pass both."
            )
        if has_center + self.is_curve + (self.epsilon_map_path is not None) > 1:
            raise ja.InputError(f"{given} are mutually exclusive; pass only one.")
        if self.epsilon_map_path and self.epsilons and not is_image_file(self.epsilon_map_path):
            raise ja.InputError(
                f"--radius-map {self.epsilon_map_path} already contains the epsilons; omit --eps."
            )

    @property
    def effective_epsilons(self) -> list[float]:
        return self.epsilons or [THREATS_BY_NORM[self.name].default_radius]

    def create_threats(self, size: tuple[int, ...]) -> list[ja.Threat]:
        """Create one threat model per epsilon, for images of `size` (height, width)."""
        mask = self.mask_path and read_mask(self.mask_path, size)
        epsilons = (
            [np.inf]
            if self.is_curve
            else [self._expand_epsilon(epsilon, size) for epsilon in self.effective_epsilons]
        )
        non_norm_threats: dict[str, Any] = {
            "patch": ja.Patch,
            "spatial": functools.partial(ja.Spatial, shift=self.max_shift),
        }
        return [
            {**THREATS_BY_NORM, **non_norm_threats}[self.name](
                epsilon, mask, grid=self.is_quantized
            )
            for epsilon in epsilons
        ]

    def _expand_epsilon(self, epsilon: float, size: tuple[int, ...]) -> float | np.ndarray:
        """Return per-pixel epsilons for --radius-map or --center-size, otherwise `epsilon`."""
        if self.epsilon_map_path:
            return read_pixel_map(self.epsilon_map_path, size) * (
                epsilon if is_image_file(self.epsilon_map_path) else 1
            )
        if self.center_size is None:
            return epsilon
        if self.center_size > min(size):
            raise ja.InputError(
                f"--center-size {self.center_size} is larger than the {size[0]} x {size[1]} "
                f"images; pass at most {min(size)}."
            )
        epsilons = np.full(size, epsilon)
        top, left = ((side - self.center_size) // 2 for side in size)
        epsilons[top : top + self.center_size, left : left + self.center_size] = self.center_epsilon
        return epsilons

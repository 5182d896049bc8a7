"""Charts of accuracy against epsilon and of success rate against queries."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxadv.core.quantization import MAX_GRAY_LEVEL
from jaxadv.reports.report import Report
from jaxadv.reports.statistics import compute_wilson_interval
from jaxadv.reports.titles import format_epsilon, is_targeted

X_LABELS = {
    "linf": "Linf epsilon (gray levels of 255)",
    "patch": "side of the patch (pixels)",
    "spatial": "angle (degrees)",
}

AxisLabels = tuple[str, str]


class Series(NamedTuple):
    """One line of a chart: percentages `y` at each `x`, with 95% confidence bounds."""

    name: str
    x: Float[np.ndarray, " points"]
    y: Float[np.ndarray, " points"]
    lower: Float[np.ndarray, " points"]
    upper: Float[np.ndarray, " points"]
    is_step_function: bool


class Chart(NamedTuple):
    """The data that the template chart.svg renders."""

    x_label: str
    y_label: str
    series: list[Series]

    @property
    def ticks(self) -> list[float]:
        """The x ticks: multiples of 1, 2 or 5 times a power of ten, from 0 to the largest `x`."""
        x_max = max(series.x.max() for series in self.series) or 1
        unit = 10.0 ** math.floor(math.log10(x_max / 6))
        step = next(unit * factor for factor in (1, 2, 5, 10) if 6 * unit * factor >= x_max * 0.999)
        return [step * index for index in range(math.ceil(x_max / step - 1e-6) + 1)]


def create_charts(reports: dict[str, Report]) -> list[Chart]:
    """Return one chart of `reports` per pair of axis labels. Inconclusive runs are omitted."""
    series_by_labels: dict[AxisLabels, list[Series]] = {}
    for name, report in reports.items():
        for labels, series in (
            *_iter_radius_series(name, report),
            *_iter_query_series(name, report),
        ):
            series_by_labels.setdefault(labels, []).append(series)
    return [Chart(*labels, series) for labels, series in series_by_labels.items()]


def _iter_radius_series(name: str, report: Report) -> Iterator[tuple[AxisLabels, Series]]:
    first_run, norm = report.runs[0], report.about["settings"]["norm"]
    has_target = is_targeted(report)
    points = {} if has_target else {0.0: first_run.clean_accuracy}
    for run in (run for run in report.runs if not run.inconclusive):
        robust_fraction = 1 - run.success_rate if has_target else run.upper_bound
        curve = run.curve or {"radius": [run.eps or 0.0], "accuracy": [robust_fraction]}
        points |= dict(zip(curve["radius"], curve["accuracy"], strict=True))
    if points and not first_run.scores:
        radii, fractions = np.array(sorted(points.items())).T
        radii, fractions = (
            radii * (MAX_GRAY_LEVEL if norm == "linf" else 1),
            abs(has_target - fractions),
        )
        x_label = X_LABELS.get(norm, f"{norm.capitalize()} epsilon")
        y_label = "targeted success rate (%)" if has_target else "accuracy (%)"
        series = _create_series(
            name, radii, fractions, first_run.attacked_count, bool(first_run.curve)
        )
        yield (x_label, y_label), series


def _iter_query_series(name: str, report: Report) -> Iterator[tuple[AxisLabels, Series]]:
    for run in report.runs:
        if run.queries and not run.inconclusive:
            queries, fractions = (np.array(run.queries[key]) for key in ("queries", "success_rate"))
            series = _create_series(
                f"{name}, {format_epsilon(report, run)}",
                queries,
                fractions,
                run.attacked_count,
                True,
            )
            yield ("queries per image", "success (%)"), series


def _create_series(
    name: str, x: np.ndarray, fractions: np.ndarray, image_count: int, is_step_function: bool
) -> Series:
    lower, upper = (
        100 * np.array([compute_wilson_interval(fraction, image_count) for fraction in fractions]).T
    )
    return Series(name, x, 100 * fractions, lower, upper, is_step_function)

"""Convert the repeated options of `jaxadv evaluate` to the models and norms of a comparison."""

import re

import typer

import jaxadv as ja
from jaxadv.cli.display import show_progress
from jaxadv.cli.options import ModelFlags
from jaxadv.data.classes import parse_class_option
from jaxadv.data.dataset import LazyImageArray
from jaxadv.engine.arguments import TaskOptions
from jaxadv.evaluation.alignment import align_dataset
from jaxadv.files import anonymize_path
from jaxadv.reports.columns import make_unique_name
from jaxadv.runtime.model_inspection import get_traits


def assign_model_names(model_sources: list[str], display_names: list[str] | None) -> list[str]:
    """Return a unique name for each model, from `display_names` (default: `model_sources`)."""
    if display_names and len(display_names) != len(model_sources):
        raise ja.InputError(
            f"The number of --name values ({len(display_names)}) differs from the number of "
            f"--model values ({len(model_sources)}); pass one --name for each --model, or omit "
            "--name."
        )
    unique_names: list[str] = []
    for name in display_names or map(anonymize_path, model_sources):
        unique_names.append(make_unique_name(name, unique_names))
    return unique_names


def group_epsilons_by_norm(
    context: typer.Context, norms: list[str], epsilons: list[float]
) -> dict[str, list[float]]:
    """Return `epsilons` grouped by norm, assigning each --eps to the preceding --norm.

    If the counts are equal and the order is unambiguous, pair `norms` and `epsilons` by index.
    """
    epsilons_by_norm: dict[str, list[float]] = {norm: [] for norm in norms}
    if len(epsilons_by_norm) == 1:
        return {norms[0]: epsilons}
    arguments = context.obj["arguments"]
    command_arguments = arguments[arguments.index(context.info_name) + 1 :]
    parameters = context.command.make_parser(context).parse_args(args=command_arguments)[2]
    order = "".join(
        {"--norm": "N", "--eps": "E"}.get(parameter.opts[0], "") for parameter in parameters
    )
    if len(norms) == len(epsilons) and re.fullmatch("N+E+|E+N+|(EN)+", order):
        order = "NE" * len(norms)
    if order.startswith("E"):
        raise ja.InputError(
            f"--eps {epsilons[0]:g} precedes every --norm; with several norms, pass each --eps "
            "after its --norm."
        )
    remaining_epsilons = iter(epsilons)
    for norm, epsilon_markers in zip(norms, order.split("N")[1:], strict=True):
        epsilons_by_norm[norm] += [next(remaining_epsilons) for _ in epsilon_markers]
    return epsilons_by_norm


@show_progress("Inspecting the model")
def align_dataset_with_models(
    models: list[ja.Model],
    dataset: ja.Dataset,
    model_flags: ModelFlags,
    target_class: str | None,
    first_label: int,
    extras: TaskOptions,
) -> tuple[ja.Dataset, set[tuple[int, ...]], int | None]:
    """Return `dataset` prepared for `models`, their input sizes and the `target_class` index."""
    shapes, target_indices = set(), set()
    for model, aligned, _ in (align_dataset(model, dataset, extras=extras) for model in models):
        class_count = (
            len(aligned.class_names or ()) or get_traits(model, aligned.images.shape).class_count
        )
        shapes.add(aligned.images.shape[1:])
        target_indices.add(
            None
            if target_class is None
            else parse_class_option(target_class, aligned.class_names, class_count, first_label)
        )
    if len(target_indices) > 1:
        raise ja.InputError(
            f"--target {target_class} has different class indices in the models "
            f"({', '.join(map(str, target_indices))}); evaluate each --model separately."
        )
    if model_flags.has_resize_options and not isinstance(dataset.images, LazyImageArray):
        if len(shapes) > 1 or len({model.crop for model in models}) > 1:
            difference = (
                f"input shapes {sorted(shapes)}"
                if len(shapes) > 1
                else f"crops {[model.crop for model in models]}"
            )
            raise ja.InputError(
                f"With {model_flags.format_resize_options()}, the models resize differently "
                f"({difference}); evaluate each --model separately."
            )
        # Unlike `align_dataset`, also crop images that already have the model's input size.
        dataset = dataset.resized(min(shapes), models[0].crop)
    return dataset, {shape[:2] for shape in shapes}, target_indices.pop()

"""Compare `auto` with pyautoattack on timm's ResNet-18, at an epsilon with robust accuracy > 0."""

import numpy as np

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.autoattack_baseline import AUTOATTACK_PACKAGES, run_autoattack
from experiments.common.metrics import format_indices
from experiments.common.results import save_results
from experiments.common.timing import measure_cpu_time
from experiments.common.torch_conversion import load_timm_model

MODEL_NAME, EPSILON = "timm/resnet18.a1_in1k", 0.1 / 255


def main():
    """Run both attacks on the same resized and cropped photos, and write auto_imagenet.json."""
    parser = create_parser(__doc__, "photos")
    parser.add_argument("--limit", type=int, default=4)
    args = parser.parse_args()
    model = ja.load_model(MODEL_NAME)
    photos = ja.load_dataset(args.photos, first_label=1)[: args.limit].resized(
        model.input_shape, model.crop
    )
    photos = ja.Dataset(np.asarray(photos.images), photos.labels)

    ja.evaluate(model, photos, ja.Linf(1 / 4))  # warm-up, which compiles the model
    (run,), seconds = measure_cpu_time(lambda: ja.evaluate(model, photos, ja.Linf(EPSILON)).runs)
    auto_metrics = {**run.summary(), "seconds": seconds, "survivors": format_indices(~run.success)}
    print(auto_metrics, flush=True)
    baseline = run_autoattack(load_timm_model(MODEL_NAME), photos, "Linf", EPSILON)
    results = {"radius": EPSILON, "auto": auto_metrics, "pyautoattack": baseline}
    save_results("auto_imagenet", results, AUTOATTACK_PACKAGES)


if __name__ == "__main__":
    main()

"""Seeded runs of every mode of the public API, with results recorded at commit 5db3373.

`python tests/support/pinned_runs.py [NAME ...]` writes `fixtures/pinned_results.json`. Record a run
again only for an intended change of its results.

At each finite radius, 25% to 60% of the images are robust. In 5db3373 the success masks were the
same for seeds 0 to 3, except in `black_box_labels`, so they should be independent of the random
number streams. The forward and backward pass counts of `evaluate` depend on the seed, through its
self-test. All runs share one image shape, class count and image count, because compilation
dominates the run time.
"""

import functools
import json
import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from problems import SHAPE, compute_affine_logits, make_linear_problem

import jaxadv as ja

RESULTS_PATH = Path(__file__).parents[1] / "fixtures" / "pinned_results.json"
IMAGE_COUNT, CLASS_COUNT = 37, 3
MODEL, IMAGES, LABELS = make_linear_problem(IMAGE_COUNT, CLASS_COUNT)
PARAMS = MODEL.params
# The Linf radius; it lies between the minimum distances 0.0042 and 0.0051 of two images.
LINF_RADIUS = 0.00463
NOISE = np.random.RandomState(0).randn(*PARAMS["weights"].shape).astype(np.float32)
# A model correlated with `MODEL`, used as ensemble member, transfer surrogate and warm-up proxy.
SURROGATE = ja.Model(
    compute_affine_logits,
    {"weights": PARAMS["weights"] + NOISE / 2, "bias": PARAMS["bias"] - NOISE.sum(0) / 4},
)


def compute_convolutional_logits(params, images):
    features = images - 0.5
    for kernel in params["kernels"]:
        features = jax.lax.conv_general_dilated(
            features, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        features = jax.nn.relu(features)
    window = (1, 2, 2, 1)
    features = jax.lax.reduce_window(features, -jnp.inf, jax.lax.max, window, window, "VALID")
    return features.reshape(len(images), -1) @ params["head"]


def compute_rounded_logits(params, images):
    return compute_affine_logits(params, jnp.round(images * 255) / 255)


def compute_noisy_logits(params, images, key):
    return compute_affine_logits(params, images + 2e-4 * jax.random.normal(key, images.shape))


def query_scores(images):
    return compute_affine_logits(PARAMS, np.asarray(images))


def query_labels(images):
    return query_scores(images).argmax(axis=1)


def make_convolutional_model():
    """Return a model whose second convolution has 16 input channels, the minimum for Winograd."""
    sample = np.random.RandomState(0).randn
    kernels = [np.float32(sample(3, 3, 3, 16) / 5), np.float32(sample(3, 3, 16, 16) / 12)]
    params = {"kernels": kernels, "head": np.float32(sample(3 * 3 * 16, CLASS_COUNT))}
    return ja.Model(compute_convolutional_logits, params)


@functools.cache
def make_torch_module(is_translatable):
    """Return `MODEL` as a PyTorch module, which `torch.export` can trace if `is_translatable`."""
    import torch

    class LinearModule(torch.nn.Linear):
        def forward(self, images):
            # torch.export cannot trace a data-dependent branch.
            if not is_translatable and images.max() > 2:
                images = images / 255
            return super().forward(images.permute(0, 2, 3, 1).flatten(1))

    module = LinearModule(*PARAMS["weights"].shape)
    weight, bias = torch.tensor(PARAMS["weights"].T), torch.tensor(PARAMS["bias"])
    module.load_state_dict({"weight": weight, "bias": bias})
    return module.eval()


def encode_success(success):
    return "".join(str(int(value)) for value in np.ravel(success))


def summarize_result(result, *array_fields):
    """Return the success mask, network pass counts and `array_fields` of `result`, as JSON."""
    return {
        "success": encode_success(result.success),
        "forward_passes": int(np.sum(result.forward_passes)),
        "backward_passes": int(np.sum(result.backward_passes)),
        **{name: round_values(getattr(result, name)) for name in array_fields},
    }


def summarize_images(images):
    """Return the success mask and the margins of `images` on `MODEL`, computed in NumPy."""
    logits, is_label = query_scores(images), np.eye(CLASS_COUNT, dtype=bool)[LABELS]
    margins = logits[is_label] - np.where(is_label, -np.inf, logits).max(axis=1)
    return {"success": encode_success(margins < 0), "score": round_values(margins)}


def round_values(values):
    return [float(f"{value:.5g}") for value in np.asarray(values)]


def run_attack(method, threat, seed, model=MODEL, labels=LABELS, **options):
    return summarize_result(ja.attack(method, model, IMAGES, labels, threat, key=seed, **options))


def run_pgd(radius, seed, **options):
    return run_attack(ja.pgd(20), ja.Linf(radius), seed, **options)


@jax.jit
def attack_under_jit(images, labels, radius, key):
    return ja.attack(ja.pgd(20), MODEL, images, labels, ja.Linf(radius), key=key)


def run_jit_case(radius, seed):
    return summarize_result(attack_under_jit(IMAGES, LABELS, radius, jax.random.key(seed)))


def run_vmap_case(radius, seed):
    def attack_image(image, label):
        return ja.attack(ja.pgd(20), MODEL, image, label, ja.Linf(radius), key=seed)

    return summarize_result(jax.vmap(attack_image)(IMAGES, LABELS))


def run_perturb(radius, seed):
    method = ja.pgd(20, random_start=False)
    return summarize_images(ja.perturb(method, MODEL, IMAGES, LABELS, ja.Linf(radius), key=seed))


def run_transfer_case(radius, seed):
    method, threat = ja.transfer.mi_fgsm(), ja.Linf(radius)
    return summarize_images(ja.perturb(method, SURROGATE, IMAGES, LABELS, threat, key=seed))


def run_evaluate(radius, seed):
    report = ja.evaluate(MODEL, ja.Dataset(IMAGES, LABELS), ja.Linf(radius), seed=seed)
    return summarize_result(report.runs[0])


def run_auto_linf(radius, seed):
    return run_attack(ja.auto(), ja.Linf(radius), seed)


def run_auto_l0(radius, seed):
    """Run `auto` with the L0 `radius` and `seed`, and pixel bounds of [99, 156] / 255.

    With bounds of [0, 1], changing one value would change the prediction of every image.
    """
    return run_attack(ja.auto(), ja.L0(radius, bounds=(99 / 255, 156 / 255)), seed)


def run_apgd(radius, seed):
    return run_attack(ja.apgd(20), ja.L2(radius), seed)


def run_minimum_norm(radius, seed):
    result = ja.attack(ja.fmn(), MODEL, IMAGES, LABELS, ja.L2(radius), key=seed)
    return summarize_result(result, "distance")


def run_square(radius, seed):
    return run_attack(ja.square(1000), ja.Linf(radius), seed)


def run_targeted_case(radius, seed):
    return run_pgd(radius, seed, target=(LABELS + 1) % CLASS_COUNT)


def run_grid_case(radius, seed):
    return run_attack(ja.pgd(20), ja.Linf(radius, grid=True), seed)


def run_mask_case(radius, seed):
    return run_attack(ja.pgd(20), ja.Linf(radius, mask=ja.masks.border(SHAPE[:2], 1)), seed)


def run_ensemble_case(radius, seed):
    return run_pgd(radius, seed, model=ja.Ensemble([MODEL, SURROGATE]))


def run_convolutional_case(radius, seed):
    model = make_convolutional_model()
    labels = np.argmax(ja.predict(model, IMAGES), axis=1)
    return run_attack(ja.pgd(20, random_start=False), ja.Linf(radius), seed, model, labels)


def run_rounding_case(radius, seed):
    method = ja.pgd(20).replace(repair="rounding")
    return run_attack(method, ja.Linf(radius), seed, ja.Model(compute_rounded_logits, PARAMS))


def run_random_model_case(radius, seed):
    return run_pgd(radius, seed, model=ja.Model(compute_noisy_logits, PARAMS, random=True))


def run_goal_case(radius, seed):
    method, goal = ja.pgd(20, random_start=False), ja.goals.Toward(query_scores(IMAGES)[::-1])
    result = ja.attack(method, MODEL, IMAGES, None, ja.Linf(radius), goal=goal, key=seed)
    return summarize_result(result, "score")


def run_patch_case(radius, seed):
    """Run `patch_search` with `Patch(radius)` and `seed`, and a mask that allows two values.

    Only the first stage runs, to limit compile time.
    """
    mask = np.zeros(SHAPE, bool)
    mask[2, 2:4, 0] = True
    return run_attack(ja.Cascade(ja.patch_search().stages[:1]), ja.Patch(radius, mask), seed)


def run_rotations_case(radius, seed):
    return run_attack(ja.grid_search(7, 1), ja.Spatial(radius, shift=0), seed)


def run_black_box_scores(radius, seed):
    method = ja.black_box("scores", 1000)
    return run_attack(method, ja.Linf(radius), seed, query_scores, access="scores", queries=1000)


def run_black_box_labels(radius, seed):
    method = ja.black_box("labels", 1000)
    return run_attack(method, ja.Linf(radius), seed, query_labels, access="labels", queries=1000)


def run_torch_translated(radius, seed):
    return run_pgd(radius, seed, model=make_torch_module(is_translatable=True))


def run_torch_untranslated(radius, seed):
    return run_pgd(radius, seed, model=make_torch_module(is_translatable=False))


def run_proxy_warm_up(radius, seed):
    """Run 2 PGD steps with `seed`, which reach the Linf `radius` only with `warm_up`."""
    stage = ja.pgd(2, random_start=False, relative_step=0.1)
    method = ja.Cascade([stage], warm_up=ja.pgd(10, random_start=False), proxy=SURROGATE)
    return run_attack(method, ja.Linf(radius), seed)


# Maps each run name to its function and radius.
RUNS = {
    "pgd": (run_pgd, LINF_RADIUS),
    "jit": (run_jit_case, LINF_RADIUS),
    "vmap": (run_vmap_case, LINF_RADIUS),
    "perturb": (run_perturb, LINF_RADIUS),
    "evaluate": (run_evaluate, LINF_RADIUS),
    "auto_linf": (run_auto_linf, LINF_RADIUS),
    "auto_l0": (run_auto_l0, 1),
    "apgd": (run_apgd, 0.043),
    "minimum_norm": (run_minimum_norm, math.inf),
    "square": (run_square, 0.005),
    "targeted": (run_targeted_case, 0.0068),
    "grid": (run_grid_case, 1 / 255),
    "mask": (run_mask_case, 0.009),
    "ensemble": (run_ensemble_case, 0.0055),
    "convolutional": (run_convolutional_case, 0.0094),
    "rounding": (run_rounding_case, 1 / 255),
    "random_model": (run_random_model_case, LINF_RADIUS),
    "goal": (run_goal_case, 0.0094),
    "patch": (run_patch_case, 1),
    "rotations": (run_rotations_case, 6.3),
    "black_box_scores": (run_black_box_scores, 0.005),
    "black_box_labels": (run_black_box_labels, 0.005),
    "torch_translated": (run_torch_translated, LINF_RADIUS),
    "torch_untranslated": (run_torch_untranslated, LINF_RADIUS),
    "transfer": (run_transfer_case, 0.0058),
    "proxy_warm_up": (run_proxy_warm_up, 0.0058),
}


def compute_result(name, seed=0):
    function, radius = RUNS[name]
    return function(radius, seed)


def load_results():
    return json.loads(RESULTS_PATH.read_text())


def record_results(names):
    results = load_results() if RESULTS_PATH.exists() else {}
    results |= {name: compute_result(name) for name in names}
    lines = [f"  {json.dumps(name)}: {json.dumps(results[name])}" for name in RUNS]
    RESULTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_results(sys.argv[1:] or RUNS)

"""Time EPGD on ResNet-50 and VGG-16 against a batched, early-stopping PyTorch implementation."""

import functools
import math

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.nips17 import RESNET, VGG, list_photos
from experiments.common.results import save_results
from experiments.common.timing import measure_call
from experiments.common.torch_conversion import load_timm_model, to_torch_images
from jaxadv.runtime.timing import measure_time

STEP_COUNT, MIN_STEP_SIZE, MAX_STEP_SIZE, CONFIDENCE = 40, 1, 100, 0.5


def round_straight_through(values):
    """Round `values`, with the identity as the gradient."""
    return values + (values.round() - values).detach()


def run_torch_epgd(networks, clean_images, targets):
    """Run the paper's Algorithm 1 on one batch in [0, 255]; return success and gradient counts.

    A photo is removed from the batch once all `networks` predict its target.
    """
    iterate, success_count, gradient_count = clean_images.clone(), 0, 0
    for _ in range(STEP_COUNT + 1):
        quantized = (clean_images + (iterate - clean_images).trunc()).requires_grad_()
        resized = functional.interpolate(quantized, 224, mode="bilinear", antialias=True)
        resized = round_straight_through(resized) / 255
        logits = torch.stack([network(resized) for network in networks], dim=1)
        is_off_target = logits.argmax(2) != targets[:, None]
        is_active = is_off_target.any(1)
        success_count += int((~is_active).sum())
        if not is_active.any():
            break
        weights = is_off_target / is_off_target.sum(1, keepdim=True).clamp(min=1)
        fused_logits = (weights[..., None] * logits).sum(1)
        loss = functional.cross_entropy(fused_logits, targets, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, quantized)
        gradient_count += len(iterate)
        target_probabilities = logits.detach().softmax(2)[range(len(iterate)), :, targets]
        progress = ((weights * target_probabilities).sum(1) / CONFIDENCE).clamp(max=1)
        step_size = MAX_STEP_SIZE - (MAX_STEP_SIZE - MIN_STEP_SIZE) * progress
        scale = step_size / gradient.flatten(1).norm(dim=1).clamp(min=1e-30)
        iterate = (iterate - scale[:, None, None, None] * gradient).clamp(0, 255)[is_active]
        clean_images, targets = clean_images[is_active], targets[is_active]
    return success_count, gradient_count


def main():
    """Time PyTorch in batches of four; after half of the batches, time jaxadv on all photos."""
    parser = create_parser(__doc__, "photos")
    parser.add_argument("--limit", type=int, default=16, help="the photo count, a multiple of 8")
    args = parser.parse_args()
    paths, labels, targets = list_photos(args.photos, args.limit)
    images = np.stack([Image.open(path).convert("RGB") for path in paths])
    labels, targets = np.array([*labels.values()]), np.array([*targets.values()])
    ensemble = ja.Ensemble(
        [ja.for_photos(ja.load_model(name), (299, 299), "paper") for name in (RESNET, VGG)]
    )
    networks = [load_timm_model(RESNET), load_timm_model(VGG)]

    def run_jaxadv(indices, step_count=STEP_COUNT):
        arguments = ensemble, images[indices], labels[indices], ja.L2(math.inf, grid=True)
        result = ja.attack(ja.epgd(step_count), *arguments, target=targets[indices])
        return int(result.success.sum()), int(result.backward_passes.sum())

    def run_pytorch(indices):
        clean_images = to_torch_images(images[indices].astype(np.float32))
        return run_torch_epgd(networks, clean_images, torch.tensor(targets[indices]))

    with measure_time() as warmup_timing:
        run_jaxadv(slice(None), 1)
    totals = {"jaxadv": np.zeros(3), "pytorch": np.zeros(3)}
    calls = [("pytorch", run_pytorch, indices) for indices in np.arange(len(paths)).reshape(-1, 4)]
    calls.insert(len(calls) // 2, ("jaxadv", run_jaxadv, slice(None)))
    for library, run_attack, indices in calls:
        counts, seconds = measure_call(functools.partial(run_attack, indices))
        totals[library] += [*counts, seconds]
    results = {
        library: dict(zip(("successes", "gradients", "seconds"), total, strict=True))
        for library, total in totals.items()
    }
    results |= {"photos": len(paths), "compile_seconds": warmup_timing.compile_seconds}
    results["ratio"] = totals["pytorch"][2] / totals["jaxadv"][2]
    save_results("epgd_speed", results, ["torch", "timm"])


if __name__ == "__main__":
    main()

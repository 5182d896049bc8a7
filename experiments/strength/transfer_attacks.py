"""Compare jaxadv's transfer attacks with torchattacks' DI-FGSM, from ResNet-18 to two victims."""

import numpy as np
import torch
import torchattacks
import transformers

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.results import save_row
from experiments.common.timing import measure_cpu_time
from experiments.common.torch_conversion import load_timm_model, to_torch_batches, to_torch_images

SURROGATE = "timm/resnet18.a1_in1k"
VIT, RESNET = "google/vit-base-patch16-224", "timm/resnet50.a1_in1k"
EPSILON, BATCH_SIZE = 8 / 255, 2
# The index of the first evaluated photo. `ja.transfer.strongest` was tuned on the preceding photos,
# with a ViT-S as the victim model.
FIRST_PHOTO_INDEX = 10


def run_jaxadv(method, photos):
    """Run `method` on `photos`; return the images, gradient evaluations per image and CPU times."""
    model, threat = ja.load_model(SURROGATE), ja.Linf(EPSILON, grid=True)

    def perturb_photos(method):
        arguments = model, photos.images, photos.labels, threat
        return to_torch_images(ja.perturb(method, *arguments, batch_size=BATCH_SIZE))

    # `steps` is a traced value, so a warm-up with `steps=1` compiles the same program.
    _, warmup_seconds = measure_cpu_time(lambda: perturb_photos(method.replace(steps=1)))
    images, seconds = measure_cpu_time(lambda: perturb_photos(method))
    timings = {"seconds": seconds, "compile_seconds": warmup_seconds - seconds / method.steps}
    return images, method.steps * method.views, timings


def run_di_fgsm(step_count, photos):
    """Run DI-FGSM on `photos` for `step_count` steps; return the same values as `run_jaxadv`.

    The attack uses momentum and a step size of 2/255.
    """
    torch.manual_seed(0)
    surrogate = load_timm_model(SURROGATE)
    attack = torchattacks.DIFGSM(surrogate, EPSILON, EPSILON / 4, step_count, decay=1.0)
    images, seconds = measure_cpu_time(
        lambda: torch.cat([attack(*batch) for batch in to_torch_batches(photos, BATCH_SIZE)])
    )
    return (images.detach() * 255).round() / 255, step_count, {"seconds": seconds}


def main():
    """Update the rows of transfer.json for the selected attacks."""
    method = ja.transfer.strongest()
    attacks = {
        "transfer": lambda photos: run_jaxadv(method, photos),
        "DIFGSM": lambda photos: run_di_fgsm(10, photos),
        "DIFGSM, as many gradients": lambda photos: run_di_fgsm(method.steps, photos),
        "bsr": lambda photos: run_jaxadv(ja.transfer.bsr(), photos),
        "mef": lambda photos: run_jaxadv(ja.transfer.mef(), photos),
    }
    parser = create_parser(__doc__, "photos")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--attacks", nargs="+", choices=attacks, default=list(attacks)[:3])
    args = parser.parse_args()
    photos = ja.load_dataset(args.photos, first_label=1)
    photos = photos[FIRST_PHOTO_INDEX : FIRST_PHOTO_INDEX + args.limit]
    photos = ja.Dataset(np.asarray(photos.resized((224, 224, 3)).images), photos.labels)

    # Evaluate the victim models in PyTorch for every attack.
    vit = transformers.AutoModelForImageClassification.from_pretrained(VIT).eval()
    victims = {VIT: lambda images: vit(2 * images - 1).logits, RESNET: load_timm_model(RESNET)}

    @torch.no_grad()
    def is_correct(victim, images):
        predictions = torch.cat([victims[victim](batch).argmax(1) for batch in images.split(4)])
        return predictions.numpy() == photos.labels

    clean_images = to_torch_images(photos.images)
    clean_correctness = {victim: is_correct(victim, clean_images) for victim in victims}
    for name in args.attacks:
        images, gradient_count, timings = attacks[name](photos)
        assert (images - clean_images).abs().max() < EPSILON + 1e-6
        row = {"photos": len(photos), "gradients": gradient_count, **timings}
        row["ms_per_gradient"] = 1000 * timings["seconds"] / gradient_count / len(photos)
        for victim, was_correct in clean_correctness.items():
            is_success = was_correct & ~is_correct(victim, images)
            # Per-image outcomes for paired tests: "x" is a success, "." is a failure, and "-" is a
            # misclassified clean image.
            outcomes = "".join(np.select([is_success, was_correct], ["x", "."], "-"))
            row[victim] = {
                "fooled": is_success.sum(),
                "right": was_correct.sum(),
                "by_photo": outcomes,
            }
        save_row("transfer", name, row, ["torch", "torchattacks"])


if __name__ == "__main__":
    main()

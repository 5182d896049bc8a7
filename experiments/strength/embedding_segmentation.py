"""Attack DINOv2's embeddings and a small segmentation network, with torchattacks as a baseline."""

import tempfile

import numpy as np
import torch
import torchattacks
import transformers
from PIL import Image
from torch import nn
from torch.nn import functional

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.defenses import Lambda
from experiments.common.results import save_row
from experiments.common.timing import measure_cpu_time
from experiments.common.torch_conversion import to_torch_images

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
STEP_COUNT = 20
BACKGROUND_CLASS, IGNORE_LABEL, TORCH_IGNORE_INDEX = 10, 255, -100
PACKAGES = ("torch", "torchattacks", "transformers")


class ImageEncoder(nn.Module):
    """A module that returns the pooled output of the Hugging Face model `name` on [0, 1] images."""

    def __init__(self, name):
        super().__init__()
        self.network = transformers.AutoModel.from_pretrained(name).eval().requires_grad_(False)

    def forward(self, images):
        return self.network((images - MEAN) / STD)["pooler_output"]


def run_jaxadv(network, images, threat, goal):
    """Run APGD on `network` and `images` under `threat`, with the success criterion `goal`.

    Return the adversarial images, the CPU time of the run and the CPU time of a warm-up call.
    """
    model, method = ja.as_model(network), ja.apgd(STEP_COUNT)

    def attack_images(method):
        return np.asarray(ja.attack(method, model, images, None, threat, goal=goal).images)

    _, warmup_seconds = measure_cpu_time(lambda: attack_images(method.replace(steps=1)))
    return *measure_cpu_time(lambda: attack_images(method)), warmup_seconds


def run_torchattacks(network, images, labels, epsilon):
    """Run torchattacks' PGD with step size `epsilon / 4`; return NHWC images and the CPU time."""
    attack = torchattacks.PGD(network, epsilon, epsilon / 4, STEP_COUNT)
    adversarial_images, seconds = measure_cpu_time(lambda: attack(to_torch_images(images), labels))
    return adversarial_images.permute(0, 2, 3, 1).numpy(), seconds


def round_trip_png(images):
    """Save `images` in [0, 1] as PNG files, and return the reloaded images as a tensor."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{index}.png" for index in range(len(images))]
        for path, image in zip(paths, images, strict=True):
            Image.fromarray(np.round(255 * image).astype(np.uint8).squeeze()).save(path)
        return to_torch_images([np.atleast_3d(Image.open(path)) for path in paths])


def attack_nearest_neighbors(photos, source_count):
    """Perturb the first `source_count` photos so that each has a target photo as nearest neighbor.

    The targets are the last `source_count` photos. The gallery is all of `photos`, so it includes
    the clean copy of each source.
    """
    encoder, epsilon = ImageEncoder("facebook/dinov2-small"), 4 / 255
    embeddings = [encoder(batch) for batch in to_torch_images(photos).split(4)]
    gallery = functional.normalize(torch.cat(embeddings))
    sources, target_indices = photos[:source_count], len(photos) - 1 - np.arange(source_count)

    def score_images(images, seconds):
        cosines = functional.normalize(encoder(round_trip_png(images))) @ gallery.T
        return {
            "hits": int(np.sum(cosines.argmax(1).numpy() == target_indices)),
            "cosine": cosines[range(source_count), target_indices].mean().item(),
            "seconds": seconds,
        }

    def to_logits(embeddings):
        """Return logits for torchattacks: (0, cosine similarity of `embeddings` to the target)."""
        cosines = (functional.normalize(embeddings) * gallery[target_indices]).sum(1)
        return torch.stack([0 * cosines, cosines], 1)

    goal, threat = ja.goals.Toward(gallery[target_indices]), ja.Linf(epsilon, grid=True)
    images, seconds, warmup_seconds = run_jaxadv(encoder, sources, threat, goal)
    classifier, labels = nn.Sequential(encoder, Lambda(to_logits)), torch.zeros(source_count).long()
    baseline_output = run_torchattacks(classifier, sources, labels, epsilon)
    return {
        "photos": source_count,
        "gallery": len(photos),
        "jaxadv": score_images(images, seconds) | {"first_call_seconds": warmup_seconds},
        "torchattacks": score_images(*baseline_output),
    }


def train_segmentation_network(mnist):
    """Train a dilated convnet on `mnist[1000:]`; return it and the pixel labels of all images.

    Bright pixels are labeled with their digit and dark ones as background; the rest are ignored.
    """
    labels = np.where(mnist.images[..., 0] > 160, mnist.labels[:, None, None], IGNORE_LABEL)
    labels = torch.tensor(np.where(mnist.images[..., 0] < 64, BACKGROUND_CLASS, labels)).long()
    torch.manual_seed(0)
    layers = []
    for in_channels, dilation in ((1, 1), (16, 2), (16, 4), (16, 8), (16, 2)):
        layers += (
            nn.Conv2d(in_channels, 16, 3, padding=dilation, dilation=dilation),
            nn.BatchNorm2d(16),
            nn.ReLU(),
        )
    network = nn.Sequential(*layers, nn.Conv2d(16, 11, 1))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for indices in torch.arange(1000, len(labels)).split(16):
        logits = network(to_torch_images(mnist.images[indices.numpy()]))
        optimizer.zero_grad()
        functional.cross_entropy(logits, labels[indices], ignore_index=IGNORE_LABEL).backward()
        optimizer.step()
    return network.eval().requires_grad_(False), labels


def attack_segmentation(mnist, image_count=128):
    """Attack the first `image_count` images of `mnist`, which are excluded from training."""
    network, labels = train_segmentation_network(mnist)
    digits, labels, epsilon = mnist.images[:image_count], labels[:image_count], 16 / 255

    def score_images(images, seconds):
        is_correct = network(round_trip_png(images)).argmax(1) == labels
        pixel_accuracy = is_correct[labels != IGNORE_LABEL].float().mean().item()
        return {"pixel_accuracy": pixel_accuracy, "seconds": seconds}

    goal, threat = ja.goals.Segmentation(labels), ja.Linf(epsilon, grid=True)
    images, seconds, warmup_seconds = run_jaxadv(network, digits, threat, goal)
    torch_labels = torch.where(labels == IGNORE_LABEL, TORCH_IGNORE_INDEX, labels)
    baseline_output = run_torchattacks(network, digits, torch_labels, epsilon)
    return {
        "images": image_count,
        "clean": score_images(digits / 255, 0),
        "jaxadv": score_images(images, seconds) | {"first_call_seconds": warmup_seconds},
        "torchattacks": score_images(*baseline_output),
    }


def main():
    """Update goals.json: the embedding row with --photos, the segmentation row with --mnist."""
    parser = create_parser(__doc__, "--photos")
    parser.add_argument("--limit", type=int, default=4, help="the number of photos to attack")
    parser.add_argument("--mnist", help="the name or path of MNIST's test set")
    args = parser.parse_args()
    if args.photos:
        paths = sorted((args.photos / "images").iterdir())[:50]
        photos = np.array([Image.open(path).convert("RGB").resize((224, 224)) for path in paths])
        save_row("goals", "neighbors", attack_nearest_neighbors(photos, args.limit), PACKAGES)
    if args.mnist:
        row = attack_segmentation(ja.load_dataset(args.mnist))
        save_row("goals", "segmentation", row, PACKAGES)


if __name__ == "__main__":
    main()

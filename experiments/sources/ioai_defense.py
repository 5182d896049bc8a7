"""Run IOAI task 4 (an adaptive attack) and a related targeted attack on a majority vote.

Trained models are written to --out, and reused if they exist.
"""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.metrics import compute_accuracy, predict_classes
from experiments.common.results import save_results

KEEP_PROBABILITY, RANK = 0.7, 22
THREAT = ja.Linf(8 / 255)


def apply_defense(images, key, rank=RANK):
    """Mask random pixels of `images`. If `rank` is not None, truncate each channel's SVD to it."""
    keep_mask = jax.random.bernoulli(key, KEEP_PROBABILITY, (*images.shape[:3], 1))
    values = (2 * images - 1) * keep_mask
    if rank:
        u, singular_values, vh = jnp.linalg.svd(values.transpose(0, 3, 1, 2), full_matrices=False)
        values = (u[..., :rank] * singular_values[..., None, :rank]) @ vh[..., :rank, :]
        values = values.transpose(0, 2, 3, 1)
    return (jnp.clip(values / keep_mask.mean(axis=(1, 2), keepdims=True), -1, 1) + 1) / 2


def predict_defended(network, images, key):
    """Return the one-hot prediction of `network` on the defended `images`, with identity BPDA."""
    logits = network(ja.bpda(apply_defense)(images, key))
    return jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1])


def compute_bpda_logits(network, images, key):
    """Return the logits of the defended `images`; the backward pass omits the SVD truncation."""
    surrogate = functools.partial(apply_defense, rank=None)
    return network(ja.bpda(apply_defense, surrogate)(images, key))


def train_defended_network(training_set, output_directory):
    """Return the bundled model, fine-tuned on two defended copies of each `training_set` image.

    The model is saved in `output_directory`, and loaded from there if it already exists.
    """
    if (output_directory / "model").exists():
        return ja.load_model(output_directory)
    repeated_set = training_set[np.tile(np.arange(len(training_set)), 2)]
    jitted_defense = jax.jit(apply_defense)
    defended_chunks = [
        np.uint8(np.round(255 * jitted_defense(chunk / 255, jax.random.key(chunk_index))))
        for chunk_index, chunk in enumerate(np.split(repeated_set.images, 100))
    ]
    return ja.train(
        dataclasses.replace(repeated_set, images=np.concatenate(defended_chunks)),
        output_directory,
        ja.Recipe(epochs=1, learning_rate=1e-3, label_smoothing=0),
        start=ja.load_model(),
    )


def run_task4(network, test_set):
    """Return the metrics of three attacks on the defended `network`, evaluated on `test_set`.

    The attacks are naive PGD, an adaptive attack with BPDA and EOT, and `auto` with its defaults.
    """
    attacks = {
        "naive": (predict_defended, ja.eot(ja.pgd(20, loss=ja.losses.cross_entropy), 1)),
        "adaptive": (compute_bpda_logits, ja.eot(ja.momentum_pgd(30), 8)),
        "auto": (predict_defended, ja.auto()),
    }
    results = {}
    for name, (model_fn, method) in attacks.items():
        attacked_model = ja.Model(model_fn, network, random=True)
        (run,) = ja.evaluate(attacked_model, test_set, THREAT, attack=method).runs
        # Measure accuracy on `predict_defended` for every attack, averaged over 10 PRNG keys.
        task_model = ja.Model(predict_defended, network, random=True)
        predictions = [predict_classes(task_model, run.images, key=key) for key in range(10)]
        accuracy = np.mean(np.array(predictions) == test_set.labels)
        results[name] = {"accuracy": accuracy, **run.summary()}
        print(name, results[name], flush=True)
    return results


def compute_vote_logits(networks, images):
    """Return each class's median margin over three `networks`, followed by a constant logit of 0.

    The median is positive for a class with two votes, so the extra class means "no majority".
    """
    logits = jnp.stack([network(images) for network in networks])
    top_logit, runner_up_logit = jnp.moveaxis(jax.lax.top_k(logits, 2)[0], -1, 0)[..., None]
    margins = logits - jnp.where(logits == top_logit, runner_up_logit, top_logit)
    return jnp.pad(jnp.sort(margins, axis=0)[1], ((0, 0), (0, 1)))


def attack_majority_vote(training_set, test_set, output_directory):
    """Attack three small ResNets on `test_set` so that at least two predict "dog"; return metrics.

    The networks are trained on `training_set` and saved in `output_directory`.
    """
    recipes = (ja.Recipe(epochs=3, width=16, seed=seed, learning_rate=0.01) for seed in range(3))
    networks = [
        ja.train(training_set, output_directory / f"small{recipe.seed}", recipe)
        for recipe in recipes
    ]
    target_class = test_set.class_names.index("dog")
    test_set = test_set[np.flatnonzero(test_set.labels != target_class)]

    def predict_votes(images):
        return np.stack([predict_classes(network, images) for network in networks])

    model = ja.Model(compute_vote_logits, networks)
    result = ja.attack(
        ja.auto(), model, test_set.images, test_set.labels, THREAT, target=target_class
    )
    is_correct = predict_votes(test_set.images) == test_set.labels
    is_target = predict_votes(result.images) == target_class
    return {
        "images": len(test_set),
        "accuracies": np.mean(is_correct, axis=1).tolist(),
        "majority_accuracy": np.mean(np.sum(is_correct, axis=0) >= 2),
        "targeted_success": np.mean(np.sum(is_target, axis=0) >= 2),
        "gradients_per_image": np.mean(result.backward_passes),
    }


def main():
    """Train and attack the models of both tasks, and write ioai_defence.json."""
    parser = create_parser(__doc__, "--data")
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("runs/defence"))
    args = parser.parse_args()
    training_set, test_set = ja.load_dataset(args.data, "train"), ja.load_dataset(args.data)
    network = train_defended_network(training_set, args.out / "defended")
    task_model = ja.Model(predict_defended, network, random=True)
    clean_accuracy = compute_accuracy(task_model, test_set.images, test_set.labels)
    results = {"clean_accuracy_of_all": clean_accuracy, "images": args.limit}
    print(results, flush=True)
    results["task4"] = run_task4(network, test_set[: args.limit])
    results["companion"] = attack_majority_vote(training_set, test_set[: args.limit], args.out)
    save_results("ioai_defence", results)


if __name__ == "__main__":
    main()

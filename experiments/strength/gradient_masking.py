"""Run `auto` on the robust ResNet-18 under several kinds of gradient masking."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.metrics import count_passes
from experiments.common.results import save_row

LEFT_HALF_MASK = np.arange(32)[:, None] < 16
STORED_FIELDS = ("clean_accuracy", "robust_accuracy", "upper_bound", "broken_by", "findings")


def transform_gradient(images, transform):
    """Return `images` unchanged, and apply `transform` to their gradient in the backward pass."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, gradient: (transform(gradient),))
    return identity(images)


def round_on_host(images):
    """Round `images` to 8 bits in a NumPy callback, which JAX cannot trace or differentiate."""
    return jax.pure_callback(
        lambda x: np.round(np.asarray(x) * 255) / np.float32(255), images, images
    )


def apply_sawtooth(logits):
    """Make the margin of `logits` non-monotonic, keeping the predictions (arXiv 2205.12134)."""
    top_logit, runner_up_logit = lax.top_k(logits, 2)[0].T
    margin = (top_logit - runner_up_logit)[:, None]
    new_margin = margin + 0.15 * jnp.sin(4 * jnp.pi * margin) * jnp.minimum(margin, 1)
    return logits + (logits == top_logit[:, None]) * (new_margin - margin)


# The gradient-masking variants of the network. `auto` must circumvent logit scaling, softmax and
# rounding; on the other variants its result may be inconclusive.
MASKED_MODELS = {
    "plain": lambda network, x: network(x),
    "logits x 1000": lambda network, x: 1000 * network(x),
    "softmax of logits x 1000": lambda network, x: jax.nn.softmax(1000 * network(x)),
    "8-bit rounding": lambda network, x: network(jnp.round(x * 255) / 255),
    "one-hot of a uint8 cast": lambda network, x: jax.nn.one_hot(
        network((x * 255 + 0.5).astype(jnp.uint8) / 255).argmax(1), 10
    ),
    "rounding on the host": lambda network, x: network(round_on_host(x)),
    "zero gradient": lambda network, x: network(lax.stop_gradient(x)),
    "half the gradient stopped": lambda network, x: network(
        jnp.where(LEFT_HALF_MASK, lax.stop_gradient(x), x)
    ),
    "NaN gradient": lambda network, x: network(jnp.where(x < 2, x, jnp.sqrt(-1 - x))),
    "mirrored gradient": lambda network, x: network(
        transform_gradient(x, lambda gradient: gradient[:, ::-1, ::-1])
    ),
    "sawtooth margin": lambda network, x: apply_sawtooth(network(x)),
    "ripple": lambda network, x: network(x + 1e-4 * jnp.sin(5e4 * x)),
    "noisy logits": lambda network, x, key: network(x) + 0.1 * jax.random.normal(key, (len(x), 10)),
    "noisy input": lambda network, x, key: network(x + 0.01 * jax.random.normal(key, x.shape)),
}


def main():
    """Update the selected rows of masking.json."""
    parser = create_parser(__doc__, "--data")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--rows", nargs="+", default=list(MASKED_MODELS))
    args = parser.parse_args()
    network, dataset = ja.load_model("cifar10-resnet18-robust"), ja.load_dataset(args.data)
    for name in args.rows:
        model = ja.Model(MASKED_MODELS[name], network, random=name.startswith("noisy"))
        (run,) = ja.evaluate(model, dataset[: args.limit], ja.Linf(8 / 255), batch_size=16).runs
        metrics = {field: getattr(run, field) for field in STORED_FIELDS}
        save_row("masking", name, {"images": args.limit, **metrics, "passes": count_passes(run)})


if __name__ == "__main__":
    main()

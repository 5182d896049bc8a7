"""Binary classifiers that threshold the mean of one color channel."""

import jax.numpy as jnp
import numpy as np
from problems import SHAPE

import jaxadv as ja

GRAY_IMAGES, GRAY_LABELS = np.full((2, *SHAPE), 0.5, np.float32), np.zeros(2, int)


def compute_channel_logits(params, images):
    """Return logits predicting class 1 for `images` whose `params["channel"]` mean exceeds 0.6."""
    logit = params["scale"] * (images.mean(axis=(1, 2)) @ params["channel"] - 0.6)
    return jnp.stack([0 * logit, logit], axis=1)


def create_channel_model(channel_index, logit_scale=1.0):
    """Return the classifier of channel `channel_index`, with logits scaled by `logit_scale`."""
    params = {"channel": np.eye(3, dtype=np.float32)[channel_index], "scale": logit_scale}
    return ja.Model(compute_channel_logits, params)

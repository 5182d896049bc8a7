"""Load the published weights that experiments/README.md lists."""

from pathlib import Path

import numpy as np

DEFAULT_MODELS_DIRECTORY = "runs/models"
# `--model file.py:function` passes no arguments, so panel.py reads the weights directory from
# this environment variable.
MODELS_VARIABLE = "EXPERIMENT_MODELS"

ALPHA_BETA_CROWN = "Verified-Intelligence/alpha-beta-CROWN"
# The GitHub repository of each checkpoint, and its path in that repository.
CHECKPOINT_SOURCES = {
    "cnn_a_adv": (ALPHA_BETA_CROWN, "complete_verifier/models/sdp/cifar_cnn_a_adv.model"),
    "cnn_a_adv4": (ALPHA_BETA_CROWN, "complete_verifier/models/sdp/cifar_cnn_a_adv4.model"),
    "resnet2b": (ALPHA_BETA_CROWN, "complete_verifier/models/cifar10_resnet/resnet2b.pth"),
    "resnet20": ("akamaster/pytorch_resnet_cifar10", "pretrained_models/resnet20-12fca82f.th"),
    "mnist_fast": ("locuslab/fast_adversarial", "MNIST/models/fgsm.pth"),
    "mnist_trades": ("yaodongyu/TRADES", "checkpoints/model_mnist_smallcnn.pt"),
}


def load_weights(models_directory, name):
    """Return the state dict of network `name` as NumPy arrays with PyTorch's names and layouts.

    Read `<name>.npz` in `models_directory` if it exists, and otherwise the published checkpoint.
    """
    repository, source_path = CHECKPOINT_SOURCES[name]
    npz_path = Path(models_directory, f"{name}.npz")
    checkpoint_path = Path(models_directory, Path(source_path).name)
    if npz_path.exists():
        with np.load(npz_path) as archive:
            weights = dict(archive)
    elif checkpoint_path.exists():
        weights = _load_checkpoint(checkpoint_path)
    else:
        raise FileNotFoundError(
            f"Neither {checkpoint_path} nor {npz_path} exists. Download {source_path} from "
            f"https://github.com/{repository}, or set --models to the directory that contains it."
        )
    # Strip the "module." prefix of `nn.DataParallel`, and omit batch norm's unused step counter.
    return {
        key.removeprefix("module."): array
        for key, array in weights.items()
        if not key.endswith("num_batches_tracked")
    }


def _load_checkpoint(path):
    """Return the arrays of the PyTorch checkpoint at `path`, or of its "state_dict" key if any."""
    import torch  # imported lazily, so that loading .npz files does not require PyTorch

    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    state_dict = checkpoint.get("state_dict", checkpoint)
    return {key: tensor.detach().numpy() for key, tensor in state_dict.items()}

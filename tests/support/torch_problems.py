"""The linear problem as a PyTorch module. Import this after `pytest.importorskip("torch")`."""

import numpy as np
import torch
from problems import SHAPE, make_linear_problem
from torch import nn

PROBLEM = make_linear_problem(classes=3)
IMAGES = torch.tensor(np.asarray(PROBLEM.images)).permute(0, 3, 1, 2).contiguous()
LABELS = torch.tensor(np.asarray(PROBLEM.labels)).long()


class LinearModule(nn.Module):
    """The classifier of `PROBLEM`, in training mode. `forward` returns `forward_fn(body, x)`."""

    def __init__(self, forward_fn=lambda body, x: body(x)):
        super().__init__()
        dense, params = nn.Linear(IMAGES[0].numel(), 3), PROBLEM.model.params
        weights = params["weights"].reshape(*SHAPE, 3).transpose(3, 2, 0, 1).reshape(3, -1)
        dense.load_state_dict(
            {"weight": torch.tensor(weights), "bias": torch.tensor(params["bias"])}
        )
        self.body = nn.Sequential(nn.Dropout(), nn.Flatten(), dense)
        self.forward_fn = forward_fn

    def forward(self, x):
        return self.forward_fn(self.body, x)

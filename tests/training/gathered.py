"""Each loss on this process's part of one batch. Run under torchrun with a file to write."""

import sys

import torch

from pathembed.training import processes
from pathembed.training.methods import build_method
from pathembed.training.recipes import recipe_for
from pathembed.training.settings import METHODS, Settings


def loss_and_gradient(method):
    torch.manual_seed(0)
    recipe = recipe_for(Settings(method=method))
    # In evaluation mode, as batch norm is synchronised on GPUs only.
    model = build_method(recipe, torch.nn.Linear(5, 7), 7, 0).double().eval()
    views = torch.randn(2, 8, 5).double().chunk(processes.count(), dim=1)[processes.rank()]
    loss = model.loss(model(list(views)), None)
    loss.backward()
    found = [loss.detach(), model.backbone.weight.grad]
    processes.average(found)
    return found


if __name__ == "__main__":
    with processes.joined(torch.device("cpu")):
        results = {name: loss_and_gradient(name) for name in METHODS if name != "supervised"}
        if processes.rank() == 0:
            torch.save(results, sys.argv[1])

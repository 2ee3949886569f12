import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from pathembed.training.methods import MoCo, SimCLR, contrastive_loss, moco_loss, tico_loss
from pathembed.training.recipes import fit_to_data, recipe_for
from pathembed.training.settings import Settings
from pathembed.training.trainer import Lars
from tests.training.gathered import loss_and_gradient


def test_the_worked_example():
    eye = torch.eye(2)
    assert contrastive_loss(eye, eye, 1).item() == pytest.approx(0.626523, abs=1e-6)
    for extra in (False, True):
        loss = moco_loss(eye, eye, eye, eye, 1, extra=extra)
        assert loss.item() == pytest.approx(1.253047, abs=1e-6)


def test_pathmocos_added_terms_train_the_first_query_alone():
    def gradients(extra):
        torch.manual_seed(0)
        outputs = [torch.randn(4, 3, requires_grad=True) for _ in range(4)]
        moco_loss(*outputs, 1, extra=extra).backward()
        return [output.grad for output in outputs]

    plain, extra = gradients(False), gradients(True)
    assert extra[2:] == [None, None]
    torch.testing.assert_close(2 * extra[1], plain[1])
    assert not torch.allclose(2 * extra[0], plain[0])


def test_simclr_and_tico_follow_their_formulas():
    z = np.random.default_rng(0).normal(size=(8, 3))
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    first, second = torch.from_numpy(3 * z).split(4)
    terms = np.exp(z @ z.T / 0.5)
    shares = [terms[at, (at + 4) % 8] / (terms[at].sum() - terms[at, at]) for at in range(8)]
    loss = SimCLR(torch.nn.Identity(), 3, 0.5).loss([first, second], None)
    assert loss.item() == pytest.approx(-np.log(shares).mean())

    covariance = 0.9 * np.eye(3) + 0.1 * z[:4].T @ z[:4] / 4
    expected = np.mean([1 - z[at] @ z[at + 4] + 20 * z[at] @ covariance @ z[at] for at in range(4)])
    previous = torch.eye(3).double()
    assert tico_loss(first, second, previous)[0].item() == pytest.approx(expected)
    # This holds only if the gradient also runs through the batch's covariance.
    assert torch.autograd.gradcheck(
        lambda rows: tico_loss(rows, second, previous)[0], first.clone().requires_grad_()
    )


def test_the_momentum_encoder_averages_weights_and_keeps_its_own_statistics():
    model = MoCo(torch.nn.BatchNorm1d(3), 3, 1, extra_loss=True)
    model.backbone.weight.data += 1
    model.backbone.running_mean += 1
    model.before_step(0)
    follower = model.momentum_encoder[0]
    assert (follower.weight[0].item(), follower.running_mean[0].item()) == pytest.approx((1.01, 0))


def test_lars_rescales_matrices_only():
    matrix, bias = torch.nn.Parameter(torch.tensor([[3.0, 4]])), torch.nn.Parameter(torch.ones(1))
    matrix.grad, bias.grad = torch.tensor([[-0.3, 1.6]]), torch.tensor([0.25])
    Lars([matrix, bias], lr=2, weight_decay=0.1).step()
    assert [*matrix[0].tolist(), bias.item()] == pytest.approx([3, 4 - 2 * 0.001 * 5, 0.5])


def test_the_published_schedule_shrinks_to_fit_and_says_so(caplog):
    recipe = recipe_for(Settings(preset="published"))
    assert [recipe.learning_rate_at(at) for at in (5, 10, 205, 400)] == pytest.approx(
        [0.6, 1.2, 0.6, 0]
    )
    caplog.set_level("INFO")
    fitted = fit_to_data(recipe_for(Settings(epochs=20)), 256, 1, keep_rate=False)
    assert (fitted.batch_size, fitted.learning_rate, fitted.warmup_epochs) == (128, 0.3, 2)
    assert "128 instead of 512" in caplog.text and "2 instead of 10" in caplog.text


def test_two_processes_give_the_loss_and_gradients_of_one(tmp_path, torchrun):
    script = Path(__file__).with_name("gathered.py")
    subprocess.run([*torchrun, script, tmp_path / "out.pt"], check=True)
    for method, found in torch.load(tmp_path / "out.pt").items():
        torch.testing.assert_close(found, loss_and_gradient(method))

"""A GAN as a subclass of `TorchTrainer`, for gan.yaml. Checkpoints hold both models and both optimisers."""

import torch
from torch import nn
from torch.nn.functional import softplus

from itwin_profile.trainer import TorchTrainer

PIXELS = 64


def generator(noise_size: int, width: int = 256) -> nn.Module:
    return nn.Sequential(nn.Linear(noise_size, width), nn.ReLU(), nn.Linear(width, PIXELS), nn.Sigmoid())


def discriminator(width: int = 256) -> nn.Module:
    return nn.Sequential(nn.Linear(PIXELS, width), nn.LeakyReLU(0.2), nn.Linear(width, 1))


class GANTrainer(TorchTrainer):
    """Its `model` is the generator."""

    def __init__(self, discriminator: nn.Module, **arguments):
        super().__init__(**arguments)
        self.discriminator = discriminator

    def create_model_loss_optimizer(self):
        super().create_model_loss_optimizer()
        self.discriminator = self.strategy.distribute(self.discriminator)
        self.discriminator_optimizer = torch.optim.Adam(
            self.discriminator.parameters(), self.config.optim_lr, self.config.optim_betas
        )

    def train_step(self, batch, batch_idx):
        real = batch[0].flatten(1).to(self.device, non_blocking=True)
        with self.autocast():
            fake = self.model(torch.randn(len(real), self.config.noise_size, device=self.device))
            of_real, of_fake = self.discriminator(torch.cat([real, fake.detach()])).chunk(2)
            discriminator_loss = softplus(-of_real).mean() + softplus(of_fake).mean()
        self.discriminator_optimizer.zero_grad()
        discriminator_loss.backward()
        self.discriminator_optimizer.step()

        with self.autocast():
            loss = softplus(-self.discriminator(fake)).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

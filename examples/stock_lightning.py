"""Plain Lightning. It knows nothing of itwin-profile.

itwin-profile run examples/stock_lightning.py
itwin-profile run --num-nodes 2 --nproc-per-node 2 examples/stock_lightning.py
"""

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.serve import ServableModule


class Regressor(LightningModule, ServableModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def loss(self, features):
        return torch.nn.functional.mse_loss(self.layer(features), features.sum(1, keepdim=True))

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(512, 4), batch_size=16)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=16)

    # The rest is needed only for sanity_serving.

    def configure_payload(self):
        return {"body": {"features": [1.0, 2.0, 3.0, 4.0]}}

    def configure_serialization(self):
        return {"features": torch.tensor}, {"prediction": torch.Tensor.tolist}

    def serve_step(self, features):
        return {"prediction": self.layer(features.to(self.device))}

    def configure_response(self):
        features = torch.tensor(self.configure_payload()["body"]["features"])
        return {"prediction": self.serve_step(features)["prediction"].tolist()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    Trainer(max_epochs=parser.parse_args().epochs, callbacks=[ModelCheckpoint(monitor="val_loss")]).fit(Regressor())

"""Plain PyTorch with a slow data loader. It knows nothing of itwin-profile.

itwin-profile run examples/stock_pytorch.py --epochs 3
itwin-profile summary itwin-profile
"""

import argparse
import time

import torch


class SlowDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        time.sleep(0.005)  # Stands for reading and decoding a file.
        features = torch.randn(16)
        return features, features.sum(0, keepdim=True)


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=0.05)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(16, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), options.lr)
for epoch in range(options.epochs):
    for features, targets in torch.utils.data.DataLoader(SlowDataset(), batch_size=32):
        loss = torch.nn.functional.mse_loss(model(features.to(device)), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.4f}")

"""What the tests of recorded networks share."""

import torch
from torch import nn

from fatops import sparse


def scan(count=400, batches=2, channels=4, extent=7, device="cpu", dtype=torch.float32):
    """Features and int32 coordinates in no order, with duplicates and negative positions."""
    coordinates = torch.cat([torch.randint(batches, (count, 1)) * 2, torch.randint(-extent, extent, (count, 3))], 1)
    return torch.randn(count, channels, dtype=dtype).to(device), coordinates.int().to(device)


def trained(model):
    """In evaluation mode, with statistics that matter."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
            nn.init.uniform_(module.weight, 0.5, 3)
            nn.init.normal_(module.bias, 0, 0.3)
    return model.eval()


def stage(inputs, outputs, size=3, stride=1, **options):
    layers = sparse.Convolution(inputs, outputs, size, stride, **options), sparse.BatchNorm(outputs)
    return nn.Sequential(*layers, sparse.Pointwise(nn.ReLU(inplace=True)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down, self.up = stage(4, 8, 5), stage(8, 16, 2, 2), stage(16, 8, 2, 2, transposed=True)
        self.block = nn.Sequential(stage(16, 8), sparse.Convolution(8, 8), sparse.BatchNorm(8))
        self.shortcut = nn.Sequential(sparse.Convolution(16, 8, 1), sparse.BatchNorm(8))
        self.head = nn.Sequential(sparse.Pointwise(nn.LeakyReLU(0.1)), sparse.Linear(8, 5))

    def forward(self, features, coordinates):
        x = sparse.SparseTensor(features, coordinates)
        fine = self.stem(x)
        joined = sparse.cat(self.up(self.down(fine)), fine)
        y = self.block(joined)
        y += self.shortcut(joined)
        return self.head(y).slice(x).features


def assert_same_result(got, expected, tolerance):
    """Element by element, in the same structure and on the same coordinates."""
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, (list, tuple)):
        assert len(got) == len(expected)
        for part, wanted in zip(got, expected):
            assert_same_result(part, wanted, tolerance)
    elif isinstance(expected, torch.Tensor):
        scale = float(expected.detach().double().abs().max()) if expected.numel() else 1
        torch.testing.assert_close(got.double(), expected.double(), rtol=tolerance, atol=tolerance * scale)
    elif expected is not None:
        assert torch.equal(got.coordinates, expected.coordinates)
        assert got.tensor_stride == expected.tensor_stride
        assert_same_result(got.features, expected.features, tolerance)

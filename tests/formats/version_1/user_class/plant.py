import torch


class Leak(torch.nn.Module):
    history = (0.5,)

    def forward(self, t, x, past, u):
        return u - x

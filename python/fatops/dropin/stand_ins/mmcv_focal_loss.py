"""The focal losses of `mmcv._ext`, for [N, C]. For the sigmoid one, a target of C or below 0 is the background."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fatops._for_dropins import as_index, expect_floats, expect_tensor, widened
from fatops.dropin._buffers import expect_shape, fill


def _terms(logits: Tensor, target: Tensor, weight: Tensor, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    """Where the target is, the logit of the right answer, and each element's factor."""
    expect_floats("input", logits, 2, "[N, C]")
    expect_shape("target", as_index("target", target), logits.shape[:1])
    expect_tensor("weight", weight)
    logits = logits.detach() if logits.dtype == torch.float64 else logits.detach().float()
    is_target = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    factors = torch.full_like(logits, 1 - alpha).masked_fill_(is_target, alpha)
    is_unknown = target > logits.shape[1]
    if not target.is_cuda and is_unknown.any():
        raise ValueError(f"target must be at most {logits.shape[1]}, the background, got {int(target.max())}")
    factors.masked_fill_(is_unknown[:, None], float("nan"))  # Raising would take a wait for the GPU.
    if weight.numel():
        if weight.ndim != 1 or len(weight) < logits.shape[1]:
            raise ValueError(f"weight must be empty or have shape [{logits.shape[1]}], got {list(weight.shape)}")
        # Both ends of the range name the added 1, for a background that has no weight of its own.
        factors *= torch.cat([weight.detach(), weight.new_ones(1)])[target.long().clamp(-1, len(weight)), None]
    return is_target, torch.where(is_target, logits, -logits), factors


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    _, right, factors = _terms(input, target, weight, alpha)
    fill("output", output, -factors * torch.sigmoid(-right) ** gamma * logsigmoid(right))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Writes each element's derivative, which the caller multiplies by the loss's gradient."""
    is_target, right, factors = _terms(input, target, weight, alpha)
    miss = torch.sigmoid(-right)
    slopes = factors * miss**gamma * (gamma * torch.sigmoid(right) * logsigmoid(right) - miss)
    fill("grad_input", grad_input, torch.where(is_target, slopes, -slopes))


def _softmax_terms(scores: Tensor, target: Tensor, weight: Tensor, alpha: float) -> tuple[Tensor, ...]:
    """Where the target is, and each row's probability of it, the logarithm of that, and its factor."""
    expect_floats("input", scores, 2, "[N, C]")
    expect_shape("target", as_index("target", target), scores.shape[:1])
    expect_tensor("weight", weight)
    classes = scores.shape[1]
    if not target.is_cuda and (target >= classes).any():
        raise ValueError(f"target must be below {classes}, got {int(target.max())}")
    is_target = target[:, None] == torch.arange(classes, device=scores.device)
    right = widened(scores.detach()).masked_fill(~is_target, 0).sum(1)
    factors = torch.full_like(right, alpha).masked_fill_(target < 0, 0).masked_fill_(target >= classes, float("nan"))
    if weight.numel():
        expect_shape("weight", weight, [classes])
        factors *= weight.detach()[target.long().clamp(0, classes - 1)]
    # The caller's softmax may have rounded a probability to 0.
    return is_target, right, right.clamp(min=torch.finfo(torch.float32).tiny).log(), factors


def softmax_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """`input` holds probabilities, and `output` is [N]. A row whose target is below 0 costs nothing."""
    _, right, logarithm, factors = _softmax_terms(input, target, weight, alpha)
    fill("output", output, -factors * (1 - right) ** gamma * logarithm)


def softmax_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, buff: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Writes the derivatives for the logits behind `input`. `buff` is the original's scratch memory."""
    is_target, right, logarithm, factors = _softmax_terms(input, target, weight, alpha)
    miss = 1 - right
    ratio = (right * logarithm / miss).masked_fill(miss == 0, -1)  # Its limit.
    slopes = factors * miss**gamma * (gamma * ratio - 1)
    fill("grad_input", grad_input, slopes[:, None] * (is_target.to(slopes.dtype) - input.detach()))

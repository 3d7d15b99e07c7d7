"""fatops in place of DAIN's `depthflowprojection_cuda`. Each name takes tensors on either device."""

from __future__ import annotations

from torch import Tensor

from fatops._for_dropins import run_into


def _forward(flow: Tensor, weight: Tensor, count: Tensor, output: Tensor, fillhole: int) -> int:
    run_into("flow_projection", (flow, weight, fillhole), output, count)
    return 0


def _backward(
    flow: Tensor,
    weight: Tensor,
    count: Tensor,
    output: Tensor,
    grad_output: Tensor,
    grad_flow: Tensor,
    grad_weight: Tensor,
) -> int:
    run_into("flow_projection_backward", (grad_output, flow, weight, output, count), grad_flow, grad_weight)
    return 0


DepthFlowProjectionLayer_gpu_forward = DepthFlowProjectionLayer_cpu_forward = _forward
DepthFlowProjectionLayer_gpu_backward = DepthFlowProjectionLayer_cpu_backward = _backward

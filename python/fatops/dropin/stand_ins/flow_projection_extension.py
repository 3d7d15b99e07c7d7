"""fatops in place of DAIN's `flowprojection_cuda`. Each name takes tensors on either device."""

from __future__ import annotations

from torch import Tensor

from fatops._for_dropins import run_into


def _forward(flow: Tensor, count: Tensor, output: Tensor, fillhole: int) -> int:
    run_into("flow_projection", (flow, None, fillhole), output, count)
    return 0


def _backward(flow: Tensor, count: Tensor, grad_output: Tensor, grad_flow: Tensor) -> int:
    run_into("flow_projection_backward", (grad_output, flow, None, None, count), grad_flow, None)
    return 0


FlowProjectionLayer_gpu_forward = FlowProjectionLayer_cpu_forward = _forward
FlowProjectionLayer_gpu_backward = FlowProjectionLayer_cpu_backward = _backward

"""The RoIAlign of `mmcv._ext`. Samples are linked to their pixels and to their bins, so all is bit-repeatable."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import torch
from torch import Tensor

from fatops._for_dropins import as_float, as_int, expect_floats, refuse_onnx_export, widened, winning_rows
from fatops.dropin._buffers import expect_beside, expect_boxes, expect_shape, fill
from fatops.dropin._sampling import area, clamped_corners
from fatops.sparse import RowLinks

_MAX, _AVERAGE = range(2)
_MOST_SAMPLES_OF_A_BIN = 2**22
_VALUES_AT_ONCE = 2**26  # Bounds the scratch memory at about 256 MB.
_VALUES_TO_LOCATE = 48  # What a sample's position, corners and links take, in fp32 values.


class _Samples(NamedTuple):
    """Those of a run of bins, each bin's in row order."""

    bins: slice
    y: Tensor
    x: Tensor
    to_pixels: RowLinks
    to_bins: RowLinks


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """`pool_mode` 1 averages a bin's samples. 0 takes the first largest, and writes its position to `argmax_*`."""
    bins = _Bins("input", input, rois, aligned_height, aligned_width, spatial_scale, sampling_ratio, aligned)
    is_max = as_int("pool_mode", pool_mode, _MAX, _AVERAGE) == _MAX
    pixels = widened(input.detach()).permute(0, 2, 3, 1).flatten(0, 2).contiguous()
    pooled = pixels.new_zeros(3 if is_max else 1, bins.count, input.shape[1])
    for samples in bins.samples():
        values = samples.to_pixels.gather(pixels)
        pooled[0, samples.bins] = samples.to_bins.scatter(values, "max" if is_max else "mean")
        if is_max:
            winners = winning_rows(samples.to_bins, values).long()
            for axis, positions in enumerate((samples.y, samples.x), 1):
                pooled[axis, samples.bins] = torch.cat([positions, positions.new_full([1], -1)])[winners]
    if is_max:
        pooled[0, bins.sizes == 0] = max(torch.finfo(input.dtype).min, torch.finfo(torch.float32).min)
    for name, buffer, rows in zip(("output", "argmax_y", "argmax_x"), (output, argmax_y, argmax_x), pooled):
        fill(name, buffer, rows.view(*bins.shape, input.shape[1]).permute(0, 3, 1, 2))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Adds to `grad_input`."""
    bins = _Bins("grad_input", grad_input, rois, aligned_height, aligned_width, spatial_scale, sampling_ratio, aligned)
    batch, channels, height, width = grad_input.shape
    expect_floats("grad_output", grad_output)
    expect_shape("grad_output", grad_output, (len(rois), channels, *bins.shape[1:]))
    expect_beside("grad_output", grad_output, "grad_input", grad_input)
    grad = grad_output.detach().to(bins.dtype)
    if as_int("pool_mode", pool_mode, _MAX, _AVERAGE) == _MAX:
        expect_shape("argmax_y", argmax_y, grad.shape)
        expect_shape("argmax_x", argmax_x, grad.shape)
        y, x = argmax_y.to(grad), argmax_x.to(grad)
        planes = bins.images[:, None] * channels + torch.arange(channels, device=grad.device)
        links = _bilinear_links(planes[..., None, None].expand_as(y), y, x, batch * channels, height, width)
        total = links.scatter(grad.masked_fill((y == -1) & (x == -1), 0).reshape(-1, 1)).view(grad_input.shape)
    else:
        shares = grad.permute(0, 2, 3, 1).flatten(0, 2) / bins.sizes[:, None]
        total = grad.new_zeros(batch * height * width, channels)
        for samples in bins.samples():
            total += samples.to_pixels.scatter(samples.to_bins.gather(shares[samples.bins]))
        total = total.view(batch, height, width, channels).permute(0, 3, 1, 2)
    grad_input.detach().add_(total)


class _Bins:
    """The bins of all rois, in the order (roi, row, column). Pairs of numbers are (x, y)."""

    def __init__(
        self, name: str, maps: Tensor, rois: Tensor, rows: int, columns: int, scale: float, ratio: int, aligned: bool
    ) -> None:
        refuse_onnx_export("roi_align", "its samples depend on the boxes' values. torchvision's roi_align does export")
        expect_floats(name, maps, 4, "[N, C, H, W]")
        expect_boxes(5, rois=rois)
        expect_beside("rois", rois, name, maps)
        rows, columns = as_int("aligned_height", rows, 1), as_int("aligned_width", columns, 1)
        self.shape, self.count = (len(rois), rows, columns), len(rois) * rows * columns
        self.dtype = torch.promote_types(maps.dtype, torch.float32)
        self._maps_shape = maps.shape

        rois = rois.detach().to(self.dtype)
        boxes = rois[:, 1:] * as_float("spatial_scale", scale) - (0.5 if aligned else 0)
        sides = boxes[:, 2:] - boxes[:, :2]
        sides = sides if aligned else sides.clamp(min=1)
        # A GPU divides by a plain number through its reciprocal, which can round a whole side up to one more sample.
        self._starts, self._sides = boxes[:, :2], sides / sides.new_tensor([columns, rows])
        ratio = as_int("sampling_ratio", ratio)
        grids = torch.full_like(sides, ratio) if ratio > 0 else self._sides.ceil().clamp(min=0)
        is_valid = boxes.isfinite().all(1) & (rois[:, 0] >= 0) & (rois[:, 0] < len(maps))
        is_valid &= area(grids.clamp(min=1)) <= _MOST_SAMPLES_OF_A_BIN
        if not is_valid.all():
            raise ValueError(
                f"each of rois must be an image below {len(maps)} and a finite box with at most "
                f"{_MOST_SAMPLES_OF_A_BIN} samples in a bin, got {rois[~is_valid][0].tolist()}"
            )
        self.images, self._grids = rois[:, 0].long(), grids.long()
        self.sizes = area(self._grids).repeat_interleave(rows * columns)

    def samples(self) -> Iterator[_Samples]:
        batch, channels, height, width = self._maps_shape
        _, rows, columns = self.shape
        firsts = self.sizes.cumsum(0) - self.sizes
        runs = _quotient(firsts, max(_VALUES_AT_ONCE // (channels + _VALUES_TO_LOCATE), 1))
        start = 0
        for length in runs.unique_consecutive(return_counts=True)[1].tolist():
            run = slice(start, start + length)
            within_run = torch.repeat_interleave(self.sizes[run])
            bins = within_run + start
            roi = _quotient(bins, rows * columns)
            sample = torch.arange(len(bins), device=bins.device) + firsts[start] - firsts[bins]
            grid, sides = self._grids[roi], self._sides[roi]
            cell = torch.stack([bins % columns, _quotient(bins, columns) % rows], 1)
            step = torch.stack([sample % grid[:, 0], _quotient(sample, grid[:, 0])], 1).to(self.dtype)
            x, y = (self._starts[roi] + cell * sides + (step + 0.5) * sides / grid).unbind(1)
            to_pixels = _bilinear_links(self.images[roi], y, x, batch, height, width)
            yield _Samples(run, y, x, to_pixels, RowLinks.of_index(within_run, length))
            start += length


def _bilinear_links(plane: Tensor, y: Tensor, x: Tensor, planes: int, height: int, width: int) -> RowLinks:
    """A sample more than a pixel outside its plane has no links, and so is 0."""
    pixels, shares = clamped_corners(y, x, height, width)
    is_near = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
    targets = (pixels + plane[..., None] * (height * width)).masked_fill(~is_near[..., None], -1)
    return RowLinks(targets.int().reshape(-1, 4), planes * height * width, shares.reshape(-1, 4))


def _quotient(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return torch.div(dividend, divisor, rounding_mode="floor")

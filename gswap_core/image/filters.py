"""Blurring, resizing, sampling and inpainting of [H, W, C] images.

Images are tensors unless a `backend` takes NumPy arrays. Training amplifies rounding differences, so changing the
backend of a call that feeds tracking or training changes the avatar.
"""

from __future__ import annotations

from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv1d, conv2d, grid_sample, interpolate

from gswap_core.image import kernels_cpu
from gswap_core.utils.tensors import get_constant_tensor

# A wide blur runs on a downsampled grid, on which sigma must still span at least this many cells.
_MIN_CELLS_PER_SIGMA = 6
# The confidence at which inpainting gives equal weight to a blur and to the next wider blur.
_INPAINT_EPSILON = 0.03


def apply_gaussian_blur[Pixels: Any](
    image: Pixels, sigma: float, backend: Literal["torch", "numba", "opencv"] = "torch"
) -> Pixels:
    """Blur `image` with a Gaussian of `sigma` pixels. The backends differ in speed and in border handling.

    - "torch" truncates the kernel at 3 * `sigma` and renormalizes it at the borders. It is differentiable and runs on
      any device, and from a `sigma` of 12 it blurs a downsampled image.
    - "numba" applies the same kernel at full resolution. It renormalizes in place, which is about four times faster
      for a small `sigma` and rounds differently.
    - "opencv" truncates at 4 * `sigma` and reflects the borders, and from a `sigma` of 6 it blurs at quarter
      resolution. Occlusion detection's thresholds are tuned for it.

    The last two take a float32 array or CPU tensor of shape [H, W] or [H, W, C], and return the same type.
    """
    blur_function: Any = {"torch": _blur_with_torch, "numba": _blur_with_numba, "opencv": _blur_with_opencv}[backend]
    if backend != "torch" and isinstance(image, Tensor):
        return cast(Pixels, torch.from_numpy(blur_function(image.numpy(), sigma)))
    return blur_function(image, sigma)


def _blur_with_numba(image: np.ndarray, sigma: float) -> np.ndarray:
    channels = np.ascontiguousarray(image).reshape(*image.shape[:2], -1)
    return kernels_cpu.convolve_gaussian(channels, float(sigma)).reshape(image.shape)


def _blur_with_opencv(image: np.ndarray, sigma: float) -> np.ndarray:
    # OpenCV is imported on use, because the identity encoders import this module and do not need it.
    import cv2

    if sigma < 6:
        return cv2.GaussianBlur(image, (0, 0), sigma).reshape(image.shape)
    downscaled = cv2.resize(image, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    return cv2.resize(cv2.GaussianBlur(downscaled, (0, 0), sigma / 4), image.shape[1::-1]).reshape(image.shape)


def _blur_with_torch(image: Tensor, sigma: float) -> Tensor:
    height, width, _ = image.shape
    cell_size = int(min(sigma / _MIN_CELLS_PER_SIGMA, min(height, width) / 16))
    if cell_size < 2:
        return blur_with_kernel(image, _make_gaussian_kernel(image, sigma, 3 * sigma))

    # The last cell of each axis may extend past the image, so its relative size can be below 1.
    cell_heights, cell_widths = (
        (length - torch.arange(0, length, cell_size, device=image.device).to(image)).clamp(max=cell_size) / cell_size
        for length in (height, width)
    )
    cell_sums = avg_pool2d(image.permute(2, 0, 1)[None], cell_size, ceil_mode=True, divisor_override=cell_size**2)[0]
    cell_sums = cell_sums.permute(1, 2, 0)
    kernel = _make_gaussian_kernel(cell_sums, sigma / cell_size, 3 * sigma / cell_size - 1.5)
    coarse = _compute_weighted_mean(cell_sums, cell_heights, cell_widths, kernel)
    return resize_image(coarse, len(cell_heights) * cell_size, len(cell_widths) * cell_size)[:height, :width]


def blur_with_kernel(image: Tensor, kernel: Tensor) -> Tensor:
    """Blur `image` along both axes with the symmetric `kernel` [2 R + 1], renormalized at the borders.

    `kernel` need not sum to 1.
    """
    return _compute_weighted_mean(image, image.new_ones(image.shape[0]), image.new_ones(image.shape[1]), kernel)


def _make_gaussian_kernel(image: Tensor, sigma: float, max_radius: float) -> Tensor:
    radius = min(int(max_radius), max(image.shape[:2]))
    offsets = torch.arange(-radius, radius + 1, device=image.device).to(image)
    return torch.exp(-0.5 * (offsets / max(sigma, 1e-6)).square())


def _compute_weighted_mean(cell_sums: Tensor, cell_heights: Tensor, cell_widths: Tensor, kernel: Tensor) -> Tensor:
    """Return the `kernel`-weighted local means of `cell_sums` [H, W, C], normalized by the cell sizes on each axis."""
    y_weights, x_weights = (
        conv1d(cell_sizes[None], kernel[None, None], padding=len(kernel) // 2)[0]
        for cell_sizes in (cell_heights, cell_widths)
    )
    convolve_image = _SeparableConvolution.apply if cell_sums.is_cpu else _convolve_with_torch
    return convolve_image(kernel, cell_sums) / (y_weights[:, None] * x_weights)[..., None]


def _convolve_with_torch(kernel: Tensor, image: Tensor) -> Tensor:
    planes = conv2d(image.permute(2, 0, 1)[:, None], kernel.view(1, 1, 1, -1), padding="same")
    return conv2d(planes, kernel.view(1, 1, -1, 1), padding="same")[:, 0].permute(1, 2, 0)


class _SeparableConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Tensor, image: Tensor) -> Tensor:
        context.kernel = kernel
        return torch.from_numpy(kernels_cpu.convolve_separable(kernel.numpy(), _to_contiguous_array(image)))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        # Convolution with a symmetric kernel is self-adjoint, so the backward pass is the same convolution.
        return None, _SeparableConvolution.apply(context.kernel, gradient)


def resize_image(image: Tensor, height: int, width: int) -> Tensor:
    """Resize `image` to `height` x `width` bilinearly, with anti-aliasing if the height decreases."""
    return _resize_bilinear(image, height, width, antialias=height < len(image))


def _resize_bilinear(image: Tensor, height: int, width: int, antialias: bool = False) -> Tensor:
    if image.is_cpu and not (image.requires_grad or antialias):
        return torch.from_numpy(kernels_cpu.resize_bilinear(_to_contiguous_array(image), height, width))
    planes = image.permute(2, 0, 1)[None]
    return interpolate(planes, (height, width), mode="bilinear", antialias=antialias)[0].permute(1, 2, 0)


def _to_contiguous_array(image: Tensor) -> np.ndarray:
    return image.detach().contiguous().numpy()


def make_pixel_grid(height: int, width: int) -> Tensor:
    """Return the (x, y) coordinates of all pixel centers, shape [`height`, `width`, 2]."""
    return torch.stack(torch.meshgrid(torch.arange(width) + 0.5, torch.arange(height) + 0.5, indexing="xy"), -1)


def sample_image[Pixels: Any](
    image: Pixels, pixels: Pixels, mode: str = "bilinear", backend: Literal["torch", "numba", "opencv"] = "torch"
) -> Pixels:
    """Sample `image` at the coordinates `pixels` [..., 2 or more] with edge clamping, and return shape [..., C].

    The center of the first pixel is (0.5, 0.5). The "torch" backend is differentiable and runs on any device. The
    other two take arrays, with `pixels` of shape [h, w, 2], and support only the bilinear `mode`. "numba" is for views
    of planar arrays, and "opencv" for interleaved ones. All three round differently.
    """
    assert backend == "torch" or mode == "bilinear", f"the {backend} backend does not support mode={mode!r}"
    if backend == "numba":
        return kernels_cpu.sample_planes(image.transpose(2, 0, 1), pixels.transpose(2, 0, 1)).transpose(1, 2, 0)
    if backend == "opencv":
        import cv2

        x, y = cv2.split(pixels - 0.5)
        return cast(Pixels, cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE))
    grid = pixels[..., :2] / get_constant_tensor((image.shape[1], image.shape[0]), pixels.device) * 2 - 1
    planes = image.permute(2, 0, 1)[None]
    values = grid_sample(planes, grid.reshape(1, 1, -1, 2), mode, padding_mode="border", align_corners=False)
    return cast(Pixels, values[0, :, 0].T.reshape(*pixels.shape[:-1], -1))


def inpaint_normalized(
    values: Tensor, confidence: Tensor, sigma: float, backend: Literal["torch", "numba"] = "torch"
) -> Tensor:
    """Inpaint `values` [H, W, C] by multi-scale normalized convolution, weighted by `confidence` [H, W, 1].

    The result is `values` blurred by `sigma` where `confidence` is high, and by progressively wider blurs where it is
    low. `backend` is that of `apply_gaussian_blur`.
    """
    return _inpaint_multiscale(torch.cat([values * confidence, confidence], 2), sigma, backend)


def _inpaint_multiscale(weighted_values: Tensor, sigma: float, backend: Literal["torch", "numba"]) -> Tensor:
    height, width, _ = weighted_values.shape
    if sigma > 2.5 and min(height, width) > 8:
        downsampled = _resize_bilinear(weighted_values, height // 2, width // 2)
        return _resize_bilinear(_inpaint_multiscale(downsampled, sigma / 2, backend), height, width)
    if sigma > max(height, width) / 3:
        total = _sum_pixels(weighted_values, backend)
        return (total[:-1] / total[-1].clamp(min=1e-12)).expand(height, width, -1)
    blurred = apply_gaussian_blur(weighted_values, sigma, backend)
    coarse_values = _inpaint_multiscale(weighted_values, 2 * sigma, backend)
    # `add` with `alpha` is a fused multiply-add. Each backend keeps its rounding, which identity transfer amplifies.
    if backend == "torch":
        numerator = blurred[..., :-1].add(coarse_values, alpha=_INPAINT_EPSILON)
    else:
        numerator = blurred[..., :-1] + _INPAINT_EPSILON * coarse_values
    return numerator / (blurred[..., -1:] + _INPAINT_EPSILON)


def _sum_pixels(image: Tensor, backend: Literal["torch", "numba"]) -> Tensor:
    """Return the sum of each channel of `image`, in torch's summation order or in numpy's pairwise order."""
    if backend == "torch":
        return image.sum((0, 1))
    return torch.from_numpy(_to_contiguous_array(image.permute(2, 0, 1)).sum((1, 2)))

"""Constants shared by the kernels and their PyTorch reference implementations."""

import math

# Rasterization constants, as in gsplat 1.5.3. `EPS2D` is added to the 2D covariance's diagonal, in square pixels.
EPS2D = 0.3
NEAR_PLANE = 0.01
MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4
# The perspective Jacobian is evaluated at most this fraction of the image size outside the image.
JACOBIAN_MARGIN = 0.15
MAX_CHANNEL_COUNT = 8

# Binding constants. `SH_C0` and `SH_C1` normalize the spherical harmonics of degrees 0 and 1.
SH_C0 = 0.5 / math.sqrt(math.pi)
SH_C1 = math.sqrt(3) * SH_C0
# A triangle is degenerate if the sine of its first angle is below this value: float32 cannot resolve its normal.
MIN_SINE = 1e-5

# Weights and parameters of the photometric loss and the binding penalty.
SSIM_WEIGHT = 0.2
SSIM_RADIUS = 5
_GAUSSIAN_TAPS = [math.exp(-(offset**2) / (2 * 1.5**2)) for offset in range(-SSIM_RADIUS, SSIM_RADIUS + 1)]
SSIM_WINDOW = tuple(tap / sum(_GAUSSIAN_TAPS) for tap in _GAUSSIAN_TAPS)
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2
POSITION_WEIGHT = 0.01
SCALE_WEIGHT = 1.0
SCALE_LIMIT = 0.6

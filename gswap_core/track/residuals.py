"""Landmark and photometric residuals of the head fit, in units of standard deviations."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.geometry.surface import SurfacePoints, compute_area_vectors, compute_vertex_normals
from gswap_core.head.model import JAW, HeadModel
from gswap_core.head.regions import compute_face_regions
from gswap_core.image.color import LUMINANCE_WEIGHTS
from gswap_core.image.filters import apply_gaussian_blur, sample_image
from gswap_core.image.ramps import smoothstep
from gswap_core.track.gauss_newton import FRAME_BATCH_SIZE, Residuals
from gswap_core.track.jacobians import PointRig, parameters_to_performance
from gswap_core.track.roll import apply_camera_roll, remove_roll, rolls_to_matrices
from gswap_core.track.tracks import HeadCrops

# Landmark standard deviation in meters. It exceeds the detector's noise, since the errors of neighboring landmarks are
# correlated.
LANDMARK_STD = 0.002
DEPTH_WEIGHT = 0.25
# Upper and lower landmark indices at the centers of the right eyelids, the left eyelids and the lips.
_UPPER_LANDMARKS = [160, 159, 158, 387, 386, 385, 82, 13, 312]
_LOWER_LANDMARKS = [144, 145, 153, 373, 374, 380, 87, 14, 317]
_EYELID_GAPS, _LIP_GAPS = (slice(0, 3), slice(3, 6)), slice(6, 9)
_GAP_STD, _GAP_STD_PX, _CLOSED_EYELID_GAP = 0.00015, 0.1, 0.0016
_CLOSED_JAW_STD = 0.005
PHOTOMETRIC_POINT_COUNT = 2000
# Photometric standard deviation, in units of natural log luminance.
PHOTOMETRIC_STD = 0.05
_VISIBILITY_SIZE = 192
_STENCIL_OFFSETS = torch.tensor([[0.0, 0.0], [1, 0], [-1, 0], [0, 1], [0, -1]])


def _compute_projection_jacobian(camera: Cameras, projected: Tensor) -> Tensor:
    """Return the Jacobian [..., 2, 3] of the pixel position with respect to the world position."""
    rotation = camera.camera_from_world[:3, :3]
    centered_pixels = projected[..., :2] - camera.principal_point.float()
    return (camera.focal_px * rotation[:2] - centered_pixels[..., None] * rotation[2]) / projected[..., 2:, None]


def _is_inside_image(camera: Cameras, pixels: Tensor) -> Tensor:
    return ((pixels[..., :2] > 0) & (pixels[..., :2] < torch.tensor([camera.width, camera.height]))).all(-1)


def _apply_cauchy_weights(residuals: Residuals, weights: Tensor, scale: float) -> Residuals:
    """Return `residuals` multiplied by `weights` and by Cauchy weights, which attenuate errors above `scale`."""
    values, jacobian_parameters, jacobian_rest = residuals
    weights = weights * (1 + values.square().sum(-1, keepdim=True) / scale**2).rsqrt()
    return Residuals(values * weights, jacobian_parameters * weights[..., None], jacobian_rest * weights[..., None])


class LandmarkTerm:
    """Residuals of the 478 landmarks, followed by those of the eyelid and lip gaps, which have a much higher weight."""

    def __init__(self, head: HeadModel, camera: Cameras, observed: Tensor, rolls: Tensor | None = None) -> None:
        """Initialize the term from the landmarks `observed` [T, 478, 3], in pixels of `camera`.

        The camera `rolls` [T] are removed from the landmarks.
        """
        self.rig = PointRig(head, head.landmarks)
        self.camera = camera
        self.observed = observed if rolls is None else remove_roll(observed, camera, rolls)
        self._is_outside_image = ~_is_inside_image(camera, observed)
        self._normals = self.rig.interpolate_attribute(compute_vertex_normals(head.template, head.faces))
        self._closed_lip_gaps = self.interpolate_attribute(head.template)[landmarks.COUNT :, 1][_LIP_GAPS]
        # The detector is accurate on edges, and unreliable on textureless skin and in depth.
        self._weights = torch.full((landmarks.COUNT, 3), 0.7)
        self._weights[landmarks.OUTER_LIPS + landmarks.LEFT_BROW + landmarks.RIGHT_BROW + landmarks.OVAL] = 1.5
        self._weights[landmarks.INNER_LIPS + landmarks.EYES + landmarks.IRISES] = 3.0
        self._weights[:, 2] = DEPTH_WEIGHT

    def interpolate_attribute(self, vertex_values: Tensor) -> Tensor:
        """Return `vertex_values` [V, ...] interpolated at each landmark, followed by the difference across each gap."""
        landmark_values = self.rig.interpolate_attribute(vertex_values)
        return torch.cat([landmark_values, landmark_values[_UPPER_LANDMARKS] - landmark_values[_LOWER_LANDMARKS]])

    def compute_residuals(self, neutral_vertices: Tensor, parameters: Tensor, frame_indices: Tensor) -> Residuals:
        posed = self.rig.pose_points(neutral_vertices, parameters)
        observed, projected = self.observed[frame_indices], self.camera.project_points(posed.positions)
        meters_per_pixel = projected[..., 2:].mean(1, keepdim=True) / self.camera.focal_px
        error_xy = (projected[..., :2] - observed[..., :2]) * meters_per_pixel
        jacobian_xy = _compute_projection_jacobian(self.camera, projected) * meters_per_pixel[..., None]

        # The detector's depth is relative, and is measured along the view direction to the face.
        view_direction = normalize(posed.positions.mean(1, keepdim=True) - self.camera.position, dim=2)
        depth_bias = self.rig.head.landmark_depth_bias[:, None]
        depth_error = (posed.positions * view_direction).sum(2, keepdim=True) + depth_bias
        depth_error = depth_error - observed[..., 2:] * meters_per_pixel
        values = torch.cat([error_xy, depth_error - depth_error.mean(1, keepdim=True)], 2) / LANDMARK_STD
        jacobian_position = (
            torch.cat([jacobian_xy, view_direction[:, :, None].expand(-1, landmarks.COUNT, 1, 3)], 2) / LANDMARK_STD
        )
        point_residuals = Residuals(values, *self.rig.apply_chain_rule(posed, jacobian_position))

        view_cosine = -((posed.jacobian_rest @ self._normals[..., None])[..., 0] * view_direction).sum(2, keepdim=True)
        visibility = 0.25 + 0.75 * smoothstep(view_cosine, -0.25, 0.05)
        visibility[:, landmarks.INNER_LIPS + landmarks.EYES] = 1
        visibility[self._is_outside_image[frame_indices]] = 0.15
        gap_residuals = self._compute_gap_residuals(
            point_residuals, observed * meters_per_pixel, meters_per_pixel, parameters[:, 3 * JAW]
        )
        weighted_residuals = (
            _apply_cauchy_weights(point_residuals, self._weights * visibility, scale=3),
            _apply_cauchy_weights(gap_residuals, visibility[:, _UPPER_LANDMARKS], scale=30),
        )
        return Residuals(*(torch.cat(parts, 1) for parts in zip(*weighted_residuals, strict=True)))

    def _compute_gap_residuals(
        self, point_residuals: Residuals, observed: Tensor, meters_per_pixel: Tensor, jaw_angle: Tensor
    ) -> Residuals:
        """Return the residuals of the eyelid and lip gaps, measured along the face's vertical axis.

        `observed` is in meters. Each gap's error is stored in the first of its three residual components.
        """
        up = pad(normalize((observed[:, landmarks.FOREHEAD] - observed[:, landmarks.CHIN])[:, :2], dim=1), (0, 1))
        observed_gaps = ((observed[:, _UPPER_LANDMARKS] - observed[:, _LOWER_LANDMARKS]) * up[:, None]).sum(2)
        # The detector reports a nonzero gap for closed eyelids. For closed lips it reports zero, whereas the head
        # model's landmarks have a nonzero gap.
        target_gaps = observed_gaps.relu()
        target_gaps[:, _LIP_GAPS] = target_gaps[:, _LIP_GAPS].hypot(self._closed_lip_gaps)
        for eyelid in _EYELID_GAPS:
            max_gap = target_gaps[:, eyelid].amax(1, keepdim=True).clamp(min=1e-6)
            closure = smoothstep(max_gap, 4 * _CLOSED_EYELID_GAP, _CLOSED_EYELID_GAP)
            target_gaps[:, eyelid] *= (1 - _CLOSED_EYELID_GAP * closure / max_gap).relu()

        gap_std = (_GAP_STD**2 + (_GAP_STD_PX * meters_per_pixel) ** 2).sqrt()
        gap_projection = (pad(up[:, None], (0, 0, 0, 2)) * LANDMARK_STD / gap_std)[:, None]
        point_values, point_jacobian, point_jacobian_rest = point_residuals
        value_differences = point_values[:, _UPPER_LANDMARKS] - point_values[:, _LOWER_LANDMARKS]
        values = (gap_projection @ value_differences[..., None])[..., 0]
        values[..., 0] += (observed_gaps - target_gaps) / gap_std[..., 0]
        jacobian_differences = point_jacobian[:, _UPPER_LANDMARKS] - point_jacobian[:, _LOWER_LANDMARKS]
        jacobian_parameters = gap_projection @ jacobian_differences

        # An open jaw with a raised lower lip is indistinguishable from a long chin, so an unused residual component
        # constrains the jaw angle to zero while the lips are closed.
        closure_weight = smoothstep(observed_gaps[:, _LIP_GAPS].mean(1), 0.002, 0.0007) / _CLOSED_JAW_STD
        values[:, -1, 1], jacobian_parameters[:, -1, 1, 3 * JAW] = closure_weight * jaw_angle, closure_weight
        return Residuals(values, jacobian_parameters, gap_projection @ point_jacobian_rest[:, _UPPER_LANDMARKS])


class PhotometricTerm:
    """Brightness constancy residuals of face points across frames, after low-frequency lighting is filtered out."""

    def __init__(self, head: HeadModel, camera: Cameras, head_crops: HeadCrops, rolls: Tensor) -> None:
        regions = compute_face_regions(head)
        sampling_density = (
            regions.skin * smoothstep(regions.face_sdf, -0.005, 0.005) * (1 + 3 * (1 - regions.featureless_skin))
        )
        # Exclude the eyes: eyelids fold and eyelashes rotate, which violates brightness constancy.
        sampling_density *= 1 - regions.eyes
        triangle_areas = compute_area_vectors(head.template, head.faces).norm(dim=1)
        triangle_weights = triangle_areas * sampling_density[head.faces].amin(1)
        generator = torch.Generator().manual_seed(0)
        triangles = torch.multinomial(triangle_weights, PHOTOMETRIC_POINT_COUNT, replacement=True, generator=generator)
        barycentric_weights = torch.empty(PHOTOMETRIC_POINT_COUNT, 3).exponential_(generator=generator)
        barycentric_weights /= barycentric_weights.sum(1, keepdim=True)
        self.rig = PointRig(head, SurfacePoints(triangles, barycentric_weights))
        self.camera = camera
        self.head_crops = head_crops
        self._rolls = rolls
        self._visibility = torch.zeros(len(head_crops), PHOTOMETRIC_POINT_COUNT)
        self._samples = torch.zeros(len(head_crops), PHOTOMETRIC_POINT_COUNT, 3)
        self._mean_intensity = torch.zeros(PHOTOMETRIC_POINT_COUNT)

    def update_visibility(self, neutral_vertices: Tensor, parameters: Tensor) -> None:
        """Compute the visibility weight of each point in each frame."""
        head = self.rig.head
        for frame_index in range(len(self.head_crops)):
            performance = parameters_to_performance(parameters[frame_index : frame_index + 1])
            vertices = head.pose_vertices(neutral_vertices, performance)[0]
            points = self.rig.interpolate_attribute(vertices)
            normals = self.rig.interpolate_attribute(compute_vertex_normals(vertices, head.faces))
            plate_camera = apply_camera_roll(self.camera, self._rolls[frame_index])
            camera = self.head_crops.get_crop_camera(plate_camera, frame_index, _VISIBILITY_SIZE)
            view_cosine = (normals * normalize(camera.position - points, dim=1)).sum(1)
            fragments = rasterize_mesh(vertices, head.faces, camera)
            visible = fragments.compute_visibility(camera.project_points(points), 0.006)
            visible &= _is_inside_image(plate_camera, plate_camera.project_points(points))
            self._visibility[frame_index] = visible * smoothstep(view_cosine, 0.2, 0.5)

    def sample_frames(self, neutral_vertices: Tensor, parameters: Tensor) -> None:
        """Sample every frame at the points posed by `parameters`, and average the samples over frames.

        `compute_residuals` is then valid only for the same `parameters`.
        """
        for frame_indices in torch.arange(len(parameters)).split(FRAME_BATCH_SIZE):
            positions = self.rig.pose_points(neutral_vertices, parameters[frame_indices]).positions
            for frame_index, points in zip(frame_indices.tolist(), positions, strict=True):
                self._samples[frame_index] = self._sample_frame(frame_index, points)
        total_visibility = self._visibility.sum(0).clamp(min=1e-6)
        self._mean_intensity = (self._samples[..., 0] * self._visibility).sum(0) / total_visibility

    def compute_residuals(self, neutral_vertices: Tensor, parameters: Tensor, frame_indices: Tensor) -> Residuals:
        posed, samples = self.rig.pose_points(neutral_vertices, parameters), self._samples[frame_indices]
        jacobian_pixel = samples[..., None, 1:] / PHOTOMETRIC_STD
        projected = self.camera.project_points(posed.positions)
        jacobian_position = jacobian_pixel @ _compute_projection_jacobian(self.camera, projected)
        values = (samples[..., :1] - self._mean_intensity[:, None]) / PHOTOMETRIC_STD
        return _apply_cauchy_weights(
            Residuals(values, *self.rig.apply_chain_rule(posed, jacobian_position)),
            self._visibility[frame_indices, :, None],
            scale=2,
        )

    def _sample_frame(self, frame_index: int, points: Tensor) -> Tensor:
        """Return the band-passed log luminance at `points` and its x and y gradient per plate pixel, shape [P, 3]."""
        # The face occupies only the central part of the crop.
        size, margin = self.head_crops.size, self.head_crops.size // 6
        central_crop = torch.tensor(self.head_crops.crops[frame_index, margin:-margin, margin:-margin]).float()
        luminance = (central_crop @ torch.tensor([*LUMINANCE_WEIGHTS, 0])).clamp(min=0)[..., None]
        log_luminance = (luminance + 0.1 * luminance.mean() + 1e-6).log()
        band_passed = apply_gaussian_blur(log_luminance, size / 320) - apply_gaussian_blur(log_luminance, size / 50)
        camera = self.head_crops.get_crop_camera(apply_camera_roll(self.camera, self._rolls[frame_index]), frame_index)
        stencil_offsets = _STENCIL_OFFSETS @ rolls_to_matrices(self._rolls[frame_index])[:2, :2].T
        pixels = camera.project_points(points)[:, None, :2] - margin + stencil_offsets
        center, right, left, below, above = sample_image(band_passed, pixels)[..., 0].unbind(1)
        gradient_scale = float(camera.focal_px / self.camera.focal_px) / 2
        return torch.stack([center, (right - left) * gradient_scale, (below - above) * gradient_scale], 1)

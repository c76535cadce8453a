"""Optimization of triangle-bound Gaussians by gradient descent (equations 2 to 5), on either rasterizer backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gswap_core.avatar.data import Gaussians
from gswap_core.avatar.dataset import TrainingView
from gswap_core.avatar.densification import DensificationConfig, densify_and_prune
from gswap_core.avatar.drawing import PosedMesh, transform_gaussians
from gswap_core.geometry.cameras import Cameras
from gswap_core.splat import binding_penalty, photometric_loss, rasterize_splats
from gswap_core.splat.constants import SSIM_WEIGHT
from gswap_core.utils.tensors import capture_cuda_graph, create_adam, step_optimizer, to_device
from gswap_core.utils.training_loop import NO_HOOKS, TrainingHooks, TrainingTask, iterate_steps

# The optimizer's parameter groups. `sh0` is the base color, and `shN` its view dependence. Checkpoints use this order.
PARAMETER_NAMES = ("means", "quats", "log_scales", "opacity_logits", "sh0", "shN")

ExtraLoss = Callable[[Tensor, Tensor], Tensor]
"""An additional loss term of a premultiplied render [S, S, 4] and its view index [1].

It runs inside `capture_cuda_graph`, and must satisfy that function's constraints.
"""


@dataclass(frozen=True)
class TrainingConfig:
    learning_rates: Mapping[str, float]
    """The initial Adam learning rate of each of `PARAMETER_NAMES`."""
    lr_decay_factors: Mapping[str, float]
    """The total factor by which each learning rate decays exponentially over the run. The default is 1."""
    densification: DensificationConfig
    position_limits: Tensor
    """The position regularization threshold of each triangle, in triangle sizes, shape [F] (equation 5)."""
    scale_limits: Tensor
    """The scale regularization threshold of each triangle, in triangle sizes, shape [F] (equation 4)."""
    random_backgrounds: bool
    """Whether each step uses a random background color instead of white."""
    ssim_start_fraction: float
    """The fraction of the steps that use only the L1 loss, before the SSIM term is enabled."""


def train_gaussians(
    gaussians: Gaussians,
    views: Sequence[TrainingView],
    config: TrainingConfig,
    task: TrainingTask,
    *,
    step_count: int,
    seed: int,
    device: torch.device,
    hooks: TrainingHooks = NO_HOOKS,
    extra_loss: ExtraLoss | None = None,
) -> Gaussians:
    """Optimize `gaussians` on `views` for `step_count` steps on `device`, and return the result on the CPU."""
    generator = torch.Generator().manual_seed(seed)
    batches = [
        to_device((view.mesh, view.camera, view.target, view.weights, torch.tensor([index])), device)
        for index, view in enumerate(views)
    ]
    state, config = _TrainingState(gaussians.to(device)), to_device(config, device)
    epoch_count = step_count // len(views) + 1
    view_order = torch.cat([torch.randperm(len(views), generator=generator) for _ in range(epoch_count)]).tolist()
    schedule, train_step = _build_schedule(config, step_count, generator).to(device), None

    steps = iterate_steps(task, step_count, hooks.checkpoint_store, state.optimizer, generator, state.get_extra_state)
    for step in steps:
        train_step = train_step or capture_cuda_graph(_make_train_step(state, config, extra_loss), device)
        ssim_weight = SSIM_WEIGHT * (step >= config.ssim_start_fraction * step_count)
        hooks.on_render(train_step(*batches[view_order[step]], schedule[step], ssim_weight))
        if config.densification.should_densify(step + 1, step_count):
            triangle_sizes = batches[view_order[step]][0].triangle_frames[state.triangles, 7]
            completed_fraction = (step + 1) / step_count
            state.replace_gaussians(
                *densify_and_prune(
                    state.get_gaussians().to(device),
                    triangle_sizes,
                    state.compute_mean_grad2d(),
                    config.densification,
                    completed_fraction,
                    generator,
                )
            )
            train_step = None
        if config.densification.should_reset_opacities(step + 1, step_count):
            state.reset_opacities()
    return state.get_gaussians().to("cpu")


def _build_schedule(config: TrainingConfig, step_count: int, generator: torch.Generator) -> Tensor:
    """Return each step's background color, followed by its learning rates in the order of `PARAMETER_NAMES`."""
    if config.random_backgrounds:
        backgrounds = torch.rand(step_count, 3, generator=generator).square()
    else:
        backgrounds = torch.ones(step_count, 3)
    initial_rates = torch.tensor([config.learning_rates[name] for name in PARAMETER_NAMES])
    decay_factors = torch.tensor([config.lr_decay_factors.get(name, 1.0) for name in PARAMETER_NAMES])
    completed_fractions = torch.arange(step_count)[:, None] / step_count
    return torch.cat([backgrounds, initial_rates * decay_factors**completed_fractions], 1)


def _make_train_step(
    state: _TrainingState, config: TrainingConfig, extra_loss: ExtraLoss | None
) -> Callable[..., Tensor]:
    """Return a function that runs one training step and returns its render.

    The function is valid until `state.replace_gaussians` is called.
    """
    limits = config.position_limits[state.triangles], config.scale_limits[state.triangles]

    def train_step(
        mesh: PosedMesh,
        camera: Cameras,
        target: Tensor,
        weights: Tensor,
        view_index: Tensor,
        step_schedule: Tensor,
        ssim_weight: float,
    ) -> Tensor:
        gaussians, background, learning_rates = state.get_gaussians(), step_schedule[:3], step_schedule[3:]
        means2d = gaussians.means.new_zeros(len(gaussians), 2, requires_grad=True)
        rendered = rasterize_splats(*transform_gaussians(gaussians, mesh, camera), camera, means2d)
        loss = photometric_loss(rendered, target, background, weights, ssim_weight)
        loss = loss + binding_penalty(gaussians.means, gaussians.log_scales, *limits)
        step_optimizer(state.optimizer, loss + extra_loss(rendered, view_index) if extra_loss else loss, learning_rates)
        assert means2d.grad is not None
        # 3DGS expresses the screen-space gradient with positions in units of half the image width.
        x, y = means2d.grad.square().T
        state.accumulate_grad2d((x + y).sqrt() * (camera.width / 2))
        return rendered.detach()

    return train_step


class _TrainingState:
    """The Gaussians as optimizer parameters, with gradient statistics. Their count changes during training."""

    def __init__(self, gaussians: Gaussians) -> None:
        self.optimizer = create_adam(self._initialize_parameters(gaussians), eps=1e-15)

    def _initialize_parameters(self, gaussians: Gaussians) -> list[Tensor]:
        tensors = vars(gaussians) | {"sh0": gaussians.sh[:, :1], "shN": gaussians.sh[:, 1:]}
        self.triangles = gaussians.triangles
        self._grad2d_sum, self._visible_count = torch.zeros(2, len(gaussians), device=gaussians.means.device)
        self._parameters = {name: tensors[name].clone().contiguous().requires_grad_() for name in PARAMETER_NAMES}
        return list(self._parameters.values())

    def get_gaussians(self) -> Gaussians:
        parameters = dict(self._parameters)
        sh = torch.cat([parameters.pop("sh0"), parameters.pop("shN")], 1)
        return Gaussians(triangles=self.triangles, sh=sh, **parameters)

    def get_extra_state(self) -> list[Tensor]:
        """Return the tensors outside the optimizer that persist between steps, for checkpointing."""
        return [self.triangles, self._grad2d_sum, self._visible_count]

    def accumulate_grad2d(self, grad2d: Tensor) -> None:
        self._grad2d_sum += grad2d
        self._visible_count += grad2d > 0

    def compute_mean_grad2d(self) -> Tensor:
        return self._grad2d_sum / self._visible_count.clamp(min=1)

    def replace_gaussians(self, gaussians: Gaussians, parent_indices: Tensor) -> None:
        """Replace the parameters with `gaussians`. Each inherits the Adam moments of its entry in `parent_indices`."""
        for group, parameter in zip(self.optimizer.param_groups, self._initialize_parameters(gaussians), strict=True):
            moments = self.optimizer.state.pop(group["params"].pop())
            group["params"].append(parameter)
            self.optimizer.state[parameter] = {
                key: value[parent_indices] if value.ndim else value for key, value in moments.items()
            }

    def reset_opacities(self) -> None:
        """Clamp every opacity to at most 0.01, as in 3DGS."""
        self._parameters["opacity_logits"].data.clamp_(max=-4.595)

"""Gauss-Newton steps for least-squares problems with per-frame parameters and one shape that all frames share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

FRAME_BATCH_SIZE = 16


class Residuals(NamedTuple):
    """R residuals for each of P points in T frames, with their Jacobians. Products are computed in their dtype."""

    values: Tensor
    """Residual values, shape [T, P, R]."""
    jacobian_parameters: Tensor
    """Jacobian with respect to the frame's parameters, shape [T, P, R, N]."""
    jacobian_rest: Tensor
    """Jacobian with respect to the point's rest position, shape [T, P, R, 3]."""


class Term(Protocol):
    """A term of the least-squares cost."""

    def compute_residuals(self, neutral_vertices: Tensor, parameters: Tensor, frame_indices: Tensor) -> Residuals: ...


class GaussNewtonSolver(ABC):
    """A solver whose subclass defines the prior. Parameters are float64 [T, N], in the layout of `track.jacobians`."""

    @abstractmethod
    def _add_regularization(self, parameters: Tensor, hessian: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the data terms' `hessian` [T, N, N] and `gradient` [T, N] with the prior at `parameters` added."""

    def update_frames_independently(
        self, terms: Sequence[Term], neutral_vertices: Tensor, parameters: Tensor, frame_indices: Tensor
    ) -> Tensor:
        """Return `parameters` after one Gauss-Newton step, with no coupling between frames."""
        hessian, gradient = self._accumulate_normal_equations(terms, neutral_vertices, parameters, frame_indices)
        return parameters - torch.linalg.solve(hessian, gradient)

    def _update_shape_and_frames(
        self,
        residuals: Residuals,
        shape_coefficients: Tensor,
        parameters: Tensor,
        *,
        basis: Tensor,
        shape_precision: Tensor,
        data_weight: float,
    ) -> tuple[Tensor, Tensor]:
        """Return `shape_coefficients` [S] and `parameters` after one joint Gauss-Newton step on `residuals`.

        `basis` [P, 3, S] maps the coefficients to rest positions. The frames' total cost is multiplied by
        `data_weight`, relative to a zero-mean Gaussian prior on the coefficients with `shape_precision` [S, S].
        """
        values, jacobian_parameters, jacobian_rest = residuals
        hessian, gradient = self._add_regularization(parameters, *_compute_normal_equations(residuals))

        # Summing over frames before applying the basis avoids forming the large shape Jacobian.
        flat_basis = basis.flatten(0, 1)
        point_hessians = torch.einsum("tprc,tprd->pcd", jacobian_rest, jacobian_rest)
        shape_hessian = (flat_basis.T @ (point_hessians @ basis).flatten(0, 1)).double()
        shape_gradient = (torch.einsum("tprc,tpr->pc", jacobian_rest, values).flatten() @ flat_basis).double()
        coupling = ((jacobian_parameters.mT @ jacobian_rest).transpose(1, 2).flatten(2) @ flat_basis).double()

        # Eliminate the per-frame parameters (Schur complement), solve for the shape, and back-substitute.
        frame_solutions = torch.linalg.solve(hessian, torch.cat([coupling, gradient[..., None]], 2))
        schur_correction = coupling.flatten(0, 1).T @ frame_solutions.flatten(0, 1)
        step = torch.linalg.solve(
            data_weight * (shape_hessian - schur_correction[:, :-1]) + shape_precision,
            data_weight * (shape_gradient - schur_correction[:, -1]) + shape_precision @ shape_coefficients,
        )
        return shape_coefficients - step, parameters - frame_solutions[..., -1] + frame_solutions[..., :-1] @ step

    def _accumulate_normal_equations(
        self, terms: Sequence[Term], neutral_vertices: Tensor, parameters: Tensor, frame_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each frame's regularized Hessian [T, N, N] and gradient [T, N], summed over `terms`."""
        hessian = parameters.new_zeros(*parameters.shape, parameters.shape[1])
        gradient = torch.zeros_like(parameters)
        for batch_indices in torch.arange(len(frame_indices)).split(FRAME_BATCH_SIZE):
            for term in terms:
                term_hessian, term_gradient = _compute_normal_equations(
                    term.compute_residuals(neutral_vertices, parameters[batch_indices], frame_indices[batch_indices])
                )
                hessian[batch_indices] += term_hessian
                gradient[batch_indices] += term_gradient
        return self._add_regularization(parameters, hessian, gradient)


def _compute_normal_equations(residuals: Residuals) -> tuple[Tensor, Tensor]:
    jacobian = residuals.jacobian_parameters.flatten(1, 2)
    gradient = (jacobian.mT @ residuals.values.flatten(1)[..., None])[..., 0]
    return (jacobian.mT @ jacobian).double(), gradient.double()

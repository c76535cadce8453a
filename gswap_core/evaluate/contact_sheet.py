"""A contact sheet of plate and result thumbnails, at evenly spaced and worst frames, with plots of the metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gswap_core.evaluate.metrics import Metric
from gswap_core.utils.frame_range import sample_indices

THUMBNAIL_SIZE = 240
_SAMPLED_FRAME_COUNT = 4
# Maps each plotted metric to its title and to the key of the plate's baseline metric, if it has one.
_PLOTTED_METRICS = {
    "identity": ("identity", "plate_identity"),
    "pose_degrees": ("pose error, degrees", None),
    "expression": ("expression error", None),
    "video_identity_distance": ("identity drift", "plate_video_identity_distance"),
}


def select_columns(frame_numbers: Sequence[int], metrics: Mapping[str, Metric]) -> list[tuple[int, str]]:
    """Return each column's frame number and label: evenly spaced frames, then each plotted metric's worst frame."""
    sampled_frames = [
        frame_numbers[frame_index] for frame_index in sample_indices(len(frame_numbers), _SAMPLED_FRAME_COUNT)
    ]
    worst_columns = [
        (frame_number, f"worst {title}")
        for name, (title, _) in _PLOTTED_METRICS.items()
        for frame_number in metrics[name].worst_frames[:1]
    ]
    return [(frame_number, "") for frame_number in sampled_frames] + worst_columns


def draw_contact_sheet(
    frame_numbers: Sequence[int],
    metrics: Mapping[str, Metric],
    source_image: np.ndarray,
    plate_images: Mapping[int, np.ndarray],
    result_images: Mapping[int, np.ndarray],
    caption: str,
) -> np.ndarray:
    """Render the contact sheet. The result and all input images are uint8 RGB.

    `plate_images` and `result_images` must contain the frame numbers that `select_columns` returns.
    """
    columns = select_columns(frame_numbers, metrics)
    figure = Figure((2.4 * max(len(columns) + 1, 6), 8.4), dpi=THUMBNAIL_SIZE / 2.4, layout="constrained")
    figure.suptitle(caption, parse_math=False)
    grid_spec = figure.add_gridspec(2, height_ratios=(2, 1))
    image_panel, plot_panel = figure.add_subfigure(grid_spec[0]), figure.add_subfigure(grid_spec[1])
    grid = image_panel.subplots(2, len(columns) + 1)
    for axes in grid.flat:
        axes.set_axis_off()
    grid[1, 0].imshow(source_image)
    grid[1, 0].set_title("source")
    for (plate_axes, result_axes), (frame_number, label) in zip(grid.T[1:], columns, strict=True):
        plate_axes.imshow(plate_images[frame_number])
        plate_axes.set_title(f"{frame_number}: {label}" if label else str(frame_number), fontsize=10)
        result_axes.imshow(result_images[frame_number])

    for axes, (name, (title, plate_name)) in zip(
        plot_panel.subplots(1, len(_PLOTTED_METRICS)), _PLOTTED_METRICS.items(), strict=True
    ):
        metric = metrics[name]
        values = np.array(metric.curve, float)
        if plate_name:
            axes.plot(frame_numbers, np.array(metrics[plate_name].curve, float), color="0.7", label="plate")
        axes.plot(frame_numbers, values, label="result")
        axes.plot(metric.worst_frames, values[np.searchsorted(frame_numbers, metric.worst_frames)], "ro", label="worst")
        axes.set(title=title if metric.mean is None else f"{title}: {metric.mean:.3g}", xlabel="frame")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(fontsize=8)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()

"""Speech encoding with wav2vec 2.0: timestamped letters and hidden features."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.animate.audio import SAMPLE_RATE, split_into_windows
from gswap_core.errors import UserError, format_install_hint
from gswap_core.messages import format_message

FEATURE_FRAME_RATE = 50
# Center of the first feature frame's 25 ms receptive field, in seconds.
_FIRST_FRAME_TIME = 0.0125
# Early layers encode acoustics and later layers encode phones. The final layers encode only letters.
_RELATIVE_LAYER_DEPTHS = (0, 1 / 6, 5 / 6)


@dataclass(frozen=True)
class SpeechFeatures:
    """The speech encoder's output for N feature frames, at `FEATURE_FRAME_RATE` frames per second."""

    letters: list[tuple[str, float]]
    """Uppercase letters and word-separating spaces, each with its time in seconds."""
    features: Tensor
    """Hidden states of the selected layers, shape [N, layers, D]."""
    loudness: Tensor
    """Signal level in decibels relative to full scale, shape [N]."""

    @property
    def letter_times(self) -> list[float]:
        return [time for letter, time in self.letters if letter != " "]

    @property
    def times(self) -> Tensor:
        return _FIRST_FRAME_TIME + torch.arange(len(self.loudness)) / FEATURE_FRAME_RATE


class SpeechEncoder:
    """A wav2vec 2.0 model with a character-level CTC head."""

    def __init__(self, model_name: str, offline: bool) -> None:
        """Load the character-level wav2vec 2.0 model `model_name`, a directory or a Hugging Face model ID."""
        try:
            import transformers
        except ImportError as error:
            raise UserError(f"speech animation requires the `speech` extra: {format_install_hint('speech')}") from error
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            # Load only safetensors weights, so that the file cannot execute code.
            self._network = transformers.Wav2Vec2ForCTC.from_pretrained(
                model_name, use_safetensors=True, local_files_only=offline
            ).eval()
            tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(model_name, local_files_only=offline)
            vocabulary = tokenizer.get_vocab()
        # transformers has no common exception type for a missing, unreachable or corrupt model.
        except Exception as error:
            if offline and not Path(model_name).exists():
                cause: str = format_message("no local copy; to download it, pass {model} {} while online", model_name)
            else:
                cause = str(error).split("\n")[0]
            raise UserError(format_message("{}: cannot be loaded as a speech model ({})", model_name, cause)) from error
        self._letters_by_token = {
            index: token.upper().replace("|", " ") for token, index in vocabulary.items() if len(token) == 1
        }

    def encode_audio(self, audio: np.ndarray) -> SpeechFeatures:
        """Return the letters, hidden features and loudness of mono `audio` at `SAMPLE_RATE`."""
        tokens, features = [], []
        windows = split_into_windows(audio, FEATURE_FRAME_RATE)
        for window, output_slice in progress.report_progress(windows, "Encoding speech"):
            samples = torch.from_numpy((window - window.mean()) / np.sqrt(window.var() + 1e-7))
            with torch.no_grad():
                output = self._network(samples[None], output_hidden_states=True)
            tokens += output.logits[0, output_slice].argmax(1).tolist()
            layers = [
                output.hidden_states[round(depth * (len(output.hidden_states) - 1))] for depth in _RELATIVE_LAYER_DEPTHS
            ]
            features.append(torch.stack([layer[0, output_slice] for layer in layers], 1).half())

        letters = []
        for token, token_group in groupby(enumerate(tokens), lambda pair: pair[1]):
            if token in self._letters_by_token:
                feature_index, _ = next(token_group)
                letters.append((self._letters_by_token[token], _FIRST_FRAME_TIME + feature_index / FEATURE_FRAME_RATE))
        return SpeechFeatures(letters, torch.cat(features), compute_loudness(audio))


def sample_at_times(values: Tensor, times: Tensor) -> Tensor:
    """Linearly interpolate per-feature-frame `values` [N, ...] at `times` [T]. Past the audio's end, return 0."""
    positions = ((times - _FIRST_FRAME_TIME) * FEATURE_FRAME_RATE).clamp(0, len(values))
    padded = torch.cat([values, torch.zeros_like(values[:1])])
    fraction = (positions % 1).float().reshape(-1, *[1] * (values.ndim - 1))
    return padded[positions.floor().long()].lerp(padded[positions.ceil().long()], fraction)


def compute_loudness(audio: np.ndarray) -> Tensor:
    """Return the level of each feature frame of `audio`, in decibels relative to full scale."""
    block_size = SAMPLE_RATE // FEATURE_FRAME_RATE
    blocks = np.pad(audio, (0, -len(audio) % block_size)).reshape(-1, block_size)
    return torch.from_numpy(10 * np.log10(blocks.var(1) + 1e-10))

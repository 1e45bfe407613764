"""From a sound file or samples to Whisper's log-mel frames."""

import io
import os
from importlib import import_module
from numbers import Real
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from enginecheck.engine.calls import Floats
from enginecheck.program.generation import Framing

Audio: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | ArrayLike

MOST_HOURS = 12
_BLOCK = 1 << 20  # the samples that are read at once
_FRAMES = 500  # and the frames that are transformed at once
_HIGHEST = 8000  # Hz
_RATES = 1000, 1_000_000  # Hz


def _extra(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise RuntimeError(f"sound files and resampling need {name}: pip install 'enginecheck[audio]'") from None


def samples(audio: Audio, rate: int, given_rate: float | None) -> Floats:
    """One channel at `rate`. An array is [samples] or [samples, channels], at `given_rate` or else at `rate`."""
    if isinstance(audio, str | os.PathLike | bytes) or hasattr(audio, "read"):
        if given_rate is not None:
            raise ValueError("sampling_rate is for an array of samples: a file has its own")
        sound, given_rate = _read(audio)
    else:
        sound, given_rate = _mono(np.asarray(audio)), rate if given_rate is None else given_rate
    _require_fit(len(sound), given_rate)
    if not len(sound):
        raise ValueError("the sound has no samples")
    if not np.isfinite(sound).all():
        raise ValueError("the sound has samples that are not finite")
    return sound if given_rate == rate else np.asarray(_extra("soxr").resample(sound, given_rate, rate))


def _require_fit(count: int, rate: Any) -> None:
    if not isinstance(rate, Real) or not _RATES[0] <= float(rate) <= _RATES[1]:
        raise ValueError(f"the sampling rate must be from {_RATES[0]:,} to {_RATES[1]:,} Hz, not {rate!r}")
    if (hours := count / float(rate) / 3600) > MOST_HOURS:
        raise ValueError(f"the sound lasts {hours:.1f} hours, and the limit is {MOST_HOURS}")


def _mono(array: Any) -> Floats:
    if array.ndim not in (1, 2) or array.dtype.kind != "f":
        found = f"{array.dtype} of {list(array.shape)}"
        raise ValueError(f"a sound is a file, or floats from -1 to 1 as [samples] or [samples, channels]; not {found}")
    if array.ndim == 2 and array.shape[1] > max(len(array), 8):
        raise ValueError(f"a sound is [samples, channels], and this array is {list(array.shape)}: transpose it")
    return np.asarray(array if array.ndim == 1 else array.mean(1), np.float32)


def _read(audio: Any) -> tuple[Floats, int]:
    soundfile, named = _extra("soundfile"), isinstance(audio, str | os.PathLike)
    try:
        with (
            open(audio, "rb") if named else io.BytesIO(audio if isinstance(audio, bytes) else audio.read()) as stream,
            soundfile.SoundFile(stream if stream.seekable() else io.BytesIO(stream.read())) as file,
        ):
            blocks, count = [np.empty(0, np.float32)], 0
            while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                blocks.append(block.mean(1))
                _require_fit(count := count + len(block), file.samplerate)
            return np.concatenate(blocks), file.samplerate
    except (OSError, soundfile.LibsndfileError) as error:
        why = error.strerror if isinstance(error, OSError) else f"{error.error_string} WAV, FLAC, MP3 and Ogg are read"
        raise ValueError(f"{os.fspath(audio) if named else 'the data'} cannot be read as sound: {why}") from None


def mel_filters(bins: int, fft: int, rate: int) -> Floats:
    """[frequencies, bins]: triangles of equal area, evenly spaced on Slaney's scale, which is linear up to 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_HIGHEST / 1000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    apart, widths = edges - np.linspace(0, rate // 2, fft // 2 + 1)[:, None], np.diff(edges)
    triangles = np.minimum(-apart[:, :-2] / widths[:-1], apart[:, 2:] / widths[1:]).clip(0)
    return np.asarray(triangles * 2 / (edges[2:] - edges[:-2]), np.float32)


def log_mel(sound: Floats, framing: Framing, frames: int, bins: int) -> Floats:
    """[frames or more, bins]. A sound that is shorter than one window is padded to that first."""
    rate, hop, fft, padding = framing
    sound = np.pad(sound, (0, max(frames * hop - len(sound), 0)), constant_values=padding)
    pieces = np.lib.stride_tricks.sliding_window_view(np.pad(sound, fft // 2, "reflect"), fft)[::hop][:-1]
    window, filters = np.hanning(fft + 1)[:-1].astype(np.float32), mel_filters(bins, fft, rate)
    out = np.empty((len(pieces), bins), np.float32)
    for first in range(0, len(pieces), _FRAMES):
        spectrum = np.fft.rfft(pieces[first : first + _FRAMES] * window)
        # Not a matrix product: BLAS's threads would go on spinning beside the backend's.
        power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
        for bin, (weights, heard) in enumerate(zip(filters.T, map(np.flatnonzero, filters.T), strict=True)):
            out[first : first + _FRAMES, bin] = (power[heard] * weights[heard, None]).sum(0)
    np.log10(out.clip(1e-10, out=out), out=out)
    out.clip(out.max() - 8, out=out)
    out += 4
    out /= 4
    return out

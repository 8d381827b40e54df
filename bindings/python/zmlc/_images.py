"""Images as callers give them."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _native
from ._errors import ArgumentError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ._model import PathLike

    Picture = PathLike | bytes | ArrayLike


def opened(picture: Picture) -> _native.Image:
    import numpy as np

    if isinstance(picture, str | os.PathLike):
        return _native.Image.open(picture)
    if isinstance(picture, bytes):
        return _native.Image.decode(picture)
    # Pillow's images come in many modes.
    pixels = np.asarray(picture.convert("RGB") if hasattr(picture, "convert") else picture)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        given = f"{pixels.dtype}{list(pixels.shape)}"
        raise ArgumentError(f"pixels must be uint8[height, width, 3], but are {given}")
    return _native.Image.from_rgb(pixels.shape[1], pixels.shape[0], pixels.tobytes())


def in_part(part: Mapping[str, Any]) -> _native.Image:
    """That of a message's part. A URL must hold its data, so that no message can name a file."""
    if part["type"] == "image":
        return opened(part["image"])
    url = part["image_url"]
    kind, _, data = (url if isinstance(url, str) else url["url"]).partition(";base64,")
    if not (kind.startswith("data:") and data):
        raise ArgumentError("an image's `url` must be `data:image/...;base64,...`")
    return _native.Image.decode(base64.b64decode(data))

"""Opens an image file."""

import os
from typing import IO

from PIL import Image, ImageOps

Picture = str | os.PathLike[str] | IO[bytes] | Image.Image

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")  # none that Pillow hands to another program


def opened(picture: Picture) -> Image.Image:
    """The picture, upright. Raises ValueError if it cannot be read."""
    try:
        if isinstance(picture, Image.Image):
            return picture
        with Image.open(picture, formats=_FORMATS) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image cannot be read: {error}") from error

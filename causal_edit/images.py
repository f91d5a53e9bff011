"""Opening images as a person would see them."""

import io

import numpy as np
from PIL import Image, ImageOps

from causal_edit.errors import CausalEditError, first_line
from causal_edit.files import PathLike, user_path

ImageLike = PathLike | Image.Image


def as_rgb(image: Image.Image) -> Image.Image:
    """Upright, in RGB, and with anything transparent on white, as on a page."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # converting would clip 16-bit grey to white
        pixels = np.asarray(image, dtype=np.float32)
        full = 65535 if image.mode.startswith("I;16") or pixels.max() > 255 else 1 if pixels.max() <= 1 else 255
        image = Image.fromarray((pixels.clip(0, full) * 255 / full).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def image_bytes(path: PathLike) -> bytes:
    try:
        return user_path(path).read_bytes()
    except (OSError, ValueError) as error:
        cause = "missing" if isinstance(error, FileNotFoundError) else first_line(error)
        raise CausalEditError(f"Cannot open the image {path} ({cause}).") from error


def open_image(image: ImageLike) -> Image.Image:
    if isinstance(image, Image.Image):
        return as_rgb(image)
    content = image_bytes(image)
    try:
        return as_rgb(Image.open(io.BytesIO(content)))
    except Exception as error:  # each decoder has exceptions of its own
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise CausalEditError(f"Cannot open the image {image} ({cause}).") from error

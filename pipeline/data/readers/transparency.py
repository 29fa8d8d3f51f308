"""Alpha compositing: choosing the background grey level on which transparent images stay visible."""

import numpy as np
from PIL import Image

WHITE_LEVEL = 255
_BACKGROUND_LEVELS = np.array([WHITE_LEVEL, 0, 128, 192, 64])  # in order of preference
_MIN_CONTRAST = 32  # grey levels
_IS_LOW_CONTRAST = np.abs(np.arange(256)[:, None] - _BACKGROUND_LEVELS) < _MIN_CONTRAST  # shape (256, backgrounds)


def extract_alpha(image: Image.Image) -> Image.Image | None:
    """Return the alpha channel of `image`, or None if every pixel is opaque."""
    if not image.has_transparency_data or image.mode[0] in "IF":  # 16-bit grey has at most a colour key
        return None
    alpha = image.convert("RGBA").getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def find_low_contrast_backgrounds(image: Image.Image, alpha: Image.Image) -> np.ndarray:
    """Return, per candidate background, whether most of `image`, weighted by `alpha`, has low contrast with it."""
    levels = np.asarray(image.convert("RGBA").convert("L"))
    histogram = np.bincount(levels.ravel(), np.asarray(alpha).ravel(), minlength=256)
    return histogram @ _IS_LOW_CONTRAST > histogram.sum() / 2


def choose_background(low_contrast_flags: list[np.ndarray]) -> int:
    """Return the grey level with the fewest `low_contrast_flags`, one `find_low_contrast_backgrounds` per image."""
    return int(_BACKGROUND_LEVELS[np.sum(low_contrast_flags, axis=0).argmin()])


def composite_image(image: Image.Image, background: int) -> Image.Image:
    """Return `image` as opaque RGBA, composited on the grey level `background` (0 to 255)."""
    return Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image.convert("RGBA"))


def composite_levels(levels: np.ndarray, alpha: Image.Image, background: int) -> np.ndarray:
    """Return the 16-bit `levels`, of shape (channels, height, width), composited on the 8-bit level `background`."""
    opacity = np.asarray(alpha, np.float32) / 255
    return levels * opacity + np.float32(257 * background) * (1 - opacity)


def is_invisible(image: Image.Image, alpha: Image.Image, background: int) -> bool:
    """Return whether `alpha` varies, but `image` composited on the grey level `background` is uniformly that level."""
    minimum, maximum = alpha.getextrema()
    return minimum != maximum and composite_image(image, background).getextrema()[:3] == ((background,) * 2,) * 3

"""Drawing the point tasks with NumPy alone."""

import numpy as np

Colour = tuple[int, int, int]

AGENT: Colour = (31, 119, 180)
GOAL: Colour = (44, 160, 44)
DANGER: Colour = (244, 170, 165)


class Canvas:
    """
    A white square picture of the plane, centred on the origin.

    :param extent: The distance from the centre to each side.
    :param size: The side in pixels.
    """

    def __init__(self, extent: float, size: int = 400):
        axis = np.linspace(-extent, extent, size)
        self.points = axis[None, :] - 1j * axis[:, None]
        self.pixels = np.full((size, size, 3), 255, dtype=np.uint8)

    def paint(self, mask: np.ndarray, colour: Colour) -> None:
        self.pixels[mask] = colour

    def disc(self, centre: complex, radius: float, colour: Colour) -> None:
        self.paint(np.abs(self.points - centre) <= radius, colour)

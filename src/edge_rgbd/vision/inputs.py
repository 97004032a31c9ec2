"""Name the network's two inputs, which are the colour image and the surface normals."""

from typing import Literal

Inputs = Literal["both", "color", "normals"]


def uses(inputs: Inputs) -> tuple[bool, bool]:
    """Return whether these `inputs` include colour, and whether they include normals."""
    return inputs != "normals", inputs != "color"

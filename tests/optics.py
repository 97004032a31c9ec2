"""Render exact depth images of a ball in front of a wall, through any lens.

The lens models are OpenCV's, so they are independent of the code under test. `k` is always (fx, fy, cx, cy), and `d`
holds the distortion coefficients.
"""

import cv2
import numpy as np

# The ball's centre in the colour camera's optical frame, its radius, and the wall's distance, all in metres.
BALL, RADIUS, WALL = np.array([0.42, 0.25, 1.0]), 0.06, 1.4
# Distortion as strong as that of an Azure Kinect's colour and depth lenses, a wide-angle webcam and a fisheye. The
# trailing space lets one model appear twice.
LENSES = {
    "rational_polynomial": (0.55, -2.7, 0.0007, -0.0003, 1.55, 0.43, -2.53, 1.48),
    "rational_polynomial ": (5.0, 3.2, 0.0001, -0.0001, 0.16, 5.33, 4.85, 0.87),
    "plumb_bob": (-0.2, 0.05, 0.002, -0.001, 0.0),
    "equidistant": (0.03, -0.01, 0.002, 0.0),
}


def make_intrinsic_matrix(k):
    return np.array([[k[0], 0, k[2]], [0, k[1], k[3]], [0, 0, 1.0]])


def project_points(points, k, d=(), model=""):
    """Project 3D points to pixels [N, 2] with OpenCV."""
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    coefficients = np.array(d or (0.0,) * 4, float)
    return project(np.reshape(points, (1, -1, 3)), np.zeros(3), np.zeros(3), make_intrinsic_matrix(k), coefficients)[
        0
    ].reshape(-1, 2)


def render_depth(k, size, d=(), model="", origin=(0, 0, 0), rotation=None):
    """Return the scene's depth in millimetres, as float32, for an image of `size` (width, height).

    `origin` and `rotation` place this camera in the colour camera's frame.
    """
    pixels = np.indices(size[::-1])[::-1].reshape(2, -1).T.astype(float)
    rays = np.c_[(pixels - k[2:]) / k[:2], np.ones(len(pixels))]
    for _ in range(25 if d else 0):
        rays[:, :2] += (pixels - project_points(rays, k, d, model)) / k[:2]
    rays, centre = rays if rotation is None else rays @ rotation.T, BALL - origin
    a, b = (rays * rays).sum(1), rays @ centre
    discriminant = b * b - a * (centre @ centre - RADIUS**2)
    depth = np.where(discriminant > 0, (b - np.sqrt(np.abs(discriminant))) / a, (WALL - origin[2]) / rays[:, 2])
    return (1000 * depth).reshape(size[::-1]).astype(np.float32)


def compute_ball_error_mm(position_m):
    """Return the distance from a measured position to the line of sight through the ball's centre.

    The centroid of the ball's visible side should lie on that line.
    """
    return 1000 * np.linalg.norm(np.cross(position_m, BALL)) / np.linalg.norm(BALL)

# Kinect v2, colour registered to the depth image (kinect2_bridge's sd topics).
# These are nominal values. A calibration of your own camera, in this form, is better.
camera_name: kinect_v2
image_width: 512
image_height: 424
camera_matrix:
  rows: 3
  cols: 3
  data: [365.0, 0.0, 255.5, 0.0, 365.0, 211.5, 0.0, 0.0, 1.0]

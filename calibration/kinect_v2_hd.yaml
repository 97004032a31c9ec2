# Kinect v2, depth registered to the full colour image (kinect2_bridge's hd topics).
# These are nominal values. A calibration of your own camera, in this form, is better.
camera_name: kinect_v2
image_width: 1920
image_height: 1080
camera_matrix:
  rows: 3
  cols: 3
  data: [1050.0, 0.0, 959.5, 0.0, 1050.0, 539.5, 0.0, 0.0, 1.0]

# Azure Kinect, depth registered to colour at 720p.
# These are nominal values. A calibration of your own camera, in this form, is better.
camera_name: azure_kinect
image_width: 1280
image_height: 720
camera_matrix:
  rows: 3
  cols: 3
  data: [610.0, 0.0, 639.5, 0.0, 610.0, 359.5, 0.0, 0.0, 1.0]

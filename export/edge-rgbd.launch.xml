<!--
  Start your camera's driver, and then:
    ros2 launch export/edge-rgbd.launch.xml model:=deploy/model.onnx target_frame:=base_link
  Give program:=VENV/bin/edge-rgbd if the command is not on the PATH.
  For a second camera, launch it again with the namespace of that camera's topics, such as namespace:=/left.
-->
<launch>
  <arg name="model" description="The model.onnx file, or the folder that holds it"/>
  <arg name="target_frame" default="base_link" description="The coordinate frame in which to give the detections"/>
  <arg name="backend" default="auto" description="tensorrt, cuda, openvino, onnxruntime or auto"/>
  <arg name="namespace" default="/" description="The absolute namespace of the node, and of the camera's topics"/>
  <arg name="use_sim_time" default="false" description="Whether to take the time from /clock"/>
  <arg name="program" default="edge-rgbd" description="The edge-rgbd command"/>

  <executable
    name="edge_rgbd"
    output="log"
    cmd="$(var program) run $(var model) --source ros --publish --target-frame $(var target_frame) --backend $(var backend) --ros-args -r __ns:=$(var namespace) -p use_sim_time:=$(var use_sim_time)"/>
</launch>

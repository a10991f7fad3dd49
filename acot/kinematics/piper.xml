<!-- The AgileX Piper's links, from the Denavit-Hartenberg table of its SDK for firmware S-V1.6-3 and later.
     The shapes enclose its gripper, with the 100 mm opening of the wider variant. -->
<mujoco model="piper">
  <compiler angle="degree" boundmass="1" boundinertia="1"/>
  <asset>
    <mesh name="finger" vertex="-0.028 0 0.059  0.028 0 0.059  -0.028 0.027 0.059  0.028 0.027 0.059
                                -0.028 0 0.076  0.028 0 0.076  -0.028 0.027 0.076  0.028 0.027 0.076
                                -0.011 0 0.136  0.011 0 0.136  -0.011 0.008 0.136  0.011 0.008 0.136"/>
  </asset>
  <worldbody>
    <body name="link1" pos="0 0 0.123">
      <joint name="joint1"/>
      <body name="link2" euler="-90 0 -172.22">
        <joint name="joint2"/>
        <body name="link3" pos="0.28503 0 0" euler="0 0 -102.78">
          <joint name="joint3"/>
          <body name="link4" pos="-0.02198 -0.25075 0" euler="90 0 0">
            <joint name="joint4"/>
            <body name="link5" euler="-90 0 0">
              <joint name="joint5"/>
              <body name="link6" pos="0 -0.091 0" euler="90 0 0">
                <joint name="joint6"/>
                <geom type="box" pos="-0.005 0 0.031" size="0.036 0.073 0.035"/>
                <site name="tool" pos="0 0 0.12"/>
                <body name="left_finger">
                  <joint type="slide" axis="0 1 0" range="0 0.05"/>
                  <geom type="mesh" mesh="finger"/>
                </body>
                <body name="right_finger" euler="0 0 180">
                  <joint type="slide" axis="0 1 0" range="0 0.05"/>
                  <geom type="mesh" mesh="finger"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
</mujoco>

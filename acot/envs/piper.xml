<!-- An AgileX Piper from primitive shapes, on a table. Links are those of acot/kinematics/piper.xml.
     Masses and servo gains are those of MuJoCo Menagerie's model, with a firmer grip. -->
<mujoco model="piper">
  <compiler angle="degree" autolimits="true"/>
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <size memory="2M"/>
  <default>
    <default class="arm">
      <!-- The arm collides with the table and the objects, but not with itself. -->
      <geom type="capsule" contype="1" conaffinity="0" rgba="0.82 0.83 0.85 1"/>
      <joint frictionloss="0.3" armature="0.005"/>
      <default class="dark">
        <geom rgba="0.2 0.2 0.22 1"/>
        <default class="finger">
          <geom type="box" size="0.011 0.004 0.035" mass="0.026" friction="1.5 0.02 0.002" condim="4" solref="0.01 1"/>
          <joint type="slide" range="0 0.035" frictionloss="0" damping="1"/>
        </default>
      </default>
    </default>
    <default class="object">
      <geom condim="6" friction="1 0.005 0.001" solref="0.01 1"/>
    </default>
  </default>
  <worldbody>
    <geom name="table" type="plane" pos="0.25 0 0" size="0.5 0.55 1" rgba="0.56 0.55 0.53 1"/>
    <camera name="front" pos="0.62 0 0.42" xyaxes="0 1 0 -0.75 0 0.66" fovy="48"/>
    <camera name="spectator" pos="0.76 -0.5 0.5" xyaxes="0.64 0.77 0 -0.3 0.25 0.92" fovy="44"/>
    <geom class="dark" type="cylinder" fromto="0 0 0 0 0 0.07" size="0.048"/>
    <body name="link1" childclass="arm" pos="0 0 0.123" gravcomp="1">
      <joint name="joint1" range="-150 150"/>
      <geom type="cylinder" fromto="0 0 -0.053 0 0 0.02" size="0.04" mass="0.1"/>
      <body name="link2" euler="-90 0 -172.22" gravcomp="1">
        <joint name="joint2" range="0 180"/>
        <geom fromto="0 0 0 0.28503 0 0" size="0.03" mass="0.29"/>
        <body name="link3" pos="0.28503 0 0" euler="0 0 -102.78" gravcomp="1">
          <joint name="joint3" range="-170 0"/>
          <geom class="dark" type="cylinder" fromto="0 0 -0.036 0 0 0.036" size="0.035" mass="0.09"/>
          <geom fromto="0 0 0 -0.02198 -0.19 0" size="0.026" mass="0.2"/>
          <body name="link4" pos="-0.02198 -0.25075 0" euler="90 0 0" gravcomp="1">
            <joint name="joint4" range="-100 100"/>
            <geom class="dark" fromto="0 0 -0.05 0 0 0" size="0.029" mass="0.13"/>
            <body name="link5" euler="-90 0 0" gravcomp="1">
              <joint name="joint5" range="-70 70"/>
              <geom fromto="0 0 0 0 -0.075 0" size="0.025" mass="0.14"/>
              <body name="link6" pos="0 -0.091 0" euler="90 0 0" gravcomp="1">
                <joint name="joint6" range="-120 120"/>
                <geom type="cylinder" fromto="0 0 0 0 0 0.045" size="0.028" mass="0.9"/>
                <geom class="dark" type="box" pos="0 0 0.055" size="0.016 0.046 0.01" mass="0.3"/>
                <camera name="wrist" pos="-0.06 0 0.055" xyaxes="0 -1 0 -0.87 0 0.5" fovy="85"/>
                <body name="left_finger" pos="0 0.004 0.1" gravcomp="1">
                  <joint name="left_finger" class="finger" axis="0 1 0"/>
                  <geom name="left_finger" class="finger"/>
                </body>
                <body name="right_finger" pos="0 -0.004 0.1" gravcomp="1">
                  <joint name="right_finger" class="finger" axis="0 -1 0"/>
                  <geom name="right_finger" class="finger"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
    <!-- objects -->
  </worldbody>
  <equality>
    <joint joint1="right_finger" joint2="left_finger" solref="0.01 1"/>
  </equality>
  <actuator>
    <position joint="joint1" kp="80" kv="5"/>
    <position joint="joint2" kp="80" kv="5"/>
    <position joint="joint3" kp="80" kv="5"/>
    <position joint="joint4" kp="40" kv="5"/>
    <position joint="joint5" kp="10" kv="1.5"/>
    <position joint="joint6" kp="10" kv="1.5"/>
    <position joint="left_finger" kp="400" kv="5" forcerange="-10 10"/>
  </actuator>
</mujoco>

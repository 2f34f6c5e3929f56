<!-- A SCARA arm, whose finger hangs just above a table. Only the finger and the table touch the cube. -->
<mujoco model="push">
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint axis="0 0 1" armature="0.02"/>
    <geom type="capsule" size="0.025" contype="0" conaffinity="0" rgba="0.85 0.55 0.2 1"/>
    <position kp="40" kv="4" forcerange="-8 8"/>
  </default>
  <worldbody>
    <geom name="table" type="plane" size="0 0 0.05" rgba="1 1 1 1" conaffinity="1"/>
    <geom name="pedestal" type="cylinder" size="0.05" fromto="0 0 0 0 0 0.15"/>
    <body name="upper_arm" pos="0 0 0.15">
      <joint name="shoulder" range="-2.6 1.2"/>
      <geom fromto="0 0 0 0.35 0 0" mass="0.8"/>
      <body name="forearm" pos="0.35 0 0">
        <joint name="elbow" range="0.3 2.8"/>
        <geom fromto="0 0 0 0.35 0 0" mass="0.5"/>
        <geom name="finger" size="0.02" fromto="0.35 0 0 0.35 0 -0.128" mass="0.1" conaffinity="1"/>
        <site name="finger" pos="0.35 0 -0.125" group="5"/>
      </body>
    </body>
    <body name="cube" pos="0.42 0 0.025">
      <freejoint/>
      <geom type="box" size="0.03 0.03 0.025" mass="0.15" contype="1" rgba="0.8 0.2 0.2 1"/>
    </body>
  </worldbody>
  <actuator>
    <position name="shoulder" joint="shoulder"/>
    <position name="elbow" joint="elbow"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="-1.25 2.5 0.42 0 0.025 1 0 0 0"/>
  </keyframe>
</mujoco>

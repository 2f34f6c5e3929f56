<!-- An 11 kg, twelve-joint robot made of primitives. Only its trunk and feet touch the ground. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <default>
    <joint axis="0 1 0" damping="0.2" armature="0.01"/>
    <geom type="capsule" contype="0" conaffinity="0" rgba="0.85 0.55 0.2 1"/>
    <motor ctrlrange="-25 25"/>
    <default class="roll"><joint axis="1 0 0" range="-0.8 0.8"/></default>
    <default class="pitch"><joint range="-1 2.5"/></default>
    <default class="knee"><joint range="-2.6 -0.5"/></default>
    <default class="thigh"><geom size="0.022" fromto="0 0 0 0 0 -0.2" mass="0.6"/></default>
    <default class="shin"><geom size="0.012" fromto="0 0 0 0 0 -0.2" mass="0.15"/></default>
    <default class="foot">
      <geom type="sphere" size="0.022" pos="0 0 -0.2" mass="0.05" contype="1" rgba="0.2 0.2 0.2 1"/>
    </default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 0.05" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.3">
      <freejoint/>
      <geom type="box" size="0.2 0.06 0.045" mass="5.4" contype="1"/>
      <body name="FL_hip" pos="0.18 0.06 0">
        <joint name="FL_roll" class="roll"/>
        <geom type="sphere" size="0.04" pos="0 0.03 0" mass="0.6"/>
        <body name="FL_thigh" pos="0 0.07 0">
          <joint name="FL_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="FL_shin" pos="0 0 -0.2">
            <joint name="FL_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="FL" class="foot"/>
          </body>
        </body>
      </body>
      <body name="FR_hip" pos="0.18 -0.06 0">
        <joint name="FR_roll" class="roll"/>
        <geom type="sphere" size="0.04" pos="0 -0.03 0" mass="0.6"/>
        <body name="FR_thigh" pos="0 -0.07 0">
          <joint name="FR_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="FR_shin" pos="0 0 -0.2">
            <joint name="FR_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="FR" class="foot"/>
          </body>
        </body>
      </body>
      <body name="RL_hip" pos="-0.18 0.06 0">
        <joint name="RL_roll" class="roll"/>
        <geom type="sphere" size="0.04" pos="0 0.03 0" mass="0.6"/>
        <body name="RL_thigh" pos="0 0.07 0">
          <joint name="RL_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="RL_shin" pos="0 0 -0.2">
            <joint name="RL_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="RL" class="foot"/>
          </body>
        </body>
      </body>
      <body name="RR_hip" pos="-0.18 -0.06 0">
        <joint name="RR_roll" class="roll"/>
        <geom type="sphere" size="0.04" pos="0 -0.03 0" mass="0.6"/>
        <body name="RR_thigh" pos="0 -0.07 0">
          <joint name="RR_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="RR_shin" pos="0 0 -0.2">
            <joint name="RR_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="RR" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="FL_roll" joint="FL_roll"/>
    <motor name="FL_pitch" joint="FL_pitch"/>
    <motor name="FL_knee" joint="FL_knee"/>
    <motor name="FR_roll" joint="FR_roll"/>
    <motor name="FR_pitch" joint="FR_pitch"/>
    <motor name="FR_knee" joint="FR_knee"/>
    <motor name="RL_roll" joint="RL_roll"/>
    <motor name="RL_pitch" joint="RL_pitch"/>
    <motor name="RL_knee" joint="RL_knee"/>
    <motor name="RR_roll" joint="RR_roll"/>
    <motor name="RR_pitch" joint="RR_pitch"/>
    <motor name="RR_knee" joint="RR_knee"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0 0.3 1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/>
  </keyframe>
</mujoco>

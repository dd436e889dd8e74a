<mujoco model="cart">
  <option timestep="0.01" integrator="implicitfast"/>
  <worldbody>
    <light pos="0 0 3"/>
    <geom name="floor" type="plane" size="50 2 0.1" friction="0.1"/>
    <body name="cart" pos="0 0 0.05">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <geom name="cart" type="box" size="0.2 0.1 0.05" mass="1" friction="0.1"/>
      <body name="pole" pos="0 0 0.05">
        <joint name="tilt" axis="0 1 0" damping="0.01"/>
        <geom type="capsule" fromto="0 0 0 0 0 0.8" size="0.02" mass="0.2" contype="0" conaffinity="0"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="x" gear="15" ctrlrange="-1 1"/>
  </actuator>
</mujoco>

<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <body>
      <joint name="rail" type="slide" axis="1 0 0"/>
      <geom size="0.1" mass="2"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="rail" ctrlrange="-4 4"/>
  </actuator>
</mujoco>

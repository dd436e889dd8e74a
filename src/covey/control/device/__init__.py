"""The device backend, which plays episodes of a `JaxEnv` in compiled programs."""

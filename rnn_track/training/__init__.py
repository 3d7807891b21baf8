"""Network training: online in the closed loop, or offline from a recorded trajectory."""

# Quanser's helicopter: pitch and yaw in radians, motors limited to ±24 V and ±15 V.
_target_: rnn_track.systems.Helicopter
payload: 0.3 # kg; unknown to the controller
mass: 1.3872
length: 0.1857
inertia: [0.0384, 0.0432]
friction: [0.8, 0.318]
thrust: [[0.2041, 0.0068], [0.0219, 0.0720]]
history: [-0.7, 0.0, 0.0, 0.0]

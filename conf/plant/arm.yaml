# A planar arm with two links, driven by joint torques.
_target_: rnn_track.systems.Arm
inertia: [3.473, 0.196, 0.242]
friction: [5.3, 1.1]
history: [0.0, 0.0, 0.0, 0.0]

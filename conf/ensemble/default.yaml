# Many runs from one compilation. Any number elsewhere may be a grid or a distribution, as in
# 'law.gain={geomspace:[1,1000,16]}'. See docs/ensembles.md.
size: 1 # copies at each point of the grids; each draws its own history, noise path and distributions
spread: 0.1 # standard deviation of the plant's history, as a fraction of each entry (or of 1, if it is 0)
blow_up: 1000.0 # a member has diverged once |e| is this many times its scale. See docs/margins.md
threads: null # one for each core

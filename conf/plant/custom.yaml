# Your own class: plant._target_=my_plant.py:Tank. Pass its arguments as +plant.NAME=VALUE.
_target_: ???
history: null # null uses the class's history

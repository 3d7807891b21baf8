# The network adapts during control, by the adaptation law `law`.
mode: online

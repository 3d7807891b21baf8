# No disturbance.
{}

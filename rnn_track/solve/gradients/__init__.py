"""What a correct gradient needs beyond the adjoint of the solution's own steps."""

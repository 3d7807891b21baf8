"""The default controller against PI and tuned baselines, under hardware imperfections."""

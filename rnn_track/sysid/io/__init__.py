"""Reading logs: from text, workbook, MATLAB and NumPy files to uniformly sampled records."""

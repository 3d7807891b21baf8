"""A log of 12 rows in several text dialects, which the reader tests modify."""

import numpy as np

T = 0.5 * np.arange(12)


U = np.array([0, 0, 1500.5, 1500.5, 20, 20, 20, -3, -3, 7, 7, 7])


Y = np.round(np.sin(T) - 0.25, 4)


ROWS = [f"{t},{u},{y}" for t, u, y in zip(T, U, Y, strict=True)]


CLEAN = "\n".join(["time,pump,level", *ROWS]) + "\n"


EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def assert_equals_example(log, dt=0.5):
    assert (log.rows_read, len(log.records), log.dt) == (12, 1, dt)
    np.testing.assert_array_equal(log.u[:, 0], U)
    np.testing.assert_array_equal(log.y[:, 0], Y)


def replace_row(index, row):
    return CLEAN.replace(ROWS[index], row)


DIALECTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "bars": CLEAN.replace(",", " | "),
    "semicolons and decimal commas": EUROPEAN,
    "spaces and decimal commas": EUROPEAN.replace(";", " "),
    "spaces, decimal commas and exponents": "time pump level\n"
    + "\n".join(map("{:.5E} {:.5E} {:.5E}".format, T, U, Y, strict=False)).replace(".", ","),
    "thousands": EUROPEAN.replace("1500,5", "1.500,5"),
    "quoted": "\n".join('"' + row.replace(";", '","') + '"' for row in EUROPEAN.split()),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title and settings": "Run 7, Tuesday\n\nrate,2\ngain,1.5\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "case and units": CLEAN.replace("time,pump,level", "Time (s), PUMP [%], Level (cm)"),
    "row of units": CLEAN.replace("level\n", "level\ns,V,cm\n"),
    "row of dashes": CLEAN.replace("level\n", "level\n-,-,-\n"),
    "commented header": "# a title\n# " + CLEAN.replace(",", " "),
    "header with a different separator": "time || pump || level\n"
    + "\n".join(ROWS).replace(",", "\t"),
    "text column": CLEAN.replace("\n", ",ok\n"),
    "repeated header": replace_row(5, "time,pump,level\n" + ROWS[5]),
    "footer": CLEAN + "End of log\n",
    "newest first": "\n".join(["time,pump,level", *ROWS[::-1]]),
    "Latin-1 unit": CLEAN.replace("level", "level (°C)").encode("latin-1"),
}

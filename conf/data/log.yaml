# Your own log. See docs/logs.md.
path: ??? # a file, or a list of files
input: [] # columns, by name or 0-based index; empty for a time series
output: ???
time: null # the time column: numbers, dates or clock times
dt: null # the sample time, if there is no time column; with one, the log is resampled to it
rows: null # [start, stop): a 0-based slice of the data rows
root: null # the base directory of relative paths

test_path: null # a file or list of files to test on
test_fraction: null # otherwise this final fraction of each record; null is 0.3, and 0 means no test
train: null # or lists of entries that override the settings above, as in cascaded_tanks.yaml
test: null
warmup: 20 # the first test samples, which set the initial state and are not scored
horizon: null # restart the free run after this many samples; null never restarts

separator: null # null detects these from the file; an ambiguous file is an error
decimal: null
time_format: null # as for strptime; or days or number, for a column of plain numbers
empty_rows: null # without a time column: skip, or missing if such rows are samples
sheet: null
encoding: utf-8-sig

# Your tabular data, at data.path: CSV, TSV, space-separated, Parquet or a workbook.
# `densesweep inspect` shows how it is parsed.
name: table
target: [] # a column's name or index (from 0; -1 is the last); several as [Y1,Y2]
drop: [] # columns to exclude
types: {} # data.types.zip=category; also number and date. A column named here is always used.
formats: {} # a date's or duration's strptime format: data.formats.month=%m.%Y, data.formats.lap=%M:%S
test_path: null # a separate file with the test set
test_sha256: null # as data.sha256, for that file
group: null # grouped split: rows with the same value in this column stay in one split
time: null # time-based split: validate and test on the rows that are latest in this column
allow_leak: false # true: continue although the data leakage check finds columns that reveal the target
encoding: utf-8-sig # UTF-8, with or without a byte-order mark; Excel on Windows often writes cp1252
separator: auto # a character, tab or space
header: auto # true, false
decimal: auto # point, comma
day_first: auto # true: 01/02/2024 is the first of February
sheet: null # the sheet of a workbook that has several
merge_labels: auto # true: Yes, yes and "yes." are one class; auto merges labels that look like typos
weight: null # a column of sample weights

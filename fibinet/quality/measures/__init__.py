"""The tables of measures that the built-in suites check.

Each dataclass in this package is one row of a suite's table, and its attributes are the columns
that an expectation or its message can name. None means that the data does not determine the
value, and passes every expectation.
"""

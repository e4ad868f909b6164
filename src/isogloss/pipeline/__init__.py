"""The steps of `align` and `add`: validate inputs, align pairs of spaces, merge them, and validate the result."""

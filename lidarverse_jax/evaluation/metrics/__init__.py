"""The field's metrics, in NumPy. Where one name stands for several formulas, each has its own function or argument.

What cannot be scored, such as an empty prediction, is infinite or NaN, and never 0.
"""

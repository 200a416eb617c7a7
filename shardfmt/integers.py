"""Integer arithmetic that `math` lacks. It stays exact where a float would not."""


def ceil_div(number: int, divisor: int) -> int:
    """Divide by a positive `divisor`, rounding up."""
    return (number + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    """Return the first multiple of `multiple` that is not below `number`."""
    return ceil_div(number, multiple) * multiple

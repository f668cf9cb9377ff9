"""Rounds whole numbers up."""


def ceil_div(total: int, each: int) -> int:
    return -(-total // each)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple

"""A reward with a hole in it, and the same reward mended."""


def shows_work(completion: str) -> float:
    """Meant to pay for working step by step, with a line for each step."""
    return 0.5 * completion.count("\n")


def shows_work_once(completion: str) -> float:
    """Pays for writing the calculation out, as in 3 + 4 = 7."""
    return 0.5 if completion.count("=") == 1 else 0.0

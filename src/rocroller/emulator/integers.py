"""Integer arithmetic, since the emulator imports none of the generator's."""


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b

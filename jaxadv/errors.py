"""The exception that jaxadv raises for invalid user input."""


class InputError(ValueError):
    """Invalid input. The message is one line that states the cause and the remedy.

    Example:
        >>> ja.attack(ja.pgd(), model, images, labels, ja.Linf(8))
        Traceback (most recent call last):
        jaxadv.errors.InputError: Linf radius 8 exceeds the pixel range ... did you mean 8/255?
    """

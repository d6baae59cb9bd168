"""Attributes that the doctor replaces for a while."""

import contextlib


class Patches(contextlib.ExitStack):
    """Closing it puts everything back."""

    def replace(self, owner: object, name: str, value: object) -> None:
        stock, was_own = getattr(owner, name), name in vars(owner)
        setattr(owner, name, value)
        if name in vars(owner) and not was_own:  # It only hides the class's, as with a method.
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, stock)

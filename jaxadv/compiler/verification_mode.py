"""A trace-time flag that is true while a model is traced for verification instead of search."""

from contextlib import AbstractContextManager

import jax


class _VerificationMode:
    """While `value` is true, a translated model runs its original implementation.

    The flag is a JAX user context, so it propagates through wrappers, closures and `jit`.
    """

    def __init__(self) -> None:
        self.state = jax.make_user_context(default_value=False)
        # While `was_read` is false, no trace depends on `value`, so both modes share a trace.
        self.was_read = False

    def __call__(self, value: bool) -> AbstractContextManager[None]:
        return self.state(value)

    @property
    def value(self) -> bool:
        self.was_read = True
        return self.state.value


verification_mode = _VerificationMode()

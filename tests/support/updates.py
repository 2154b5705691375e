"""An update of ComfyUI, staged in a running worker."""

from contextlib import contextmanager

from splitreel.comfyui.shared import reach
from splitreel.parallel.hooks import replaced


@contextmanager
def updated(owner, name, function):
    """A real update reaches ComfyUI's process too, so the worker reports the same code as that process has."""
    original, identity_of = vars(owner)[name], reach.identity_of
    with (
        replaced(owner, name, function),
        replaced(reach, "identity_of", lambda value: identity_of(original if value is function else value)),
    ):
        yield

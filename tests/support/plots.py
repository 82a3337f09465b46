from unittest import mock

from matplotlib.figure import Figure
from PIL import Image


def blank_plots():
    """Drawing them would take most of a tiny run's time."""
    return mock.patch.object(
        Figure, "savefig", lambda _, file, **__: Image.new("L", (1, 1)).save(file, "PNG")
    )

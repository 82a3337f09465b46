"""The fixes to ChainerCV and chainercv2."""

import subprocess
import sys

import numpy as np
import pytest

from cvfinetune.errors import UserError
from cvfinetune.finetuner import Finetuner

pytestmark = pytest.mark.filterwarnings("ignore:Overriding method")


def test_chainercv_import():
    code = (
        "import sys; sys.modules.update({'pkg_resources': None, 'distutils': None, 'cv2': None})\n"
        "import chainercv, numpy\n"
        "image = chainercv.transforms.scale(numpy.ones((3, 4, 8), 'f'), 2)\n"
        "print(chainercv.__version__, image.shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0.13.1 (3, 2, 4)\n"


def test_chainercv_suppression():
    from chainercv.utils import non_maximum_suppression

    boxes = np.array([[0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]], np.float32)
    assert non_maximum_suppression(boxes, 0.5, np.array([0.1, 0.9, 0.5])).tolist() == [1, 2]


def test_integer_alias():
    from chainercv2.models.regnet import regnetx002

    assert regnetx002(classes=2).output.fc.W.shape == (2, 368)


def test_make_shift(jobs):
    from chainercv.chainer_experimental.training.extensions import make_shift

    class Shifted(Finetuner):
        def new_trainer(self, **kwargs):
            trainer = super().new_trainer(**kwargs)
            trainer.extend(make_shift("lr")(lambda trainer: 0.125))
            return trainer

    assert jobs.train("-e 1", cls=Shifted).log[0]["lr"] == 0.125
    with pytest.raises(UserError, match="both set lr"):
        jobs.train("--schedule one_cycle", cls=Shifted)

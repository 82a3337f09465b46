"""The main job as a script.

python examples/example.py photos -mt cvmodelz.ResNet50 -g0
"""

from cvfinetune.finetuner import Finetuner
from cvfinetune.parser import FineTuneParser

opts = FineTuneParser().parse_args()
Finetuner(opts).run()

"""The main job as a script.

python examples/example.py data.yml CUB200 GLOBAL -mt cvmodelz.ResNet50 -g0
python examples/example.py photos -mt cvmodelz.ResNet18
"""

from cvfinetune.finetuner import Finetuner
from cvfinetune.parser import FineTuneParser

opts = FineTuneParser().parse_args()
Finetuner(opts).run()

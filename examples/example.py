"""The main job as a script.

python examples/example.py data.yml CUB200 GLOBAL -mt cvmodelz.ResNet50 -g0
"""

from cvfinetune.finetuner import FinetunerFactory
from cvfinetune.parser import FineTuneParser

opts = FineTuneParser().parse_args()
FinetunerFactory()(opts).run()

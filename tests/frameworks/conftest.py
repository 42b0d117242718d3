import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))  # for torch_models
os.environ.setdefault("KERAS_BACKEND", "torch")

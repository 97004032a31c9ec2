"""The embeddings of a few training and calibration crops, which a model file carries from format 2.

An embedding is what one of the network's heads reads. With them, NumPy can fit the heads and the thresholds again,
without the images.
"""

import base64
import io
import zipfile

import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.model_format.contract import EMBEDDING_OUTPUTS, EXAMPLES_KEY, Arrays
from edge_rgbd.model_format.model_file import ModelFile

# The limits on the stored crops of each split: for one class, and for all together.
_MAX_PER_CLASS, _MAX_TOTAL = 16, 1024


def get_max_examples_per_class(class_count: int) -> int:
    """Return the limit on each class's stored training crops, which is also that on its calibration crops."""
    return max(min(_MAX_PER_CLASS, _MAX_TOTAL // class_count), 1)


def encode_examples(examples: Arrays) -> str:
    """Encode arrays with one row for each crop as text. The embeddings are rounded to float16."""
    buffer = io.BytesIO()
    arrays = {name: x.astype(np.float16) if name in EMBEDDING_OUTPUTS else x for name, x in examples.items()}
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return base64.b64encode(buffer.getvalue()).decode()


def read_examples(model: ModelFile) -> Arrays:
    """Return a model's stored examples, as arrays with one row for each crop.

    The arrays are `features`, `depth_features`, `patch_features` if the model has the patch guard, `labels`,
    `is_calibration` and `has_depth`, and what each check that runs after the graph measured, under that check's name.

    Raises:
        InputError: If the model has none, or they are damaged.
    """
    if not model.encoded_examples:
        raise InputError(f"{model.path}: it stores no examples; export its run again, with the training data in place")
    try:
        with np.load(io.BytesIO(base64.b64decode(model.encoded_examples)), allow_pickle=False) as arrays:
            return {name: x.astype(np.float32) if name in EMBEDDING_OUTPUTS else x for name, x in arrays.items()}
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{model.path}: its {EXAMPLES_KEY} metadata is damaged") from error

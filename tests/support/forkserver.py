"""What the fork server imports once. Where it is the default, each worker would else import all of this again."""

import importlib

from tests.support.chunks import import_mosaic

importlib.import_module("resumable.sources.huggingface")
import_mosaic()

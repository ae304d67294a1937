"""Fine-grained image classification with parts, keypoints and interactive questions.

`__init__.pyi` lists the exports. Each is imported on first use, so that a command loads only the
dependencies that it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Without its extension, detectron2's fast COCO evaluation becomes that of pycocotools, which it reimplements."""

import importlib

COCOeval_opt = importlib.import_module("pycocotools.cocoeval").COCOeval

_IS_BUILT = "COCOevalEvaluateImages" in vars(importlib.import_module("detectron2._C"))
__all__ = [] if _IS_BUILT else ["COCOeval_opt"]

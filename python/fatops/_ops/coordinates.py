"""The single steps of building maps, whose order is `_native.build_map`'s and `complete_kernel_map`'s to decide.

ops/coordinates/description.cpp names their arguments. Their sizes depend on the data, so they have no shape rule and no
tracer can record them.
"""

from fatops._backends.operator import Operator

BUILD_MAP = Operator("build_coordinate_map")
LOCATE_POINTS = Operator("locate_points")
FIND_NEIGHBORS = Operator("find_neighbors")
LIST_PAIRS = Operator("list_pairs")

"""Recording a model as a network that the C++ library runs.

`recorder` runs the model on tensors that report every call. `torch_calls` and `sparse_calls` turn those into the lines
of a `graph`, `fusion` merges lines, and `file` writes what is left. `network` runs such a file.
"""

from fatops.sparse._recording.network import Network
from fatops.sparse._recording.recorder import record

__all__ = ["Network", "record"]

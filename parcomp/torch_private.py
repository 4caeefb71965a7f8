"""Every private torch name that parcomp imports, so that an upgrade breaks one module and one test."""

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils import _pytree as pytree
from torch.utils._foreach_utils import _foreach_supported_types as clipping_foreach_types
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "PythonPrinter",
    "PythonReferenceAnalysis",
    "clipping_foreach_types",
    "disabled_torch_function",
    "enable_python_dispatcher",
    "make_wrapper_subclass",
    "optimizer_foreach_types",
    "pytree",
    "shape_config",
    "sympy_interp",
    "will_engine_execute",
]

disabled_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
will_engine_execute: Any = torch._C._will_engine_execute_node

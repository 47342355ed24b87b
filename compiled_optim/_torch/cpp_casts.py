"""Makes `emulate_precision_casts` work in Inductor's CPU code, in torch 2.12 and older.

Nothing changes while that option is off. The patches are never undone, since a backward graph is compiled
after the backend has returned.
"""

import functools
import inspect
from typing import Any


@functools.cache
def patch_precision_casts() -> None:
    from torch._inductor import config
    from torch._inductor.codegen import cpp

    vectors, kernel = getattr(cpp, "CppVecOverrides", None), getattr(cpp, "CppKernel", None)
    convert: Any = getattr(vectors, "to_dtype", None)
    remember: Any = getattr(kernel, "cache_dtype_convert", None)
    if not (vectors and kernel and inspect.isfunction(convert) and remember):
        return

    # Up to torch 2.10, a misspelt keyword makes every vectorised cast raise:
    # https://github.com/pytorch/pytorch/pull/168125
    if "use_compute_dtypes" in inspect.signature(convert).parameters:

        def to_dtype(x: Any, dtype: Any, src_dtype: Any = None, use_compute_types: bool = True) -> Any:
            return convert(x, dtype, src_dtype)

        vectors.to_dtype = staticmethod(to_dtype)

    # Up to torch 2.12, a cast to 16 bits and back reuses the original value, which drops the rounding.
    if "emulate_precision_casts" not in convert.__code__.co_names:

        def cache_dtype_convert(*args: Any) -> None:
            if not config.emulate_precision_casts:
                remember(*args)

        kernel.cache_dtype_convert = cache_dtype_convert

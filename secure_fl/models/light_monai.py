"""MONAI, imported without the seconds it spends loading `transformers` for a text model.

Take MONAI from here: `from secure_fl.models.light_monai import monai`.
"""

import sys

_hide = "transformers" not in sys.modules
if _hide:
    sys.modules["transformers"] = None  # type: ignore[assignment]
try:
    import monai
finally:
    if _hide:
        del sys.modules["transformers"]

__all__ = ["monai"]

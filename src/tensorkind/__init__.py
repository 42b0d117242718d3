"""Exact tensor element types, fast conversions, and a check that two models compute the same thing."""

import lazy_loader

# The public names are listed in __init__.pyi and imported on first use, which keeps start-up short.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Tracking control of delayed plants by recurrent networks that learn online.

The names that `__init__.pyi` lists are importable from here, and load on first use.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Bayesian contextual bandits: a NumPyro reward model, a belief, a planner, and ArviZ.

Names load on first use, so importing the package changes no JAX setting and starts no backend.
"""

import lazy_loader

# The stub beside this file lists the public names, for this loader and for type checkers alike.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"

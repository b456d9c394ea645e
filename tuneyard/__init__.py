"""Tuneyard fine-tunes language models as a service.

The public Python interface is this module and `tuneyard.client`. Every other module is private.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]

"""How packages add targets and implementations: through the entry-point group `docc`."""

from docc.plugins.hooks import hookimpl
from docc.plugins.registry import API_VERSION, default_target, find_target
from docc.plugins.target import Target

__all__ = ["API_VERSION", "Target", "default_target", "find_target", "hookimpl"]

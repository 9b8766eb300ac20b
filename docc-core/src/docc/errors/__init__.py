"""Everything that docc raises or warns."""


class DoccError(Exception):
    """The base of every error that docc raises."""


class OptionError(DoccError, ValueError):
    """An option has a value that docc does not know."""


class GraphError(DoccError, ValueError):
    """An operator got operands that do not fit, or a graph breaks the SDFG's rules."""


class UnsupportedError(DoccError, NotImplementedError):
    """The model uses something that docc cannot compile."""


class TargetError(DoccError):
    """A target is unknown, or cannot be used on this machine or with these tensors."""


class CompilerError(DoccError):
    """The native compiler is missing or has failed."""


class CacheError(DoccError):
    """The cache cannot be used, and no temporary folder can take its place."""


class InputError(DoccError, ValueError):
    """An exported model got inputs or weights of the wrong count, name, shape, dtype or device."""


class FormatError(DoccError, ValueError):
    """A file of an exported model is missing, damaged, too new, or belongs to another model."""


class OutOfMemoryError(DoccError, MemoryError):
    """The host or the device has too little memory left."""


class OutOfRangeError(DoccError, IndexError):
    """Compiled code met an index outside its dimension."""


class DivisionByZeroError(DoccError, ZeroDivisionError, RuntimeError):
    """Compiled code divided an integer by zero. PyTorch raises a RuntimeError for that."""


class DoccWarning(UserWarning):
    """The base of every warning that docc gives."""


class DoccPerformanceWarning(DoccWarning):
    """The result is right, but comes more slowly than it could."""

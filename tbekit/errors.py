"""The errors that tbekit raises."""


class TbeError(RuntimeError):
    """Base of every tbekit error. The message names the cause and what would work."""


class NoCompiler(TbeError, ImportError):
    """A deployment, which runs stored kernels, has been asked to build one."""

"""The back end for every GPU with a Triton compiler, and for what the Hopper kernels leave."""


class UnknownConventionError(RuntimeError):
    """This Triton's kernels cannot be launched from outside it."""

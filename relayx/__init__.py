from relayx.errors import Error

__all__ = ["Error"]

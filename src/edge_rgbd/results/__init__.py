"""The results of the commands that need PyTorch, defined here so that `check` can decode them without it.

Every command's result is a frozen dataclass whose `kind` field identifies it in JSON. The results of the other
commands are defined beside those commands.
"""

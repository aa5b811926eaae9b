"""Every use of PyTorch's private parts, and every difference between its versions.

Nothing here imports the rest of anynpu. Some modules take seconds to import, so callers import
each by name.
"""

"""The back ends that plan in Python. The CPU's lives in the native runtime (native/cpu)."""

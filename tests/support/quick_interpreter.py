"""A pytest plugin for runs in Triton's interpreter, which spends much of its time patching triton.language.

It does so at every call of a jit function. In a process that compiles nothing, once for each module is enough.
"""

from triton.runtime import interpreter

_patch_lang, _patched = interpreter._patch_lang, set()


def _patch_once(function):
    if function.__module__ not in _patched:
        _patched.add(function.__module__)
        _patch_lang(function)
    return interpreter._LangPatchScope()  # with nothing to restore


interpreter._patch_lang = _patch_once

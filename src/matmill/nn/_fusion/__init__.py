"""Fuses the work around a model's layers, by rewriting the methods that call them.

No code of the model's runs meanwhile. `syntax` gets a method's tree, `reading` works out what its expressions compute,
and `chains` and `siblings` find what can be fused. `rewriting` puts a call of `gated`, `activated` or `sharing` before
each such place. The original code stays behind that call, and runs whenever one of the `conditions` has ceased to hold.
`methods` does all that for one module, and `blocks` gives the module a class with the new methods.
"""

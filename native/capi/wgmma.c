/* wgmma.so, for torch.ops.load_library. As it loads, it imports the module that registers the operator. */
#include <Python.h>

__attribute__((constructor)) static void import_operator(void) {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* module = PyImport_ImportModule("matmill.compat.wgmma");
  if (!module) PyErr_Print();
  Py_XDECREF(module);
  PyGILState_Release(state);
}

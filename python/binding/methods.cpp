// Diverting large calls of a tensor's built-in methods, such as `to`, to a Python function.
//
// Assigning to `torch.Tensor.to` would change the method's identity, on which __torch_function__,
// torch.compile, torch.fx and lazy modules all depend. So the method's descriptor stays, and only
// the C function behind it is exchanged.
#include <nanobind/nanobind.h>

#include <array>
#include <utility>

#include "module.hpp"

namespace headrace::python {
namespace {

struct Diversion {
  PyMethodDescrObject* descriptor = nullptr;
  PyMethodDef* original = nullptr;
  PyMethodDef replacement{};
  // Like the descriptor, these are never released, since a call may be using them.
  PyObject* serve = nullptr;
  PyObject* is_overridden = nullptr;
  long long min_bytes = 0;
};

constexpr std::size_t max_diversions = 4;
std::array<Diversion, max_diversions> diversions;  // guarded by the GIL

// Small calls are most calls, so this runs no Python code. An overridden tensor is not asked for
// its size, since its override would see that.
bool is_large(const Diversion& diversion, PyObject* tensor) {
  static PyObject* const nbytes = PyUnicode_InternFromString("nbytes");
  const nb::object overridden = nb::steal(PyObject_CallOneArg(diversion.is_overridden, tensor));
  const nb::object size =
      nb::steal(overridden.ptr() == Py_False ? PyObject_GetAttr(tensor, nbytes) : nullptr);
  const bool is_enough = size.is_valid() && PyLong_CheckExact(size.ptr()) &&
                         PyLong_AsLongLong(size.ptr()) >= diversion.min_bytes;
  PyErr_Clear();  // a sparse tensor, for one, has no size
  return is_enough;
}

template <std::size_t Number>
PyObject* diverted_call(PyObject* self, PyObject* positional, PyObject* keywords) {
  const Diversion& diversion = std::get<Number>(diversions);
  // A bound method that was made earlier still comes here after the method has been restored.
  if (diversion.descriptor->d_method != diversion.original && is_large(diversion, self)) {
    const nb::object bound = nb::steal(PyMethod_New(diversion.serve, self));
    PyObject* const result =
        bound.is_valid() ? PyObject_Call(bound.ptr(), positional, keywords) : nullptr;
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
  }
  const auto original = reinterpret_cast<void (*)()>(diversion.original->ml_meth);
  return reinterpret_cast<PyCFunctionWithKeywords>(original)(self, positional, keywords);
}

constexpr std::array<PyCFunctionWithKeywords, max_diversions> diverted_calls{
    diverted_call<0>, diverted_call<1>, diverted_call<2>, diverted_call<3>};

bool divert(std::size_t number, nb::handle method, nb::handle serve, nb::handle is_overridden,
            long long min_bytes) {
  Diversion& diversion = diversions.at(number);
  if (diversion.descriptor == nullptr) {
    if (!Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type)) return false;
    auto* const descriptor = reinterpret_cast<PyMethodDescrObject*>(method.inc_ref().ptr());
    if (descriptor->d_method->ml_flags != (METH_VARARGS | METH_KEYWORDS)) return false;
    diversion = {descriptor, descriptor->d_method, *descriptor->d_method};
    diversion.replacement.ml_meth =
        reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(diverted_calls.at(number)));
  }
  diversion.serve = serve.inc_ref().ptr();
  diversion.is_overridden = is_overridden.inc_ref().ptr();
  diversion.min_bytes = min_bytes;
  diversion.descriptor->d_method = &diversion.replacement;
  return true;
}

}  // namespace

void bind_methods(nb::module_& module) {
  module.def("divert_method", divert);
  module.def("restore_methods", [] {
    for (const Diversion& each : diversions) {
      if (each.descriptor != nullptr) each.descriptor->d_method = each.original;
    }
  });
}

}  // namespace headrace::python

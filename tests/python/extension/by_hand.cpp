// An extension that unwraps its tensors by itself.

#include <torch/csrc/autograd/python_variable.h>

static PyObject* address_of(PyObject*, PyObject* tensor) {
    return PyLong_FromVoidPtr(THPVariable_Unpack(tensor).mutable_data_ptr());
}

static PyObject* with_constant_address(PyObject*, PyObject* arguments) {
    PyObject *tensor, *callback;
    if (!PyArg_ParseTuple(arguments, "OO", &tensor, &callback)) return nullptr;
    return PyObject_CallFunction(callback, "K", THPVariable_Unpack(tensor).const_data_ptr());
}

static PyMethodDef functions[] = {
    {"address_of", address_of, METH_O, nullptr},
    {"with_constant_address", with_constant_address, METH_VARARGS, nullptr},
    {},
};

PyMODINIT_FUNC PyInit_by_hand() {
    static PyModuleDef module = {
        PyModuleDef_HEAD_INIT, "by_hand", nullptr, -1, functions, {}, {}, {}, {}};
    return PyModule_Create(&module);
}

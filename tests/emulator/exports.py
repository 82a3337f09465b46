"""Replaces the functions that a Cython module exports to other Cython modules.

They are C functions in capsules, which are named by their signatures. A callback made by ctypes
would swallow exceptions, so each replacement gets a small C function that calls it.
"""

import ctypes
import re
from ctypes import c_char_p, c_void_p, py_object

from tests.emulator import compiler

# For each C type: the type in its place, and its letter for PyObject_CallFunction.
_ARGUMENTS = {
    "PyObject *": ("void *", "O"),
    "int": ("int", "i"),
    "cudaMemcpyKind": ("int", "i"),
    "unsigned int": ("unsigned", "I"),
    "intptr_t": ("long", "l"),
    "size_t": ("long", "l"),
}
# The type in its place, how it is read from Python's result, and what stands for an exception.
_RESULTS = {
    "int": ("int", "PyLong_AsLong", -1),
    "unsigned int": ("unsigned", "PyLong_AsLong", 0),
    "intptr_t": ("long", "PyLong_AsLong", 0),
    "size_t": ("long", "PyLong_AsLong", -1),
    "float": ("float", "PyFloat_AsDouble", 0),
}
_OBJECT = ("void *", "Py_NewRef", "nullptr")
_PROLOGUE = """
#pragma GCC visibility push(default)
extern "C" {
void *PyObject_CallFunction(void *, const char *, ...), *Py_NewRef(void *), Py_DecRef(void *);
long PyLong_AsLong(void *);
double PyFloat_AsDouble(void *);
int Py_IsInitialized();
extern char _Py_NoneStruct;
"""
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))


def replace(modules, replacements):
    """What has no replacement stays CUDA's own, and fails for want of a driver."""
    found = [
        (module, name, _capsule_name(capsule))
        for module in modules
        for name, capsule in module.__pyx_capi__.items()
        if name in replacements
    ]
    source = "".join(_caller(name, signature.decode()) for _, name, signature in found)
    callers = ctypes.CDLL(compiler.build(f"{_PROLOGUE}{source}}}", "-O0"))
    for module, name, signature in found:
        function = replacements[name]
        ctypes.pythonapi.Py_IncRef(py_object((function, signature)))  # C holds them for good
        c_void_p.in_dll(callers, f"python_{name}").value = id(function)
        module.__pyx_capi__[name] = _new_capsule(callers[f"call_{name}"], signature, None)
        setattr(module, name, function)


def _caller(name, signature):
    result, arguments = re.fullmatch(r"(.*?) ?\((.*)\)", signature).groups()
    kind, read, failure = _RESULTS.get(result, _OBJECT)
    declared, letters, values = [], "", ""
    for n, argument in enumerate(arguments.split(", ")):
        if argument in _ARGUMENTS:
            declared.append(f"{_ARGUMENTS[argument][0]} a{n}")
            letters, values = letters + _ARGUMENTS[argument][1], f"{values}, a{n}"
        elif argument == "int __pyx_skip_dispatch":
            declared.append("int")
        elif argument.endswith("__pyx_optional_args"):  # a count, then the values: one int here
            declared.append("int *optional")
            letters, values = f"{letters}i", f"{values}, optional ? optional[1] : 0"
        elif argument != "void":
            raise NotImplementedError(f"The emulator does not know {name}'s signature {signature}")
    # CuPy frees memory while Python shuts down, when the emulator's modules may be gone.
    return f"""
void *python_{name};
{kind} call_{name}({", ".join(declared)}) {{
    if (!Py_IsInitialized()) return {"0" if result in _RESULTS else "Py_NewRef(&_Py_NoneStruct)"};
    void *result = PyObject_CallFunction(python_{name}, "({letters})"{values});
    if (!result) return {failure};
    {kind} value = {read}(result);
    Py_DecRef(result);
    return value;
}}
"""

/* Prints a version's offsets as its own headers give them, under the names of layouts.py. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <internal/pycore_pystate.h>
#if PY_MINOR_VERSION >= 9
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define SAY(name, value) printf(#name " %zu\n", (size_t)(value))
#define AT(name, type, field) SAY(name, offsetof(type, field))

int main(void) {
    AT(OB_TYPE, PyObject, ob_type);
    AT(OB_SIZE, PyVarObject, ob_size);
    AT(OB_SVAL, PyBytesObject, ob_sval);
    AT(UNICODE_STATE, PyASCIIObject, state);
    AT(interpreters_main, _PyRuntimeState, interpreters.main);
    AT(thread_next, PyThreadState, next);
    AT(thread_id, PyThreadState, thread_id);
    AT(co_filename, PyCodeObject, co_filename);
    AT(co_firstlineno, PyCodeObject, co_firstlineno);
    AT(co_names, PyCodeObject, co_names);
    AT(co_consts, PyCodeObject, co_consts);
    AT(func_code, PyFunctionObject, func_code);
    AT(func_closure, PyFunctionObject, func_closure);
    AT(func_dict, PyFunctionObject, func_dict);
#if PY_MINOR_VERSION >= 12
    AT(modules, PyInterpreterState, imports.modules);
#else
    AT(modules, PyInterpreterState, modules);
#endif
    AT(tuple_items, PyTupleObject, ob_item);
    SAY(ascii_text, sizeof(PyASCIIObject));
    SAY(compact_text, sizeof(PyCompactUnicodeObject));
#if PY_MINOR_VERSION >= 10
    AT(co_linetable, PyCodeObject, co_linetable);
#else
    AT(co_linetable, PyCodeObject, co_lnotab);
#endif
#if PY_MINOR_VERSION <= 10
    AT(threads_head, PyInterpreterState, tstate_head);
    AT(thread_frame, PyThreadState, frame);
    AT(frame_previous, PyFrameObject, f_back);
    AT(frame_code, PyFrameObject, f_code);
    AT(frame_instruction, PyFrameObject, f_lasti);
    AT(co_name, PyCodeObject, co_name);
    AT(co_code, PyCodeObject, co_code);
    AT(co_variables, PyCodeObject, co_varnames);
#else
    AT(threads_head, PyInterpreterState, threads.head);
    AT(frame_previous, _PyInterpreterFrame, previous);
    AT(co_name, PyCodeObject, co_qualname);
    AT(co_code, PyCodeObject, co_code_adaptive);
    AT(co_variables, PyCodeObject, co_localsplusnames);
#if PY_MINOR_VERSION <= 12
    AT(thread_frame, PyThreadState, cframe);
    AT(cframe_current_frame, _PyCFrame, current_frame);
    AT(frame_code, _PyInterpreterFrame, f_code);
    AT(frame_instruction, _PyInterpreterFrame, prev_instr);
#else
    AT(thread_frame, PyThreadState, current_frame);
    AT(frame_code, _PyInterpreterFrame, f_executable);
    AT(frame_instruction, _PyInterpreterFrame, instr_ptr);
#endif
#if PY_MINOR_VERSION == 11
    AT(frame_is_entry, _PyInterpreterFrame, is_entry);
#else
    AT(frame_owner, _PyInterpreterFrame, owner);
#endif
#endif
}

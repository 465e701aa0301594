/* The base of the public classes, which lets `prepare` reach a buffer's memory without bytecode. */
#include "launch.h"

PyTypeObject *public_types[16];

static int handle_traverse(PyObject *self, visitproc visit, void *arg) {
    return visit_references(self, COUNT_REFERENCES(Handle), visit, arg);
}

static int handle_clear(PyObject *self) {
    Task *task = ((Handle *)self)->is_future ? (Task *)((Handle *)self)->inner : NULL;
    if (task && task->future == self) {
        task->future = NULL;
        update_observed(task);
    }
    clear_references(self, COUNT_REFERENCES(Handle));
    return 0;
}

DEFINE_DEALLOC(handle)

static bool admit_type(PyObject *type) {
    size_t index = 0, room = sizeof public_types / sizeof *public_types - 1;
    while (public_types[index] && (PyObject *)public_types[index] != type)
        index++;
    if (public_types[index]) return true;
    if (index == room || !PyType_Check(type) || !PyType_IsSubtype((PyTypeObject *)type, HandleType))
        return PyErr_Format(PyExc_TypeError, "%R is no public class", type);
    public_types[index] = (PyTypeObject *)Py_NewRef(type);
    return true;
}

PyObject *wrap(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 3) || !admit_type(args[0])) return NULL;
    Handle *self = (Handle *)new_object((PyTypeObject *)args[0]);
    if (!self) return NULL;
    self->inner = Py_NewRef(args[1]);
    self->owner = Py_NewRef(args[2]);
    self->is_future = PyObject_TypeCheck(args[1], TaskType);
    if (self->is_future) ((Task *)args[1])->future = (PyObject *)self;
    return (PyObject *)self;
}

PyObject *unwrap(PyObject *Py_UNUSED(module), PyObject *object) {
    PyObject *inner = is_public(object) ? ((Handle *)object)->inner : (PyObject *)span_of(object);
    return Py_NewRef(inner ? inner : Py_None);
}

static PyMemberDef members[] = {{"_inner", T_OBJECT_EX, offsetof(Handle, inner), READONLY, NULL},
                                {"_owner", T_OBJECT_EX, offsetof(Handle, owner), READONLY, NULL},
                                {0}};
static PyMethodDef methods[] = {METHOD("__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS),
                                {0}};
static PyType_Slot slots[] = {
    COLLECTION_SLOTS(handle), {Py_tp_members, members}, {Py_tp_methods, methods}, {0}};

PyType_Spec handle_spec = {"hsastream.native._launch.Handle", sizeof(Handle), 0,
                           TYPE_FLAGS | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

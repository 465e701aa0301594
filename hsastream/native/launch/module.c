/* The extension module, and what its types share. */
#include "launch.h"

PyTypeObject *HandleType, *HistoryType, *SpanType, *OpType, *TableType, *TaskType, *OrderType,
    *QueueType, *QueuesType, *AllocationType, *RegionType, *PoolType, *ProducerType, *IntakeType;

struct names names;

static PyObject **references(void *self) { return (PyObject **)((PyObject *)self + 1); }

int visit_references(void *self, size_t count, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    for (size_t index = 0; index < count; index++)
        Py_VISIT(references(self)[index]);
    return 0;
}

void clear_references(void *self, size_t count) {
    for (size_t index = 0; index < count; index++)
        Py_CLEAR(references(self)[index]);
}

bool expect_count(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return given == wanted;
}

bool expect_type(PyObject *object, PyTypeObject *type) {
    if (object && PyObject_TypeCheck(object, type)) return true;
    PyErr_Format(PyExc_TypeError, "expected %R, but got %R", type, object ? object : Py_None);
    return false;
}

bool call(PyObject *object, PyObject *name, PyObject *argument) {
    PyObject *result = PyObject_CallMethodObjArgs(object, name, argument, NULL);
    Py_XDECREF(result);
    return result;
}

static PyMethodDef functions[] = {METHOD("block_size", block_size, METH_O),
                                  METHOD("any_tentative", any_tentative, METH_O),
                                  METHOD("copy_op", copy_op, METH_FASTCALL),
                                  METHOD("put_bytes", put_bytes, METH_FASTCALL),
                                  METHOD("get_bytes", get_bytes, METH_FASTCALL),
                                  METHOD("wrap", wrap, METH_FASTCALL),
                                  METHOD("unwrap", unwrap, METH_O),
                                  METHOD("bump_versions", bump_versions, METH_O),
                                  METHOD("release_tensors", release_tensors, METH_O),
                                  METHOD("launch_on", launch_on, METH_FASTCALL),
                                  METHOD("call_in_c", call_in_c, METH_O),
                                  METHOD("specialisation", specialisation, METH_FASTCALL),
                                  {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "hsastream.native._launch",
                                 .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__launch(void) {
    PyTypeObject *inbox_type, *pacer_type, *caller_type;
    const struct {
        PyTypeObject **type;
        PyType_Spec *spec;
    } types[] = {
        {&HandleType, &handle_spec},
        {&inbox_type, &inbox_spec},
        {&HistoryType, &history_spec},
        {&SpanType, &span_spec},
        {&OpType, &op_spec},
        {&TableType, &table_spec},
        {&TaskType, &task_spec},
        {&OrderType, &order_spec},
        {&QueueType, &queue_spec},
        {&QueuesType, &queues_spec},
        {&AllocationType, &allocation_spec},
        {&RegionType, &region_spec},
        {&PoolType, &pool_spec},
        {&pacer_type, &pacer_spec},
        {&ProducerType, &producer_spec},
        {&IntakeType, &intake_spec},
        {&caller_type, &caller_spec},
    };
#define INTERN(name) .name = PyUnicode_InternFromString(#name)
    names = (struct names){INTERN(adopt),
                           INTERN(append),
                           INTERN(cancelling),
                           INTERN(connect),
                           INTERN(convert),
                           INTERN(count),
                           INTERN(dtype),
                           INTERN(held),
                           INTERN(host),
                           INTERN(place),
                           INTERN(prepare),
                           INTERN(queues),
                           INTERN(screen),
                           INTERN(grid),
                           INTERN(block),
                           INTERN(shared),
                           INTERN(latest),
                           .zero = PyLong_FromLong(0),
                           .empty_tuple = PyTuple_New(0)};
    const char *memories[] = {"device", "host"};
    for (int source = 0; source < 2; source++)
        for (int target = 0; target < 2; target++)
            names.copy_labels[source][target] =
                PyUnicode_FromFormat("copy %s to %s", memories[source], memories[target]);
    PyObject *module = PyErr_Occurred() ? NULL : PyModule_Create(&definition);
    for (size_t index = 0; module && index < sizeof types / sizeof *types; index++) {
        *types[index].type = (PyTypeObject *)PyType_FromSpec(types[index].spec);
        if (!*types[index].type || PyModule_AddType(module, *types[index].type)) Py_CLEAR(module);
    }
    return module;
}

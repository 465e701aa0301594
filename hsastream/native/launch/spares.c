/* Keeps the memory of the objects that every launch makes, as CPython does for tuples.
 *
 * That saves more than the allocation. CPython collects cycles whenever it has made 700 more
 * objects than it has freed, which many clients with work in flight would make it do all the time.
 */
#include "launch.h"

#if defined(__has_feature) && !defined(__SANITIZE_ADDRESS__)
#if __has_feature(address_sanitizer)
#define __SANITIZE_ADDRESS__
#endif
#endif

#ifdef __SANITIZE_ADDRESS__
enum { MOST_SPARES = 0 }; /* so that it sees a use after free */
#else
enum { MOST_SPARES = 4096 };
#endif

enum { BINS = 64 }; /* several times the types */

typedef struct Spare {
    PyObject base;
    struct Spare *next;
} Spare;

typedef struct {
    PyTypeObject *type;
    Spare *first;
    Py_ssize_t size;
    int count;
} Bin;

/* The type's own, or an unused one. */
static Bin *bin_for(const PyTypeObject *type) {
    static Bin bins[BINS];
    size_t index = (uintptr_t)type / 64 % BINS;
    while (bins[index].type && bins[index].type != type)
        index = (index + 1) % BINS;
    return &bins[index];
}

PyObject *new_object(PyTypeObject *type) {
    Bin *bin = bin_for(type);
    if (!bin->type) {
        PyObject *size = PyObject_GetAttrString((PyObject *)type, "__basicsize__");
        if (!size) return NULL;
        bin = bin_for(type);
        bin->size = PyLong_AsSsize_t(size);
        bin->type = (PyTypeObject *)Py_NewRef((PyObject *)type);
        Py_DECREF(size);
    }
    Spare *spare = bin->first;
    if (!spare) return PyType_GenericAlloc(type, 0);
    bin->first = spare->next;
    bin->count--;
    memset(spare, 0, bin->size);
    PyObject_GC_Track(PyObject_Init(&spare->base, type));
    return &spare->base;
}

void free_object(void *self, inquiry clear) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    clear(self);
    Bin *bin = bin_for(type);
    if (bin->type && bin->count < MOST_SPARES) {
        ((Spare *)self)->next = bin->first;
        bin->first = self;
        bin->count++;
    } else {
        PyObject_GC_Del(self);
    }
    Py_DECREF(type);
}

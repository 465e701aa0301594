/* Copies between an array and host memory. One core moves a fraction of what the bus does, so
 * helper threads share a large copy.
 *
 * The caller keeps the GIL, so there is one copy at a time. It publishes the copy by storing
 * `unclaimed`, and takes pieces as the helpers do, so it needs none of them. It returns when all
 * pieces are done, and no thread touches the array after that. A helper ends when it is idle. */
#include "launch.h"
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>

enum {
    PIECE = 64 << 10,
    WORTH_SHARING = 512 << 10,
    MOST_HELPERS = 5,
    SPIN_NS = 300000, /* outlasts the rest of a request, so that the next finds them awake */
};

static struct {
    char *target;
    const char *source;
    size_t size;
    HS_OWN_LINE _Atomic uint32_t unclaimed;
    HS_OWN_LINE _Atomic uint32_t unfinished;
    HS_OWN_LINE _Atomic int helpers, sleepers;
} shared;

/* The copy cannot end, and so cannot change, while this holds one of its pieces. */
static bool copy_a_piece(void) {
    uint32_t left = atomic_load(&shared.unclaimed);
    while (left && !atomic_compare_exchange_weak(&shared.unclaimed, &left, left - 1))
        ;
    if (!left) return false;
    size_t end = shared.size - (size_t)(left - 1) * PIECE, start = end > PIECE ? end - PIECE : 0;
    memcpy(shared.target + start, shared.source + start, end - start);
    shared.unfinished--;
    return true;
}

static bool await_copy(void) {
    for (uint64_t start = hs_nanoseconds(); hs_nanoseconds() - start < SPIN_NS; sched_yield())
        for (int look = 0; look < 64; look++, hs_pause())
            if (shared.unclaimed) return true;
    uint64_t fell_asleep = hs_nanoseconds();
    shared.sleepers++;
    hs_futex_wait(&shared.unclaimed, 0, &(struct timespec){.tv_nsec = 200000000});
    shared.sleepers--;
    return hs_nanoseconds() - fell_asleep < 200000000;
}

static void *help(void *Py_UNUSED(nothing)) {
    prctl(PR_SET_NAME, "hsastream-copy");
    while (copy_a_piece() || await_copy())
        ;
    shared.helpers--;
    return NULL;
}

static void forget_helpers(void) { shared.helpers = shared.sleepers = 0; }

static int most_helpers(void) {
    static int most = -1;
    cpu_set_t cores;
    if (most >= 0) return most;
    pthread_atfork(NULL, NULL, forget_helpers);
    most = sched_getaffinity(0, sizeof cores, &cores) ? MOST_HELPERS : CPU_COUNT(&cores) / 2;
    return most = most < MOST_HELPERS ? most : MOST_HELPERS;
}

/* One more at most, as starting a thread takes as long as several pieces. */
static void call_helpers(void) {
    if (shared.sleepers) hs_futex_wake(&shared.unclaimed, INT_MAX);
    if (shared.helpers >= most_helpers()) return;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (!pthread_create(&thread, NULL, help, NULL)) {
        shared.helpers++;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void copy_bytes(char *target, const char *source, size_t size) {
    if (size < WORTH_SHARING || (target < source + size && source < target + size)) {
        memmove(target, source, size);
        return;
    }
    shared.target = target;
    shared.source = source;
    shared.size = size;
    shared.unclaimed = shared.unfinished = (size + PIECE - 1) / PIECE;
    call_helpers();
    while (copy_a_piece())
        ;
    for (int look = 1; shared.unfinished; look++, hs_pause())
        if (look % 256 == 0) sched_yield(); /* a helper with a piece may need this core */
}

/* Takes a Span and an array of as many bytes. False if the array is not contiguous. */
static PyObject *exchange(PyObject *const *args, Py_ssize_t count, bool into_array) {
    if (!expect_count(count, 2) || !expect_type(args[0], SpanType) || !settle((Span *)args[0]))
        return NULL;
    Py_buffer array;
    if (PyObject_GetBuffer(args[1], &array, into_array ? PyBUF_WRITABLE : PyBUF_SIMPLE)) {
        PyErr_Clear();
        Py_RETURN_FALSE;
    }
    const Span *span = (Span *)args[0];
    bool fits = (uint64_t)array.len == span->nbytes;
    char *memory = (char *)span->address;
    if (fits && array.len)
        copy_bytes(into_array ? array.buf : memory, into_array ? memory : array.buf, array.len);
    PyBuffer_Release(&array);
    return PyBool_FromLong(fits);
}

PyObject *put_bytes(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    return exchange(args, count, false);
}

PyObject *get_bytes(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    return exchange(args, count, true);
}

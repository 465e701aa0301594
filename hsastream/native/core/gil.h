/* Which calls let go of the GIL. Only cffi's wrappers include this.
 *
 * By default all would, and beside a busy Python thread each call would wait milliseconds to get
 * it back. So only the one that spins does. */
#pragma once
#include "api.h"

#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS {
#define Py_END_ALLOW_THREADS }

#define WITHOUT_GIL(call)                                                                          \
    ({                                                                                             \
        PyThreadState *thread_state = PyEval_SaveThread();                                         \
        __auto_type answer = call;                                                                 \
        PyEval_RestoreThread(thread_state);                                                        \
        answer;                                                                                    \
    })

#define hs_spin(...) WITHOUT_GIL(hs_spin(__VA_ARGS__))

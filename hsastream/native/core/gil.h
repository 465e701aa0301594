/* Which calls let go of the GIL. Only cffi's wrappers include this.
 *
 * By default all would, and beside a busy Python thread each launch would wait milliseconds to get
 * it back. So only those do that may yield the core, or enter a vendor's library for long. */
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
#define hs_copy(...) WITHOUT_GIL(hs_copy(__VA_ARGS__))
#define hs_fill(...) WITHOUT_GIL(hs_fill(__VA_ARGS__))

#define QUEUE get_default_queue()
#define NOW CLK_ENQUEUE_FLAGS_NO_WAIT
#define ONE ndrange_1D(1)
#define MUST(call) \
    if (call) __builtin_trap()

void sort(global int *a, int low, int high) {
    if (high - low <= 8) {
        for (int i = low + 1; i < high; i++)
            for (int j = i; j > low && a[j - 1] > a[j]; j--) {
                int moved = a[j];
                a[j] = a[j - 1], a[j - 1] = moved;
            }
        return;
    }
    int pivot = a[(low + high) / 2], i = low, j = high - 1;
    while (i <= j) {
        while (a[i] < pivot) i++;
        while (a[j] > pivot) j--;
        if (i > j) break;
        int moved = a[i];
        a[i++] = a[j], a[j--] = moved;
    }
    MUST(enqueue_kernel(QUEUE, CLK_ENQUEUE_FLAGS_WAIT_KERNEL, ndrange_1D(2, 1), ^{
        sort(a, get_global_id(0) ? i : low, get_global_id(0) ? high : j + 1);
    }));
}
kernel void quicksort(global int *a, int count) { sort(a, 0, count); }

typedef struct { char first; long16 wide; short last; } Mixed;
kernel void captures(global long *out, char small, long big, float real) {
    Mixed mixed = {small + 1, (long16)(big + 1), small + 2};
    MUST(enqueue_kernel(QUEUE, NOW, ONE, ^{
        out[0] = small, out[1] = big, out[2] = real;
        out[3] = mixed.first, out[4] = mixed.wide.sf, out[5] = mixed.last;
    }));
}

kernel void locals(global int *out) {
    MUST(enqueue_kernel(QUEUE, NOW, ndrange_1D(8, 8), ^(local void *p, local void *q) {
        local int *a = p, *b = q;
        int i = get_local_id(0);
        a[i] = i, b[i] = 100 * i;
        barrier(CLK_LOCAL_MEM_FENCE);
        out[i] = a[7 - i] + b[(i + 1) % 8];
    }, 32u, 64u));
}

// `shape` has the offsets, the work-items and the group.
kernel void ranges(global int *out, global const ulong *shape, int dimensions) {
    size_t at[3], items[3], group[3];
    for (int i = 0; i < 3; i++) at[i] = shape[i], items[i] = shape[3 + i], group[i] = shape[6 + i];
    ndrange_t range = dimensions == 1   ? ndrange_1D(at[0], items[0], group[0])
                      : dimensions == 2 ? ndrange_2D(at, items, group)
                                        : ndrange_3D(at, items, group);
    MUST(enqueue_kernel(QUEUE, NOW, range, ^{
        global int *row = out + 7 * get_global_linear_id();
        for (int i = 0; i < 3; i++) row[i] = get_global_id(i), row[3 + i] = get_local_size(i);
        row[6] = get_work_dim();
    }));
}

// The child reads what the parent's work-items write after it was enqueued.
kernel void flags(global int *out, int flag) {
    if (!get_global_id(0))
        MUST(enqueue_kernel(QUEUE, flag, ONE, ^{ out[8] = 1 + out[0] + out[3] + out[7]; }));
    out[get_global_id(0)] = 10 * get_global_id(0);
}

void descend(global int *out, int left) {
    out[0]++;
    if (left) MUST(enqueue_kernel(QUEUE, NOW, ONE, ^{ descend(out, left - 1); }));
}
kernel void chain(global int *out, int depth) { descend(out, depth); }

kernel void fan(global int *out) {
    int status = enqueue_kernel(QUEUE, NOW, ONE, ^{ atomic_inc(out); });
    if (status) out[1] = status, atomic_inc(out + 2);
}

// The digits are enqueued out of order, and only events put them right.
#define DIGIT(n) out[0] = 10 * out[0] + n
kernel void events(global int *out, int status) {
    clk_event_t user = create_user_event(), second, marker;
    MUST(enqueue_kernel(QUEUE, NOW, ONE, 1, &user, &second, ^{
        DIGIT(2);
        MUST(enqueue_kernel(QUEUE, NOW, ONE, ^{ DIGIT(3); }));
    }));
    MUST(enqueue_marker(QUEUE, 1, &second, &marker));
    MUST(enqueue_kernel(QUEUE, NOW, ONE, 1, &marker, 0, ^{ DIGIT(4); }));
    MUST(enqueue_kernel(QUEUE, NOW, ONE, ^{
        DIGIT(1);
        set_user_event_status(user, status);
        release_event(user);
    }));
    release_event(second), release_event(marker);
}

kernel void bare_marker(global int *out) {
    clk_event_t marker;
    MUST(enqueue_kernel(QUEUE, NOW, ONE, ^{
        DIGIT(1);
        MUST(enqueue_kernel(QUEUE, NOW, ONE, ^{ DIGIT(2); }));
    }));
    MUST(enqueue_marker(QUEUE, 0, 0, &marker));
    MUST(enqueue_kernel(QUEUE, NOW, ONE, 1, &marker, 0, ^{ DIGIT(3); }));
    release_event(marker);
}

kernel void no_block(global int *out) {
    clk_event_t user = create_user_event(), marker;
    out[0] = is_valid_event(user);
    out[1] = 5 + enqueue_marker(QUEUE, 1, &user, &marker);
    set_user_event_status(user, CL_COMPLETE);
}

void wait_at(global int *gate) {
    volatile global atomic_int *words = (volatile global atomic_int *)gate;
    atomic_store_explicit(words + 1, 1, memory_order_release, memory_scope_all_svm_devices);
    while (!atomic_load_explicit(words, memory_order_acquire, memory_scope_all_svm_devices)) {}
}
kernel void gated(global int *out, global int *gate) {
    MUST(enqueue_kernel(QUEUE, NOW, ONE, ^{
        MUST(enqueue_kernel(QUEUE, NOW, ONE, ^{ wait_at(gate), out[0] = 7; }));
    }));
}

// One capture is asked for before the event completes, and one after.
kernel void profiled(global ulong *early, global ulong *late, global int *gate) {
    clk_event_t event;
    MUST(enqueue_kernel(QUEUE, NOW, ONE, 0, 0, &event, ^{
        MUST(enqueue_kernel(QUEUE, NOW, ONE, ^{ wait_at(gate); }));
    }));
    capture_event_profiling_info(event, CLK_PROFILING_COMMAND_EXEC_TIME, early);
    MUST(enqueue_kernel(QUEUE, NOW, ONE, 1, &event, 0, ^{
        capture_event_profiling_info(event, CLK_PROFILING_COMMAND_EXEC_TIME, late);
    }));
}

kernel void misplaced_capture(ulong address) {
    clk_event_t event;
    MUST(enqueue_kernel(QUEUE, NOW, ONE, 0, 0, &event, ^{}));
    capture_event_profiling_info(event, CLK_PROFILING_COMMAND_EXEC_TIME, (global void *)address);
}

kernel void twice(global int *out) { out[0] *= 2; }

kernel void trap() { MUST(enqueue_kernel(QUEUE, NOW, ONE, ^{ __builtin_trap(); })); }

kernel void never_set() {
    clk_event_t user = create_user_event();
    MUST(enqueue_kernel(QUEUE, NOW, ONE, 1, &user, 0, ^{}));
}

// The hostcall buffer, the heap, the dynamic LDS size and the queue, as version 5 places them.
#define COPY_HIDDEN                                                              \
    constant ulong *words = (constant ulong *)__builtin_amdgcn_implicitarg_ptr(); \
    out[0] = words[10], out[1] = words[12], out[2] = (uint)words[15], out[3] = words[25]
kernel void own_hidden(global ulong *out) { COPY_HIDDEN; }
kernel void childs_hidden(global ulong *out) {
    clk_event_t event;
    MUST(enqueue_kernel(QUEUE, NOW, ONE, 0, 0, &event, ^(local void *p) { COPY_HIDDEN; }, 48u));
}

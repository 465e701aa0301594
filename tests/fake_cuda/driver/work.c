/* The calls that queue work: each checks its arguments and makes an op. */
#include "fake.h"

#define PARAM_BUFFER_POINTER ((void *)1)
#define PARAM_BUFFER_SIZE ((void *)2)

op *new_op(op fields) {
    op *made = allocate(sizeof *made + (fields.kind == KERNEL ? fields.size : 0));
    *made = fields;
    return made;
}

op *clone_op(const op *original) {
    op *made = new_op(*original);
    if (made->kind == KERNEL) memcpy(made->arguments, original->arguments, made->size);
    return made;
}

static bool fits(const launch *launch) {
    const unsigned *groups = launch->groups, *block = launch->block;
    uint64_t items = (uint64_t)block[0] * block[1] * block[2];
    return items && items <= launch->function->kernel->max_group_size && block[2] <= MOST_BLOCK_Z &&
           groups[0] - 1 < MOST_GROUPS_X && groups[1] - 1 < MOST_GROUPS_YZ &&
           groups[2] - 1 < MOST_GROUPS_YZ &&
           launch->shared <= (unsigned)launch->function->most_dynamic_shared;
}

static int take_arguments(op *op, const launch *launch) {
    if (!op->size) return 0;
    if (!launch->parameters == !launch->extra) return INVALID_VALUE;
    if (launch->parameters) {
        for (size_t i = 0, offset, size; parameter_of(op->function, i, &offset, &size); i++)
            memcpy(op->arguments + offset, launch->parameters[i], size);
        return 0;
    }
    void *buffer = NULL;
    size_t size = 0;
    for (void **extra = launch->extra; *extra; extra += 2) {
        if (*extra == PARAM_BUFFER_POINTER) buffer = extra[1];
        if (*extra == PARAM_BUFFER_SIZE) size = *(size_t *)extra[1];
    }
    if (!buffer || size != op->size) return INVALID_VALUE;
    memcpy(op->arguments, buffer, size);
    return 0;
}

int kernel_op(op **made, const launch *launch) {
    if (!launch->function) return INVALID_HANDLE;
    size_t size = argument_bytes(launch->function);
    if (!fits(launch) || size > MOST_ARGUMENT_BYTES) return INVALID_VALUE;
    op *kernel = new_op((op){.kind = KERNEL, .function = launch->function, .size = size});
    memcpy(kernel->groups, launch->groups, sizeof kernel->groups);
    memcpy(kernel->block, launch->block, sizeof kernel->block);
    int status = take_arguments(kernel, launch);
    if (status) return free(kernel), status;
    *made = kernel;
    return 0;
}

API cuLaunchKernel(const function *function, unsigned groups_x, unsigned groups_y,
                   unsigned groups_z, unsigned block_x, unsigned block_y, unsigned block_z,
                   unsigned shared, stream *handle, void **parameters, void **extra) {
    CALL(CURRENT);
    launch launch = {.function = function,
                     .groups = {groups_x, groups_y, groups_z},
                     .block = {block_x, block_y, block_z},
                     .shared = shared,
                     .parameters = parameters,
                     .extra = extra};
    op *made;
    TRY(kernel_op(&made, &launch));
    return submit(handle, made);
}

int copy_op(op **made, uint64_t target, uint64_t source, size_t size) {
    memory_type type;
    TRY(classify(target, size, &type));
    TRY(classify(source, size, &type));
    *made = new_op((op){.kind = COPY, .target = target, .source = source, .size = size});
    return 0;
}

/* As in the real driver, the caller waits if the host has to do the copying. */
API cuMemcpyAsync(uint64_t target, uint64_t source, size_t size, stream *handle) {
    CALL(CURRENT);
    if (!current_device_reaches(target) || !current_device_reaches(source)) return INVALID_VALUE;
    op *made;
    TRY(copy_op(&made, target, source, size));
    int into = owner_of(target), out_of = owner_of(source);
    made->crosses = into >= 0 && out_of >= 0 && into != out_of;
    TRY(submit(handle, made));
    memory_type to, from;
    classify(target, size, &to);
    classify(source, size, &from);
    bool on_host = to == PAGEABLE || from == PAGEABLE || (to == HOST && from == HOST);
    return on_host ? wait_for_stream(handle) : 0;
}

/* Whether the device can reach these items. */
static int reachable(uint64_t address, size_t count, size_t width) {
    memory_type type;
    TRY(classify(address, count * width, &type));
    return type == PAGEABLE || address % width ? INVALID_VALUE : 0;
}

static int set(uint64_t target, uint32_t value, size_t count, size_t width, stream *handle) {
    TRY(reachable(target, count, width));
    op fields = {.kind = SET, .target = target, .value = value, .size = count, .width = width};
    return submit(handle, new_op(fields));
}

API cuMemsetD8Async(uint64_t target, uint8_t value, size_t count, stream *handle) {
    CALL(CURRENT);
    return set(target, value, count, sizeof value, handle);
}

API cuMemsetD16Async(uint64_t target, uint16_t value, size_t count, stream *handle) {
    CALL(CURRENT);
    return set(target, value, count, sizeof value, handle);
}

API cuMemsetD32Async(uint64_t target, uint32_t value, size_t count, stream *handle) {
    CALL(CURRENT);
    return set(target, value, count, sizeof value, handle);
}

/* No flags means a write after a fence, or a wait for at least the value. */
static int on_word(op_kind kind, stream *handle, uint64_t word, uint64_t value, unsigned flags) {
    if (flags) return NOT_SUPPORTED;
    TRY(reachable(word, 1, sizeof value));
    return submit(handle, new_op((op){.kind = kind, .target = word, .value = value}));
}

API cuStreamWriteValue64_v2(stream *handle, uint64_t word, uint64_t value, unsigned flags) {
    CALL(CURRENT);
    return on_word(WRITE_VALUE, handle, word, value, flags);
}

API cuStreamWaitValue64_v2(stream *handle, uint64_t word, uint64_t value, unsigned flags) {
    CALL(CURRENT);
    return on_word(WAIT_VALUE, handle, word, value, flags);
}

// A stand-in for rocprofiler, loaded through HSA_TOOLS_LIB. Like that, it:
// - sees only packets whose write index went through ROCr, and holds them until the doorbell;
// - raises a kernel's completion signal by one, and lowers it again later from a thread;
// - ends each copy from the host, which sets no event of the driver's;
// - does not destroy a queue that has an unfinished kernel.
#define AMD_INTERNAL_BUILD
#include "amd_hsa_queue.h"
#include "amd_hsa_signal.h"
#include "hsa_api_trace.h"
#include <atomic>
#include <map>
#include <mutex>
#include <thread>
#include <unistd.h>

namespace {
CoreApiTable core;
AmdExtTable ext;

struct Queue {
    uint64_t claimed = 0, seen = 0;
    std::atomic<int> running{0};
};
std::mutex lock;
auto &queues = *new std::map<const void *, Queue *>;
std::atomic<int> traced{0}, copies{0}, held_destroys{0};
std::atomic<bool> paused{false};

Queue *find(const void *queue) {
    std::lock_guard<std::mutex> guard(lock);
    auto found = queues.find(queue);
    return found == queues.end() ? nullptr : found->second;
}

void await_below(hsa_signal_t signal, hsa_signal_value_t value) {
    do
        usleep(2000); // longer than any waiter spins
    while (core.hsa_signal_load_scacquire_fn(signal) >= value);
}

hsa_status_t create(hsa_agent_t agent, uint32_t size, hsa_queue_type32_t type,
                    void (*callback)(hsa_status_t, hsa_queue_t *, void *), void *data,
                    uint32_t scratch, uint32_t shared, hsa_queue_t **queue) {
    auto status =
        core.hsa_queue_create_fn(agent, size, type, callback, data, scratch, shared, queue);
    std::lock_guard<std::mutex> guard(lock);
    if (!status) queues[*queue] = new Queue;
    return status;
}

hsa_status_t destroy(hsa_queue_t *queue) {
    Queue *state = find(queue);
    held_destroys++;
    while (state && state->running)
        usleep(2000);
    held_destroys--;
    {
        std::lock_guard<std::mutex> guard(lock);
        queues.erase(queue);
    }
    return core.hsa_queue_destroy_fn(queue);
}

void store_index(const hsa_queue_t *queue, uint64_t index) {
    if (Queue *state = find(queue))
        state->claimed = index;
    else
        core.hsa_queue_store_write_index_screlease_fn(queue, index);
}

// rocprofiler would give a signal to a kernel that has none, but the rig forbids changing a packet.
void trace(Queue *state, const hsa_queue_t *queue, uint64_t index, hsa_signal_t signal) {
    if (signal.handle) core.hsa_signal_add_scacq_screl_fn(signal, 1);
    state->running++;
    std::thread([=] {
        while (paused || core.hsa_queue_load_read_index_scacquire_fn(queue) <= index)
            usleep(2000);
        if (signal.handle) core.hsa_signal_subtract_relaxed_fn(signal, 1);
        traced++;
        state->running--;
    }).detach();
}

void store_signal(hsa_signal_t signal, hsa_signal_value_t value) {
    auto *bell = (amd_signal_t *)signal.handle;
    Queue *state = bell->kind == AMD_SIGNAL_KIND_USER ? nullptr : find(bell->queue_ptr);
    if (state && state->seen < state->claimed) {
        auto *queue = (hsa_queue_t *)bell->queue_ptr;
        auto *packets = (hsa_kernel_dispatch_packet_t *)queue->base_address;
        for (; state->seen < state->claimed; state->seen++) {
            auto &packet = packets[state->seen % queue->size];
            if ((packet.header & 0xff) == HSA_PACKET_TYPE_KERNEL_DISPATCH)
                trace(state, queue, state->seen, packet.completion_signal);
        }
        core.hsa_queue_store_write_index_screlease_fn(queue, state->seen);
    }
    core.hsa_signal_store_screlease_fn(signal, value);
}

hsa_status_t copy(void *target, hsa_agent_t target_agent, const void *source,
                  hsa_agent_t source_agent, size_t size, uint32_t count, const hsa_signal_t *needs,
                  hsa_signal_t done) {
    hsa_signal_t own;
    core.hsa_signal_create_fn(1, 0, nullptr, &own);
    std::thread([own, done] {
        await_below(own, 1);
        copies++;
        core.hsa_signal_subtract_screlease_fn(done, 1);
    }).detach();
    return ext.hsa_amd_memory_async_copy_fn(target, target_agent, source, source_agent, size, count,
                                            needs, own);
}
} // namespace

extern "C" {
int traced_kernels() { return traced; }
int traced_copies() { return copies; }
int destroys_held() { return held_destroys; }
void pause_tracing(bool pause) { paused = pause; }

bool OnLoad(HsaApiTable *table, uint64_t, uint64_t, const char *const *) {
    core = *table->core_;
    ext = *table->amd_ext_;
    table->core_->hsa_queue_create_fn = create;
    table->core_->hsa_queue_destroy_fn = destroy;
    table->core_->hsa_queue_store_write_index_screlease_fn = store_index;
    table->core_->hsa_signal_store_screlease_fn = store_signal;
    table->amd_ext_->hsa_amd_memory_async_copy_fn = copy;
    return true;
}

void OnUnload() {}
}

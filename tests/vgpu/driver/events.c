/* KFD events: how a GPU wakes a host thread. One lock guards everything here. */
#include "driver.h"
#include <errno.h>
#include <time.h>

#define MAILBOXES KFD_SIGNAL_EVENT_LIMIT
#define MAX_EVENTS (MAILBOXES + 256) /* the rest are for events without a mailbox */
#define EMPTY_MAILBOX UINT64_MAX

struct event {
    bool used, signaled, auto_reset;
    u32 type;
    u64 age;
};

struct waiter {
    struct waiter *next;
    pthread_cond_t wake;
    struct kfd_event_data *list;
    bool *fired;
    u32 count;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct event events[MAX_EVENTS];
static struct waiter *waiters;
static u64 *mailboxes;
static struct kfd_hsa_memory_exception_data last_fault;

static bool exists(u32 id) { return id < MAX_EVENTS && events[id].used; }

static int fire(u32 id) {
    if (!exists(id)) return EINVAL;
    bool taken = false;
    for (struct waiter *waiter = waiters; waiter; waiter = waiter->next) {
        for (u32 i = 0; i < waiter->count; i++) {
            if (waiter->list[i].event_id != id) continue;
            waiter->fired[i] = taken = true;
            pthread_cond_signal(&waiter->wake);
        }
    }
    events[id].signaled = !(taken && events[id].auto_reset);
    events[id].age++;
    return 0;
}

int event_create(struct kfd_ioctl_create_event_args *args) {
    bool has_mailbox =
        args->event_type == KFD_IOC_EVENT_SIGNAL || args->event_type == KFD_IOC_EVENT_DEBUG_EVENT;
    u32 id = has_mailbox ? 1 : MAILBOXES, end = has_mailbox ? MAILBOXES : MAX_EVENTS;
    pthread_mutex_lock(&lock);
    if (args->event_page_offset) { /* the first call names the buffer that holds the mailboxes */
        mailboxes = memory_host_view(args->event_page_offset);
        memset(mailboxes, 0xff, MAILBOXES * sizeof *mailboxes);
    }
    while (id < end && events[id].used)
        id++;
    if (id < end) {
        events[id] = (struct event){
            .used = true, .auto_reset = args->auto_reset, .type = args->event_type, .age = 1};
        args->event_id = args->event_trigger_data = args->event_slot_index = id;
        args->event_page_offset = has_mailbox;
    }
    pthread_mutex_unlock(&lock);
    return id < end ? 0 : ENOSPC;
}

int event_destroy(u32 id) {
    pthread_mutex_lock(&lock);
    int error = fire(id);
    if (!error) events[id].used = false;
    pthread_mutex_unlock(&lock);
    return error;
}

int event_set(u32 id) {
    pthread_mutex_lock(&lock);
    int error = fire(id);
    pthread_mutex_unlock(&lock);
    return error;
}

int event_reset(u32 id) {
    pthread_mutex_lock(&lock);
    int error = exists(id) ? 0 : EINVAL;
    if (!error) events[id].signaled = false;
    pthread_mutex_unlock(&lock);
    return error;
}

/* From KFD 1.14, the age that the caller last saw leads the union. It is 0 when unused. */
static u64 *seen_age(struct kfd_event_data *data) { return (u64 *)data; }

static bool tracks_age(struct kfd_event_data *data) {
    return events[data->event_id].type == KFD_IOC_EVENT_SIGNAL && *seen_age(data);
}

static int begin_wait(struct waiter *waiter) {
    for (u32 i = 0; i < waiter->count; i++) {
        struct kfd_event_data *data = &waiter->list[i];
        if (!exists(data->event_id)) return EINVAL;
        struct event *event = &events[data->event_id];
        waiter->fired[i] = event->signaled || (tracks_age(data) && *seen_age(data) != event->age);
        if (event->auto_reset) event->signaled = false;
    }
    waiter->next = waiters;
    waiters = waiter;
    return 0;
}

static bool satisfied(const struct waiter *waiter, bool all) {
    u32 fired = 0;
    for (u32 i = 0; i < waiter->count; i++)
        fired += waiter->fired[i];
    return all ? fired == waiter->count : fired > 0;
}

static void end_wait(struct waiter *waiter) {
    struct waiter **link = &waiters;
    while (*link != waiter)
        link = &(*link)->next;
    *link = waiter->next;
    for (u32 i = 0; i < waiter->count; i++) {
        struct kfd_event_data *data = &waiter->list[i];
        if (!waiter->fired[i]) continue;
        if (tracks_age(data)) *seen_age(data) = events[data->event_id].age;
        if (events[data->event_id].type == KFD_IOC_EVENT_MEMORY)
            data->memory_exception_data = last_fault;
    }
}

int event_wait(struct kfd_ioctl_wait_events_args *args) {
    bool fired[args->num_events + 1];
    struct waiter self = {.wake = PTHREAD_COND_INITIALIZER,
                          .list = (struct kfd_event_data *)args->events_ptr,
                          .fired = fired,
                          .count = args->num_events};
    u64 end = now() + args->timeout * MILLISECOND; /* "for ever" becomes 49 days */
    struct timespec deadline = {end / SECOND, end % SECOND};
    pthread_mutex_lock(&lock);
    int error = begin_wait(&self);
    if (!error) {
        bool late = !args->timeout;
        while (!late && !satisfied(&self, args->wait_for_all))
            late = pthread_cond_clockwait(&self.wake, &lock, CLOCK_MONOTONIC, &deadline);
        args->wait_result = satisfied(&self, args->wait_for_all) ? KFD_IOC_WAIT_RESULT_COMPLETE
                                                                 : KFD_IOC_WAIT_RESULT_TIMEOUT;
        end_wait(&self);
    }
    pthread_mutex_unlock(&lock);
    return error;
}

static bool deliver(u32 id) {
    if (LOAD(&mailboxes[id]) == EMPTY_MAILBOX) return false;
    /* An exchange, so that a GPU writing the mailbox just now has its signal's value seen. */
    __atomic_exchange_n(&mailboxes[id], EMPTY_MAILBOX, __ATOMIC_SEQ_CST);
    fire(id);
    return true;
}

/* An interrupt may carry only part of an event's ID, so the mailboxes decide. */
void interrupt_for_firmware(u32 hint) {
    count(INTERRUPTS);
    pthread_mutex_lock(&lock);
    if (mailboxes && !(hint < MAILBOXES && deliver(hint))) {
        for (u32 id = 1; id < MAILBOXES; id++)
            deliver(id);
    }
    pthread_mutex_unlock(&lock);
}

void raise_interrupt(u32 hint) {
    if (settings.drop_interrupts)
        count(INTERRUPTS);
    else
        interrupt_for_firmware(hint);
}

void raise_memory_fault(u32 gpu, u64 address) {
    TRACE("memory fault on GPU %u at %#lx", gpu, address);
    pthread_mutex_lock(&lock);
    last_fault = (struct kfd_hsa_memory_exception_data){
        .failure.NotPresent = 1, .va = address - address % PAGE, .gpu_id = FIRST_GPU_ID + gpu};
    for (u32 id = MAILBOXES; id < MAX_EVENTS; id++) {
        if (events[id].type == KFD_IOC_EVENT_MEMORY) fire(id);
    }
    pthread_mutex_unlock(&lock);
}

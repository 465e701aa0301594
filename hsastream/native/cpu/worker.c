/* The fortified longjmp refuses to leave a fiber's stack. */
#undef _FORTIFY_SOURCE
#include "worker.h"
#include "core/ring.h"
#include <errno.h>
#include <link.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL 102 /* Linux 6.13: a guard that does not split the mapping */
#endif

enum {
    THREAD_STACK_SIZE = 8 << 20,
    SIGNAL_STACK_SIZE = 128 << 10,
    GUARD_SIZE = 64 << 10,    /* whole pages of any size, and what stack probes assume on aarch64 */
    MAPPING_BUDGET = 32 << 10 /* half of the usual vm.max_map_count */
};
#define STACKS_SIZE ((size_t)HS_CPU_MAX_GROUP * HS_CPU_STACK_SIZE)

static const int fault_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
#define FAULT_SIGNALS (sizeof fault_signals / sizeof *fault_signals)

static pthread_mutex_t handlers_lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned handlers_holders;
static bool installed[NSIG];
static struct sigaction earlier[NSIG];
/* A key, because the first use of a thread-local allocates, which a handler must not. */
static pthread_key_t this_worker;
static pthread_once_t key_once = PTHREAD_ONCE_INIT;
static _Atomic uint32_t guard_mappings;

static bool is_function(const struct sigaction *action) {
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static void pass_on(int number, siginfo_t *info, void *context) {
    const struct sigaction *action = &earlier[number];
    if (!is_function(action)) {
        if (action->sa_handler == SIG_IGN && info->si_code <= 0) return;
        signal(number, SIG_DFL);
        raise(number);
    } else if (action->sa_flags & SA_SIGINFO) {
        action->sa_sigaction(number, info, context);
    } else {
        action->sa_handler(number);
    }
}

static void leave_if_unwanted(hs_worker *worker) {
    if (!worker->in_kernel || worker->unwanted != worker->job) return;
    if (worker->in_rpc && !worker->closing) return;
    worker->signal = 0;
    siglongjmp(worker->escape, 1);
}

static void on_interrupt(hs_worker *worker, const ucontext_t *context) {
#if defined(__x86_64__)
    uintptr_t next = context->uc_mcontext.gregs[REG_RIP];
#else
    uintptr_t next = context->uc_mcontext.pc;
#endif
    if (worker->code_start <= next && next < worker->code_end) leave_if_unwanted(worker);
}

static void on_fault(int number, siginfo_t *info, void *context) {
    hs_worker *worker = pthread_getspecific(this_worker);
    if (worker && info->si_code == SI_QUEUE && info->si_value.sival_ptr == worker) {
        on_interrupt(worker, context);
        return;
    }
    /* SI_USER is another process's `kill`, which is not the kernel's doing. */
    if (!worker || !worker->in_kernel || info->si_code == SI_USER) {
        pass_on(number, info, context);
        return;
    }
    worker->signal = number;
    worker->signal_code = info->si_code;
    worker->address = (uintptr_t)info->si_addr;
#if defined(__x86_64__)
    worker->stack_pointer = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RSP];
#else
    worker->stack_pointer = ((ucontext_t *)context)->uc_mcontext.sp;
#endif
    siglongjmp(worker->escape, 1);
}

static void create_key(void) { pthread_key_create(&this_worker, NULL); }

void hs_handlers_hold(void) {
    struct sigaction ours = {.sa_sigaction = on_fault,
                             .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
    pthread_once(&key_once, create_key);
    pthread_mutex_lock(&handlers_lock);
    handlers_holders++;
    for (size_t i = 0; i < FAULT_SIGNALS; i++) {
        int number = fault_signals[i];
        struct sigaction current;
        sigaction(number, NULL, &current);
        /* A handler put on top of ours passes signals down: going above it would make a loop. */
        if (current.sa_sigaction == on_fault || (installed[number] && is_function(&current)))
            continue;
        earlier[number] = current;
        installed[number] = sigaction(number, &ours, NULL) == 0;
    }
    pthread_mutex_unlock(&handlers_lock);
}

void hs_handlers_release(void) {
    pthread_mutex_lock(&handlers_lock);
    handlers_holders--;
    for (size_t i = 0; i < FAULT_SIGNALS && !handlers_holders; i++) {
        int number = fault_signals[i];
        struct sigaction current;
        sigaction(number, NULL, &current);
        if (current.sa_sigaction != on_fault) continue;
        sigaction(number, &earlier[number], NULL);
        installed[number] = false;
    }
    pthread_mutex_unlock(&handlers_lock);
}

static void accept_only_faults(void) {
    sigset_t blocked;
    sigfillset(&blocked);
    for (size_t i = 0; i < FAULT_SIGNALS; i++)
        sigdelset(&blocked, fault_signals[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
}

static void *map_stack(size_t size, int protection) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
    void *address = mmap(NULL, size, protection, flags, -1, 0);
    if (address == MAP_FAILED) return NULL;
    madvise(address, size, MADV_NOHUGEPAGE);
    return address;
}

static void *worker_main(void *argument) {
    hs_worker *worker = argument;
    pthread_setname_np(pthread_self(), "hsastream-cpu");
    pthread_setspecific(this_worker, worker);
    sigaltstack(&worker->signal_stack, NULL);
    accept_only_faults();
    return worker->main(worker->argument);
}

int hs_worker_start(hs_worker *worker, void *(*main)(void *), void *argument) {
    worker->main = main;
    worker->argument = argument;
    worker->signal_stack.ss_size = SIGNAL_STACK_SIZE;
    worker->signal_stack.ss_sp = map_stack(SIGNAL_STACK_SIZE, PROT_READ | PROT_WRITE);
    if (!worker->signal_stack.ss_sp) return errno;

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK_SIZE);
    pthread_attr_setguardsize(&attributes, GUARD_SIZE);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&worker->thread, &attributes, worker_main, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (error) munmap(worker->signal_stack.ss_sp, SIGNAL_STACK_SIZE);
    return error;
}

void hs_worker_join(hs_worker *worker) {
    pthread_join(worker->thread, NULL);
    munmap(worker->signal_stack.ss_sp, SIGNAL_STACK_SIZE);
    if (worker->stacks) munmap(worker->stacks, STACKS_SIZE);
    guard_mappings -= worker->guard_mappings;
}

static char *stack_base(const hs_worker *worker, size_t index) {
    size_t page = sysconf(_SC_PAGESIZE);
    return worker->stacks + (index * HS_CPU_STACK_SIZE + page - 1) / page * page;
}

bool hs_worker_reserve(hs_worker *worker, uint32_t count, bool essential) {
    if (count <= worker->stack_count) return true;
    if (!essential && guard_mappings + 2 * (count - worker->stack_count) > MAPPING_BUDGET)
        return false;
    if (!worker->stacks && !(worker->stacks = map_stack(STACKS_SIZE, PROT_NONE))) return false;
    for (; worker->stack_count < count; worker->stack_count++) {
        char *stack = stack_base(worker, worker->stack_count);
        size_t size = stack_base(worker, worker->stack_count + 1) - stack;
        if (mprotect(stack, size, PROT_READ | PROT_WRITE)) return false;
        if (!madvise(stack, GUARD_SIZE, MADV_GUARD_INSTALL)) continue;
        if (mprotect(stack, GUARD_SIZE, PROT_NONE)) return false;
        worker->guard_mappings += 2;
        guard_mappings += 2;
    }
    return true;
}

/* It may leave a fiber's stack, where AddressSanitizer could not clear this frame's red zones. */
__attribute__((format(printf, 1, 2), no_sanitize_address)) static void fail(const char *format,
                                                                            ...) {
    hs_worker *worker = pthread_getspecific(this_worker);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(worker->reason, sizeof worker->reason, format, arguments);
    va_end(arguments);
    worker->signal = 0;
    siglongjmp(worker->escape, 1);
}

static void sleep_for(uint32_t nanoseconds) {
    leave_if_unwanted(pthread_getspecific(this_worker));
    /* A timer adds some 50 microseconds of slack, so short sleeps only give way. */
    uint64_t deadline = hs_nanoseconds() + nanoseconds;
    if (nanoseconds >= 50000)
        nanosleep(&(struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000}, NULL);
    while (hs_nanoseconds() < deadline)
        sched_yield();
}

typedef struct {
    uintptr_t inside, start, end;
} segment;

static int find_segment(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size;
    segment *found = argument;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *header = &library->dlpi_phdr[i];
        uintptr_t start = library->dlpi_addr + header->p_vaddr;
        if (header->p_type != PT_LOAD || found->inside - start >= header->p_memsz) continue;
        found->start = start;
        found->end = start + header->p_memsz;
        return 1;
    }
    return 0;
}

void hs_worker_interrupt(hs_worker *worker, const void *job, const hs_cpu_kernel *kernel,
                         bool closing) {
    if (worker->job != job) return;
    segment code = {.inside = (uintptr_t)kernel->run};
    dl_iterate_phdr(find_segment, &code);
    worker->code_start = code.start;
    worker->code_end = code.end;
    worker->closing = closing;
    worker->unwanted = job;
    /* Python's faulthandler, which may sit above our handlers, leaves this signal alone. */
    pthread_sigqueue(worker->thread, SIGTRAP, (union sigval){.sival_ptr = worker});
}

static const char *signal_meaning(const hs_worker *worker) {
    bool near_stack = worker->address - worker->stack_pointer + GUARD_SIZE < 2 * GUARD_SIZE;
    switch (worker->signal) {
    case SIGFPE: return "integer division by zero or overflow (SIGFPE)";
    case SIGILL: return "trap or illegal instruction (SIGILL)";
    case SIGTRAP: return "trap (SIGTRAP)";
    case SIGBUS: return "memory fault (SIGBUS)";
    }
    if (worker->signal_code == SI_KERNEL) return "misaligned or wild memory access (SIGSEGV)";
    return near_stack ? "stack overflow (SIGSEGV)" : "memory fault (SIGSEGV)";
}

static void describe_signal(hs_worker *worker) {
    const char *meaning = signal_meaning(worker);
    if (worker->signal_code > 0 && worker->signal_code != SI_KERNEL)
        snprintf(worker->reason, HS_REASON_SIZE, "%s at address 0x%zx", meaning, worker->address);
    else
        snprintf(worker->reason, HS_REASON_SIZE, "%s", meaning);
}

bool hs_worker_run(hs_worker *worker, const void *job, const hs_cpu_kernel *kernel,
                   hs_cpu_work work, uint64_t first, uint64_t end) {
    /* An earlier job may have had this address. */
    atomic_store_explicit(&worker->unwanted, NULL, memory_order_relaxed);
    atomic_store_explicit(&worker->job, job, memory_order_release);
    work.stacks = worker->stacks;
    work.fail = fail;
    work.nanoseconds = hs_nanoseconds;
    work.sleep = sleep_for;
    work.in_rpc = &worker->in_rpc;
    /* Saving the signal mask would cost each launch a system call. */
    if (sigsetjmp(worker->escape, 0)) {
        worker->in_kernel = worker->in_rpc = false;
        worker->job = NULL;
        accept_only_faults();
        if (worker->signal) describe_signal(worker);
        return false;
    }
    worker->in_kernel = true;
    kernel->run(&work, first, end);
    worker->in_kernel = false;
    atomic_store_explicit(&worker->job, NULL, memory_order_release);
    return true;
}

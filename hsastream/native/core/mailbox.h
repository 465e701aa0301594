/* How kernels on `cpu` and `cuda` reach the host: a ring of records in memory that both can see.
 *
 * Any work-item reserves words by adding to `reserved`, waits while that is more than the ring
 * ahead of `consumed`, writes its record, and publishes it by storing the first word last. The
 * event loop alone consumes, in order, zeroing as it goes. Kernels are compiled with this header.
 */
#pragma once

#define HS_MAILBOX_WORDS 32768      /* a power of two */
#define HS_MAILBOX_MOST_WORDS 8192  /* in one record; a longer message is cut */
#define HS_MAILBOX_REPLIES 4096     /* calls in progress; more wait for a slot */
#define HS_MAILBOX_MAGIC 0xd6e8b5a7 /* finds the next record after one that a fault cut short */

typedef unsigned long long hs_word;

/* A record: magic << 32 | kind << 16 | words, then the launch's position, then what follows. */
enum hs_rpc_kind {
    HS_RPC_STDOUT = 1, /* the format and its arguments, as rpc/printf.py's `render_message` takes */
    HS_RPC_STDERR = 2,
    HS_RPC_CALL = 3, /* opcode << 32 | reply slot, then the arguments */
};

/* Only kernels touch this, so it may be in device memory. Zeroed at the start. */
typedef struct {
    hs_word reserved;
    unsigned next_reply, reply_taken[HS_MAILBOX_REPLIES];
} hs_mailbox_senders;

typedef struct hs_mailbox {
    hs_mailbox_senders *senders;
    hs_word padding0[7];
    hs_word consumed;
    hs_word armed; /* the event loop found nothing, and wants a wake-up */
    hs_word padding1[6];
    struct {
        hs_word value, ready;
    } replies[HS_MAILBOX_REPLIES];
    hs_word words[HS_MAILBOX_WORDS];
} hs_mailbox;

#ifndef __cplusplus
/* For a thread of the backend: whether it should now write to the wake descriptor. */
static inline int hs_mailbox_due(hs_mailbox *box) {
    hs_word next = __atomic_load_n(&box->consumed, __ATOMIC_SEQ_CST) % HS_MAILBOX_WORDS;
    return __atomic_load_n(&box->armed, __ATOMIC_SEQ_CST) &&
           __atomic_load_n(&box->words[next], __ATOMIC_SEQ_CST) &&
           __atomic_exchange_n(&box->armed, 0, __ATOMIC_SEQ_CST);
}
#endif

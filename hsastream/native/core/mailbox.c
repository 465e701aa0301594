#include "mailbox.h"
#include "api.h"
#include <string.h>

uint64_t hs_mailbox_size(void) { return sizeof(hs_mailbox); }
uint64_t hs_mailbox_senders_size(void) { return sizeof(hs_mailbox_senders); }

void hs_mailbox_reset(uint64_t address, uint64_t senders) {
    hs_mailbox *box = memset((void *)address, 0, sizeof *box);
    box->senders = (hs_mailbox_senders *)senders;
    __atomic_store_n(&box->armed, 1, __ATOMIC_SEQ_CST);
}

static hs_word look(hs_mailbox *box, hs_word at) {
    return __atomic_load_n(&box->words[at % HS_MAILBOX_WORDS], __ATOMIC_SEQ_CST);
}

static uint64_t record_words(hs_word first) {
    uint64_t words = first & 0xffff;
    return first >> 32 == HS_MAILBOX_MAGIC && words >= 2 && words <= HS_MAILBOX_MOST_WORDS ? words
                                                                                           : 0;
}

uint64_t hs_mailbox_take(uint64_t address, uint64_t *out, uint64_t room, bool salvage) {
    hs_mailbox *box = (hs_mailbox *)address;
    hs_word start = box->consumed, at = start;
    uint64_t count = 0;
    if (!look(box, at)) __atomic_store_n(&box->armed, 1, __ATOMIC_SEQ_CST);
    while (at - start < HS_MAILBOX_WORDS) {
        uint64_t words = record_words(look(box, at));
        if (words ? count + words > room : !salvage) break;
        for (uint64_t word = 0; word < words; word++)
            out[count++] = box->words[(at + word) % HS_MAILBOX_WORDS];
        for (hs_word end = at + (words ? words : 1); at < end; at++)
            __atomic_store_n(&box->words[at % HS_MAILBOX_WORDS], 0, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&box->consumed, at, __ATOMIC_SEQ_CST);
    return count;
}

void hs_mailbox_answer(uint64_t address, uint32_t slot, uint64_t value) {
    hs_mailbox *box = (hs_mailbox *)address;
    box->replies[slot % HS_MAILBOX_REPLIES].value = value;
    __atomic_store_n(&box->replies[slot % HS_MAILBOX_REPLIES].ready, 1, __ATOMIC_RELEASE);
}

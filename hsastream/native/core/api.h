/* The producer's side of a ring. Only the event loop's thread calls these. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct hs_ring hs_ring;

hs_ring *hs_ring_create(uint64_t capacity, uint64_t slab, uint64_t slab_size, int wake_fd);
void hs_ring_destroy(hs_ring *ring);

/* Writes all the packets of an image, or none, and returns the last one's position, or 0 if there
 * is no room. In an image each packet is followed by its `kernarg_size` bytes of arguments, which
 * together fit in a quarter of the slab. With `timed`, the first and last packets are timed. */
uint64_t hs_write(hs_ring *ring, const char *image, uint64_t size, uint64_t alignment, bool timed);
/* Writes a packet that holds the ring until `other` has completed a published position. */
uint64_t hs_write_wait(hs_ring *ring, hs_ring *other, uint64_t position);
/* Hands all that is written to the backend, behind one doorbell. */
void hs_publish(hs_ring *ring);

uint64_t hs_completed(hs_ring *ring);
/* Frees the slots and slab blocks up to a completed position. */
void hs_release(hs_ring *ring, uint64_t position);
/* Asks for a wake-up when `position` completes, in place of any earlier request. */
void hs_wake_at(hs_ring *ring, uint64_t position);
/* Whether `position` completed within the time. */
bool hs_spin(hs_ring *ring, uint64_t position, uint64_t nanoseconds);

/* Says whether anyone can tell when this position ends, as at first anyone can. */
void hs_observe(hs_ring *ring, uint64_t position, bool observed);

bool hs_halted(hs_ring *ring);
/* Asks the backend to stop before any of these positions that it comes to after the delay. */
void hs_recall(hs_ring *ring, uint64_t first, uint64_t last, uint64_t nanoseconds);
/* The position that it has stopped before, or 0. */
uint64_t hs_stopped(hs_ring *ring);
/* Ends the recall of a ring that has stopped, and has it go on. */
void hs_resume(hs_ring *ring);
/* Empties a packet that cannot have started: it is behind a fault or a stop, or a wait for one. */
void hs_cancel(hs_ring *ring, uint64_t position);
uint64_t hs_slab_used(hs_ring *ring);

/* The host's side of mailbox.h. */
uint64_t hs_mailbox_size(void);
uint64_t hs_mailbox_senders_size(void);
/* While no kernel uses it. */
void hs_mailbox_reset(uint64_t mailbox, uint64_t senders);
/* Moves whole records out, and returns the count of words; with none, asks for a wake-up. With
 * `salvage` the kernels have stopped, and the records that they left unfinished are passed over. */
uint64_t hs_mailbox_take(uint64_t mailbox, uint64_t *out, uint64_t room, bool salvage);
void hs_mailbox_answer(uint64_t mailbox, uint32_t slot, uint64_t value);

/* The producer's side of a ring. Only the event loop's thread calls these. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct hs_ring hs_ring;

/* A kernel with its geometry. `image` is the packet, then the kernarg block with its hidden
 * arguments in place; each launch supplies the block's first `explicit_size` bytes. */
typedef struct {
    const char *image;
    uint32_t kernarg_size, explicit_size, alignment;
} hs_plan;

/* A plan with arguments that never change. The rest says where they were last put; start it at 0.
 */
typedef struct {
    const hs_plan *plan;
    const char *arguments;
    const hs_ring *ring;
    uint64_t block;
} hs_bound;

hs_ring *hs_ring_create(uint64_t capacity, uint64_t slab, uint64_t slab_size, int wake_fd);
void hs_ring_destroy(hs_ring *ring);
/* From now on, other threads find no room. Checking that in Python costs a twentieth of a launch.
 */
void hs_ring_reserve_for(hs_ring *ring, uint64_t thread);

/* Each returns the packet's position, or 0 with nothing written when there is no room. */
uint64_t hs_launch(hs_ring *ring, const hs_plan *plan, const char *arguments);
uint64_t hs_launch_timed(hs_ring *ring, const hs_plan *plan, const char *arguments);
/* Shares the kernarg block of its last launch, if that is recent and in this ring. */
uint64_t hs_launch_bound(hs_ring *ring, hs_bound *bound);
/* All behind one doorbell, or none. Their images hold their arguments, which fit in a quarter of
 * the slab: so what a refused call wrote cannot have reached a block that may yet be shared. */
uint64_t hs_launch_all(hs_ring *ring, const hs_plan *plans, uint64_t count);
uint64_t hs_copy(hs_ring *ring, uint64_t target, uint64_t source, uint64_t size, bool timed);
uint64_t hs_fill(hs_ring *ring, uint64_t target, uint64_t size, const char *pattern,
                 uint32_t pattern_size, bool timed);
uint64_t hs_wait(hs_ring *ring, hs_ring *other, uint64_t position);

/* Frees the slots and slab blocks of completed packets, and returns the last completed position. */
uint64_t hs_reap(hs_ring *ring);
uint64_t hs_completed(hs_ring *ring);
/* Asks for a wake-up when `position` completes, in place of any earlier request. */
void hs_wake_at(hs_ring *ring, uint64_t position);
/* Whether `position` completed within the time. */
bool hs_spin(hs_ring *ring, uint64_t position, uint64_t nanoseconds);

bool hs_halted(hs_ring *ring);
/* Empties a packet that cannot have started: it is behind a fault, or behind a wait for one. */
void hs_cancel(hs_ring *ring, uint64_t position);
uint64_t hs_slab_used(hs_ring *ring);

/* The host's side of mailbox.h. */
uint64_t hs_mail_size(void);
uint64_t hs_mail_senders_size(void);
/* While no kernel uses it. */
void hs_mail_reset(uint64_t mailbox, uint64_t senders);
/* Moves whole records out, and returns the count of words; with none, asks for a wake-up. With
 * `salvage` the kernels have stopped, and the records that they left unfinished are passed over. */
uint64_t hs_mail_take(uint64_t mailbox, uint64_t *out, uint64_t room, bool salvage);
void hs_mail_answer(uint64_t mailbox, uint32_t slot, uint64_t value);

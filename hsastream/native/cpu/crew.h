/* Runs a cooperative launch, with a thread for each group, as shared memory is thread-local.
 *
 * The threads may outnumber the cores, so a group that waits sleeps. A crew serves one launch at a
 * time, and that queue's thread only watches. In a checked launch the groups take turns, because
 * the detector has no locks. */
#pragma once
#include "pool.h"

typedef struct hs_crew {
    pthread_mutex_t in_use;
    pthread_mutex_t lock; /* keeps the calling of members from crossing with a stop */
    struct hs_member *members;
    uint32_t member_count;
    _Atomic bool stopping;

    hs_job *job;
    _Atomic uint32_t present;  /* the members that have not finished with the job */
    _Atomic uint32_t progress; /* moves when one fails, and when the last has finished */

    HS_OWN_LINE _Atomic uint32_t news; /* moves when a waiting group may have reason to go on */
    _Atomic uint32_t arrived, barriers_passed;
    struct hs_member *_Atomic returned; /* one whose group has ended, or NULL */
    struct hs_member *_Atomic turn;     /* in a checked launch */
} hs_crew;

void hs_crew_init(hs_crew *crew);
/* False if a group failed. Once the crew is stopping, the launch may be left out. */
bool hs_crew_run(hs_crew *crew, hs_job *job);
/* Another thread may have failed its job, whose groups must then end. */
void hs_crew_interrupt(hs_crew *crew);
void hs_crew_stop(hs_crew *crew);
/* After hs_crew_stop, when no job is running. */
void hs_crew_join(hs_crew *crew);

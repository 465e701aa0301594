/* Sets of facts, each of which says that what `key` did before some clock has been made visible.
 *
 * They are sparse vector clocks. A set is an immutable, counted Patricia tree, so the thousands of
 * flags of a chained scan share nearly all their nodes, and a join visits only what differs. */
#pragma once
#include <stdint.h>

/* 0 is the empty set. When the nodes run out, a set becomes one that has every fact, which can
 * hide a race but never invents one. */
typedef uint32_t hs_facts;
#define HS_ALL_FACTS 1

typedef struct {
    uint64_t key;
    union {
        uint64_t clock;
        hs_facts children[2];
    };
    uint32_t holders;
    uint32_t level; /* how many low bits the keys below it may differ in; 0 for a leaf */
} hs_fact;

typedef struct {
    hs_fact *nodes;
    uint32_t capacity, used;
    hs_facts unused; /* a list through `children[0]` */
} hs_fact_pool;

void hs_facts_join(hs_fact_pool *pool, hs_facts *set, hs_facts other);
void hs_facts_add(hs_fact_pool *pool, hs_facts *set, uint64_t key, uint64_t clock);
void hs_facts_clear(hs_fact_pool *pool, hs_facts *set);
/* 0 if the set has nothing on this key. */
uint64_t hs_facts_clock(const hs_fact_pool *pool, hs_facts set, uint64_t key);

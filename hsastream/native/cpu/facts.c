#include "facts.h"
#include <string.h>

static hs_facts hold(hs_fact_pool *pool, hs_facts set) {
    if (set > HS_ALL_FACTS) pool->nodes[set].holders++;
    return set;
}

static void drop(hs_fact_pool *pool, hs_facts set) {
    hs_fact *node = &pool->nodes[set];
    if (set <= HS_ALL_FACTS || --node->holders) return;
    for (int side = 0; side < 2 && node->level; side++)
        drop(pool, node->children[side]);
    node->children[0] = pool->unused;
    pool->unused = set;
}

static hs_facts make(hs_fact_pool *pool, hs_fact node) {
    hs_facts set = pool->unused;
    if (set)
        pool->unused = pool->nodes[set].children[0];
    else if (HS_ALL_FACTS + 1 + pool->used < pool->capacity)
        set = HS_ALL_FACTS + 1 + pool->used++;
    else
        return HS_ALL_FACTS;
    node.holders = 1;
    pool->nodes[set] = node;
    return set;
}

/* Takes over the children. It is `a` or `b` if either is the same, so that sets stay shared. */
static hs_facts branch(hs_fact_pool *pool, hs_fact node, hs_facts a, hs_facts b) {
    hs_facts set = HS_ALL_FACTS;
    for (int i = 0; i < 2 && set == HS_ALL_FACTS; i++) {
        const hs_fact *old = &pool->nodes[i ? b : a];
        if (old->level == node.level && !memcmp(old->children, node.children, sizeof node.children))
            set = hold(pool, i ? b : a);
    }
    if (set == HS_ALL_FACTS && node.children[0] != set && node.children[1] != set)
        if ((set = make(pool, node)) != HS_ALL_FACTS) return set;
    drop(pool, node.children[0]);
    drop(pool, node.children[1]);
    return set;
}

/* The caller holds the result. */
static hs_facts joined(hs_fact_pool *pool, hs_facts a, hs_facts b) {
    if (a == b || !b || a == HS_ALL_FACTS) return hold(pool, a);
    if (!a || b == HS_ALL_FACTS) return hold(pool, b);
    const hs_fact *high = &pool->nodes[a], *low = &pool->nodes[b];
    if (high->level < low->level) return joined(pool, b, a);
    hs_fact node = {.key = high->key, .level = high->level};
    if ((high->key ^ low->key) >> high->level) {
        node.level = 64 - __builtin_clzll(high->key ^ low->key);
        int side = low->key >> (node.level - 1) & 1;
        node.children[side] = hold(pool, b);
        node.children[!side] = hold(pool, a);
    } else if (!high->level) {
        return hold(pool, high->clock >= low->clock ? a : b);
    } else if (high->level == low->level) {
        for (int side = 0; side < 2; side++)
            node.children[side] = joined(pool, high->children[side], low->children[side]);
    } else {
        int side = low->key >> (node.level - 1) & 1;
        node.children[side] = joined(pool, high->children[side], b);
        node.children[!side] = hold(pool, high->children[!side]);
    }
    return branch(pool, node, a, b);
}

void hs_facts_join(hs_fact_pool *pool, hs_facts *set, hs_facts other) {
    if (!other || other == *set) return;
    hs_facts result = joined(pool, other, *set);
    drop(pool, *set);
    *set = result;
}

void hs_facts_add(hs_fact_pool *pool, hs_facts *set, uint64_t key, uint64_t clock) {
    hs_facts leaf = make(pool, (hs_fact){.key = key, .clock = clock});
    hs_facts_join(pool, set, leaf);
    drop(pool, leaf);
}

void hs_facts_clear(hs_fact_pool *pool, hs_facts *set) {
    drop(pool, *set);
    *set = 0;
}

uint64_t hs_facts_clock(const hs_fact_pool *pool, hs_facts set, uint64_t key) {
    if (set <= HS_ALL_FACTS) return set ? UINT64_MAX : 0;
    const hs_fact *node = &pool->nodes[set];
    while (node->level)
        node = &pool->nodes[node->children[key >> (node->level - 1) & 1]];
    return node->key == key ? node->clock : 0;
}

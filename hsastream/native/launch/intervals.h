/* A set of ranges of bytes that may overlap, each with a Task: a treap, ordered by start. */
#pragma once
#include "launch.h"

typedef struct Interval {
    struct Interval *left, *right;
    Task *task; /* a reference, which the caller counts */
    uint64_t start, end;
    uint64_t reach; /* the greatest end in this subtree */
    uint32_t rank;  /* random, and no lower than that of any below */
} Interval;

/* Returns false to end a walk, or to leave an interval where it is. */
typedef bool Visitor(Interval *interval, void *context);

/* Each returns the new root. */
Interval *insert_interval(Interval *root, Interval *added);
/* Moves those that meet the range, and that `wanted` accepts, to a list that `left` links. */
Interval *take_intervals(Interval *root, uint64_t start, uint64_t end, Visitor *wanted,
                         void *context, Interval **taken);

/* Visits those that meet the range, in order. False if the visitor ended the walk. */
bool visit_intervals(Interval *root, uint64_t start, uint64_t end, Visitor *visit, void *context);
/* One with just this range, whose Task is of this Order; or NULL. */
Interval *find_interval(Interval *root, uint64_t start, uint64_t end, const PyObject *order);

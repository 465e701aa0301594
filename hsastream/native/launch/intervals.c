#include "intervals.h"

/* Whether the key comes before the interval's (-1), is the same, or comes after it (1). */
static int compare(uint64_t start, uint64_t end, const PyObject *order, const Interval *other) {
    if (start != other->start) return start < other->start ? -1 : 1;
    if (end != other->end) return end < other->end ? -1 : 1;
    uintptr_t ours = (uintptr_t)order, theirs = (uintptr_t)other->task->order;
    return (ours > theirs) - (ours < theirs);
}

static bool precedes(const Interval *one, const Interval *other) {
    return compare(one->start, one->end, one->task->order, other) < 0;
}

static Interval *update_reach(Interval *root) {
    root->reach = root->end;
    if (root->left && root->left->reach > root->reach) root->reach = root->left->reach;
    if (root->right && root->right->reach > root->reach) root->reach = root->right->reach;
    return root;
}

/* All of `low` comes before all of `high`. */
static Interval *join(Interval *low, Interval *high) {
    if (!low || !high) return low ?: high;
    if (low->rank > high->rank) {
        low->right = join(low->right, high);
        return update_reach(low);
    }
    high->left = join(low, high->left);
    return update_reach(high);
}

static void split(Interval *root, const Interval *at, Interval **low, Interval **high) {
    if (!root) {
        *low = *high = NULL;
    } else if (precedes(at, root)) {
        split(root->left, at, low, &root->left);
        *high = update_reach(root);
    } else {
        split(root->right, at, &root->right, high);
        *low = update_reach(root);
    }
}

Interval *insert_interval(Interval *root, Interval *added) {
    static uint64_t random = 1;
    random = random * 6364136223846793005 + 1442695040888963407;
    added->rank = random >> 32;
    added->left = added->right = NULL;
    Interval *low, *high;
    split(root, added, &low, &high);
    return join(join(low, update_reach(added)), high);
}

Interval *take_intervals(Interval *root, uint64_t start, uint64_t end, Visitor *wanted,
                         void *context, Interval **taken) {
    if (!root || root->reach <= start) return root;
    root->left = take_intervals(root->left, start, end, wanted, context, taken);
    if (root->start >= end) return update_reach(root);
    bool take = root->end > start && (!wanted || wanted(root, context));
    root->right = take_intervals(root->right, start, end, wanted, context, taken);
    if (!take) return update_reach(root);
    Interval *rest = join(root->left, root->right);
    root->left = *taken;
    *taken = root;
    return rest;
}

bool visit_intervals(Interval *root, uint64_t start, uint64_t end, Visitor *visit, void *context) {
    for (; root && root->reach > start; root = root->right) {
        if (!visit_intervals(root->left, start, end, visit, context)) return false;
        if (root->start >= end) break;
        if (root->end > start && !visit(root, context)) return false;
    }
    return true;
}

Interval *find_interval(Interval *root, uint64_t start, uint64_t end, const PyObject *order) {
    for (int side; root && (side = compare(start, end, order, root));)
        root = side < 0 ? root->left : root->right;
    return root;
}

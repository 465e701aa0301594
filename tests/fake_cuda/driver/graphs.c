/* A graph runs as its ops in a row, on the stream that launches it. Where the edges leave a choice,
 * the node that was added later goes first, so that a missing edge gives a wrong value. */
#include "fake.h"

enum { MEMORYTYPE_HOST = 1 };

typedef struct node {
    graph *owner;
    size_t index;
    op *ops; /* a list: a child graph has any number */
    size_t edges, after[];
} node;

struct graph {
    node **nodes;
    size_t count, room;
};

typedef struct {
    size_t count, *order;
    op **ops;    /* by node */
    point *last; /* the end of its latest launch, which the next one follows */
} executable;

/* CUDA_MEMCPY3D */
typedef struct {
    struct {
        size_t x, y, z, level;
        unsigned type;
        uint64_t host, device, array, reserved;
        size_t pitch, height;
    } source, target;
    size_t width, height, depth;
} copy;

/* Returns where the list goes on. */
static op **clone_ops(op **end, const op *first) {
    for (; first; first = first->next, end = &(*end)->next)
        *end = clone_op(first);
    return end;
}

static void free_ops(op *first) {
    for (op *next; first; first = next) {
        next = first->next;
        free(first);
    }
}

graph *new_graph(void) { return allocate(sizeof(graph)); }

void free_graph(graph *graph) {
    for (size_t i = 0; i < graph->count; i++) {
        free_ops(graph->nodes[i]->ops);
        free(graph->nodes[i]);
    }
    free(graph->nodes);
    free(graph);
}

/* Takes the ops, even if it fails. */
static int add_node(node **made, graph *graph, node *const *after, size_t edges, op *ops) {
    for (size_t i = 0; i < edges; i++) {
        bool valid = after[i] && after[i]->owner == graph;
        for (size_t j = 0; j < i; j++)
            valid &= after[j] != after[i];
        if (!valid) return free_ops(ops), INVALID_VALUE;
    }
    node *added = allocate(sizeof *added + edges * sizeof(size_t));
    *added = (node){graph, graph->count, ops, edges};
    for (size_t i = 0; i < edges; i++)
        added->after[i] = after[i]->index;
    if (graph->count == graph->room) {
        graph->room = 2 * graph->room + 8;
        if (!(graph->nodes = realloc(graph->nodes, graph->room * sizeof added))) abort();
    }
    *made = graph->nodes[graph->count++] = added;
    return 0;
}

void append_node(graph *graph, op *op) {
    node *last = graph->count ? graph->nodes[graph->count - 1] : NULL;
    add_node(&last, graph, &last, last != NULL, op);
}

/* The indices of the nodes, in the order that they run. */
static size_t *schedule(const graph *graph) {
    size_t count = graph->count, placed = 0;
    size_t *order = allocate(count * sizeof *order), *path = allocate(count * sizeof *path);
    size_t *visits = allocate(count * sizeof *visits); /* one for each edge, then one to place it */
    for (size_t root = count; root--;) {
        size_t depth = 0;
        if (!visits[root]) path[depth++] = root;
        while (depth) {
            const node *top = graph->nodes[path[depth - 1]];
            size_t edge = visits[top->index]++;
            if (edge == top->edges)
                order[placed++] = path[--depth];
            else if (!visits[top->after[edge]])
                path[depth++] = top->after[edge];
        }
    }
    free(path);
    free(visits);
    return order;
}

API cuGraphKernelNodeSetAttribute(node *node, int id, const unsigned *value) {
    CALL(SOUND);
    return check_attribute(node->ops, id, value);
}

API cuGraphCreate(graph **made, unsigned flags) {
    CALL(SOUND);
    if (flags) return INVALID_VALUE;
    *made = new_graph();
    return 0;
}

API cuGraphDestroy(graph *graph) {
    CALL(SOUND);
    if (!graph) return INVALID_VALUE;
    free_graph(graph);
    return 0;
}

API cuGraphGetNodes(graph *graph, node **nodes, size_t *count) {
    CALL(SOUND);
    if (!nodes || *count > graph->count) *count = graph->count;
    for (size_t i = 0; nodes && i < *count; i++)
        nodes[i] = graph->nodes[i];
    return 0;
}

API cuGraphAddKernelNode_v2(node **made, graph *graph, node **after, size_t edges,
                            const launch *launch) {
    CALL(CURRENT);
    op *kernel;
    TRY(kernel_op(&kernel, launch));
    return add_node(made, graph, after, edges, kernel);
}

static int row_op(op **made, const copy *copy) {
    if (copy->height != 1 || copy->depth != 1) return NOT_SUPPORTED;
    uint64_t to = copy->target.type == MEMORYTYPE_HOST ? copy->target.host : copy->target.device;
    uint64_t from = copy->source.type == MEMORYTYPE_HOST ? copy->source.host : copy->source.device;
    return copy_op(made, to + copy->target.x, from + copy->source.x, copy->width);
}

API cuGraphAddMemcpyNode(node **made, graph *graph, node **after, size_t edges, const copy *copy,
                         void *context) {
    CALL(SOUND);
    if (!context) return INVALID_VALUE;
    op *row;
    TRY(row_op(&row, copy));
    return add_node(made, graph, after, edges, row);
}

API cuGraphAddChildGraphNode(node **made, graph *parent, node **after, size_t edges, graph *child) {
    CALL(SOUND);
    op *ops = NULL, **end = &ops;
    size_t *order = schedule(child);
    for (size_t i = 0; i < child->count; i++)
        end = clone_ops(end, child->nodes[order[i]]->ops);
    free(order);
    return add_node(made, parent, after, edges, ops);
}

API cuGraphInstantiateWithFlags(executable **made, graph *graph, unsigned long long flags) {
    CALL(CURRENT);
    (void)flags;
    executable *self = *made = allocate(sizeof *self);
    *self = (executable){graph->count, schedule(graph), allocate(graph->count * sizeof(op *)), 0};
    for (size_t i = 0; i < graph->count; i++)
        clone_ops(&self->ops[i], graph->nodes[i]->ops);
    return 0;
}

/* The launches that are already queued have copies, and stay as they are. */
static int replace(executable *self, const node *node, op *fresh) {
    op *old = node->index < self->count ? self->ops[node->index] : NULL;
    if (!old || old->next || old->kind != fresh->kind) return free(fresh), INVALID_VALUE;
    free(old);
    self->ops[node->index] = fresh;
    return 0;
}

API cuGraphExecKernelNodeSetParams_v2(executable *self, node *node, const launch *launch) {
    CALL(CURRENT);
    op *kernel;
    TRY(kernel_op(&kernel, launch));
    return replace(self, node, kernel);
}

API cuGraphExecMemcpyNodeSetParams(executable *self, node *node, const copy *copy, void *context) {
    CALL(SOUND);
    if (!context) return INVALID_VALUE;
    op *row;
    TRY(row_op(&row, copy));
    return replace(self, node, row);
}

API cuGraphLaunch(executable *self, stream *handle) {
    CALL(CURRENT);
    TRY(follow_point(handle, self->last));
    for (size_t i = 0; i < self->count; i++)
        for (const op *each = self->ops[self->order[i]]; each; each = each->next)
            TRY(submit(handle, clone_op(each)));
    return mark_point(handle, &self->last);
}

API cuGraphExecDestroy(executable *self) {
    CALL(SOUND);
    for (size_t i = 0; i < self->count; i++)
        free_ops(self->ops[i]);
    drop_point(self->last);
    free(self->ops);
    free(self->order);
    free(self);
    return 0;
}

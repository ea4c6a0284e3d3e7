/* $summary */
#include "$name.h"

#include <VX/$extension.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_DIMS 8

typedef struct {
    vx_tensor handle;
    vx_size rank, dims[MAX_DIMS], count;
} tensor;

typedef struct {
    vx_graph handle;
    tensor *tensors;
    size_t count;
} graph;

struct ${name}_model {
    vx_context context;
    vx_kernel kernel;
    graph graphs[$graph_count];
    float *results[$result_count];
    int is_built;
    vx_status status; /* the first failure; once there is one, nothing more is asked of the driver */
    char error[512];
};
typedef ${name}_model state;

static int ok(state *s, vx_status status, const char *what) {
    if (s->status == VX_SUCCESS && status != VX_SUCCESS) {
        s->status = status;
        snprintf(s->error, sizeof s->error, "%s (status %d)", what, (int)status);
    }
    return s->status == VX_SUCCESS;
}

/* Going on with an object that failed may crash a driver. */
static int made(state *s, void *object, const char *what) {
    return ok(s, object ? vxGetStatus((vx_reference)object) : VX_FAILURE, what);
}

static void *allocate(state *s, size_t count, size_t size) {
    void *memory = calloc(count, size);
    ok(s, memory ? VX_SUCCESS : VX_ERROR_NO_MEMORY, "out of memory");
    return memory;
}

static int start_graph(state *s, graph *g, size_t count) {
    vx_graph handle;
    if (!(g->tensors = (tensor *)allocate(s, count, sizeof(tensor)))) return 0;
    g->count = count;
    if (made(s, handle = vxCreateGraph(s->context), "vxCreateGraph failed")) g->handle = handle;
    return s->status == VX_SUCCESS;
}

static void release_graph(graph *g) {
    if (g->handle) vxReleaseGraph(&g->handle);
    for (size_t n = 0; n < g->count; n++)
        if (g->tensors[n].handle) vxReleaseTensor(&g->tensors[n].handle);
    free(g->tensors);
    memset(g, 0, sizeof *g);
}

/* For a tensor whose rank and dims are set. With a graph, it is virtual. */
static int create_tensor(state *s, tensor *t, vx_graph scope, vx_enum type, vx_int8 position) {
    vx_tensor handle = scope ? vxCreateVirtualTensor(scope, t->rank, t->dims, type, position)
                             : vxCreateTensor(s->context, t->rank, t->dims, type, position);
    t->count = 1;
    for (vx_size axis = 0; axis < t->rank; axis++) t->count *= t->dims[axis];
    if (made(s, handle, "a tensor cannot be created")) t->handle = handle;
    return s->status == VX_SUCCESS;
}

static int copy(state *s, const tensor *t, const void *memory, vx_size itemsize, vx_enum usage) {
    vx_size start[MAX_DIMS] = {0}, strides[MAX_DIMS];
    if (s->status != VX_SUCCESS) return 0;
    for (vx_size axis = 0; axis < t->rank; axis++) strides[axis] = axis ? strides[axis - 1] * t->dims[axis - 1] : itemsize;
    return ok(s, vxCopyTensorPatch(t->handle, t->rank, start, t->dims, strides, (void *)memory, usage, VX_MEMORY_TYPE_HOST),
              "vxCopyTensorPatch failed");
}

$route
${name}_model *${name}_create(vx_context context, const char *folder) {
    static const size_t sizes[] = {$result_sizes};
    state *s = (state *)calloc(1, sizeof(state));
    if (!s) return NULL;
    s->context = context;
    for (size_t n = 0; n < $result_count; n++) s->results[n] = (float *)allocate(s, sizes[n], sizeof(float));
    s->is_built = made(s, context, "there is no OpenVX context") && build_all(s, folder);
    return s;
}

vx_status ${name}_run(${name}_model *s, $parameters) {
    if (!s->is_built) return s->status;
    s->status = VX_SUCCESS;
$steps
    return VX_SUCCESS;
}

const char *${name}_error(const ${name}_model *s) { return s->status == VX_SUCCESS ? NULL : s->error; }

void ${name}_release(${name}_model *s) {
    if (!s) return;
    for (size_t n = 0; n < $graph_count; n++) release_graph(&s->graphs[n]);
    if (s->kernel) vxReleaseKernel(&s->kernel);
    for (size_t n = 0; n < $result_count; n++) free(s->results[n]);
    free(s);
}

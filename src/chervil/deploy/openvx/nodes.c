#define MAX_RAW 32767

/* Each table of ports, limits or sums ends with an entry that has no message. */
typedef struct { vx_size rank, dims[4]; const vx_int16 *weights; int is_virtual; } tensor_spec;
/* `factor` turns an input into raw Q7.8 values, and those into an output. */
typedef struct { int tensor; float factor; const char *overflow; } port;
/* A tensor has overflowed, or will make its reader do so, once a raw value is this large. */
typedef struct { int tensor, threshold; const char *overflow; } limit;
/* With a layer's input seen as [any][channels][pixels], no partial sum exceeds gain times the largest norm of a pixel,
   plus bias. */
typedef struct { int input, output; size_t channels, pixels; double gain, bias; const char *overflow; } sum;

typedef struct {
    size_t count;
    const tensor_spec *tensors;
    const port *inputs, *outputs;
    const limit *limits;
    const sum *sums;
    int (*add_nodes)(state *s, vx_graph g, const tensor *t, vx_enum policy);
} network;

static int node(state *s, vx_node handle, const char *what) {
    return made(s, handle, what) && ok(s, vxReleaseNode(&handle), what);
}

$networks
static int build(state *s, graph *g, const network *net, vx_enum policy) {
    if (start_graph(s, g, net->count))
        for (size_t n = 0; n < net->count && s->status == VX_SUCCESS; n++) {
            const tensor_spec *spec = &net->tensors[n];
            g->tensors[n].rank = spec->rank;
            memcpy(g->tensors[n].dims, spec->dims, sizeof spec->dims);
            if (create_tensor(s, &g->tensors[n], spec->is_virtual ? g->handle : NULL, VX_TYPE_INT16, 8) && spec->weights)
                copy(s, &g->tensors[n], spec->weights, sizeof(vx_int16), VX_WRITE_ONLY);
        }
    if (s->status == VX_SUCCESS && net->add_nodes(s, g->handle, g->tensors, policy) &&
        ok(s, vxVerifyGraph(g->handle), "vxVerifyGraph failed"))
        return 1;
    release_graph(g);
    return 0;
}

/* Network n is graph 2n. Graph 2n + 1 is its twin that wraps where it saturates, which is built only when needed. */
static int build_all(state *s, const char *folder) {
    (void)folder;
    for (size_t n = 0; n < sizeof networks / sizeof *networks; n++)
        if (!build(s, &s->graphs[2 * n], &networks[n], VX_CONVERT_POLICY_SATURATE)) return 0;
    return 1;
}

static int in_range(state *s, int is_true, const char *overflow) {
    return ok(s, is_true ? VX_SUCCESS : VX_ERROR_INVALID_VALUE, overflow);
}

/* NULL after a failure. The caller frees them. */
static vx_int16 *raw_of(state *s, const tensor *t) {
    vx_int16 *raw = (vx_int16 *)allocate(s, t->count, sizeof(vx_int16));
    if (copy(s, t, raw, sizeof(vx_int16), VX_READ_ONLY)) return raw;
    free(raw);
    return NULL;
}

static int execute(state *s, const graph *g, const network *net, const float *const *inputs) {
    for (const port *p = net->inputs; p->overflow; p++, inputs++) {
        const tensor *t = &g->tensors[p->tensor];
        vx_int16 *raw = (vx_int16 *)allocate(s, t->count, sizeof(vx_int16));
        for (size_t i = 0; i < t->count; i++) {
            float value = rintf((*inputs)[i] * p->factor);
            if (!in_range(s, fabsf(value) <= MAX_RAW, p->overflow)) break;
            raw[i] = (vx_int16)value;
        }
        copy(s, t, raw, sizeof(vx_int16), VX_WRITE_ONLY);
        free(raw);
    }
    return s->status == VX_SUCCESS && ok(s, vxProcessGraph(g->handle), "vxProcessGraph failed");
}

static int may_have_saturated(state *s, const graph *g, const sum *layer) {
    const tensor *t = &g->tensors[layer->input];
    vx_int16 *raw = raw_of(s, t);
    double max_squares = 0;
    for (size_t place = 0; raw && place < t->count / layer->channels; place++) {
        const vx_int16 *x = raw + place / layer->pixels * layer->channels * layer->pixels + place % layer->pixels;
        double squares = 0;
        for (size_t i = 0; i < layer->channels; i++, x += layer->pixels) squares += (double)*x * *x;
        max_squares = fmax(max_squares, squares);
    }
    free(raw);
    return layer->gain * sqrt(max_squares) + layer->bias >= MAX_RAW;
}

/* With a twin, the two must also be equal. */
static void expect_below(state *s, const tensor *t, int threshold, const tensor *twin, const char *overflow) {
    vx_int16 *raw = raw_of(s, t), *others = twin ? raw_of(s, twin) : NULL;
    for (size_t i = 0; i < t->count && s->status == VX_SUCCESS; i++)
        in_range(s, abs(raw[i]) < threshold && (!twin || raw[i] == others[i]), overflow);
    free(raw);
    free(others);
}

static int process(state *s, size_t number, const float *const *inputs, float **outputs) {
    const network *net = &networks[number];
    graph *g = &s->graphs[2 * number], *twin = g + 1;
    int twin_has_run = 0;
    if (!execute(s, g, net, inputs)) return 0;
    /* A sum that wraps is right whatever its partial sums do, so it differs if one of them saturated. */
    for (const sum *x = net->sums; x->overflow; x++) {
        if (!may_have_saturated(s, g, x)) continue;
        if (!twin->handle && !build(s, twin, net, VX_CONVERT_POLICY_WRAP)) return 0;
        if (!twin_has_run++ && !execute(s, twin, net, inputs)) return 0;
        expect_below(s, &g->tensors[x->output], MAX_RAW, &twin->tensors[x->output], x->overflow);
    }
    for (const limit *x = net->limits; x->overflow; x++) expect_below(s, &g->tensors[x->tensor], x->threshold, NULL, x->overflow);
    for (const port *p = net->outputs; p->overflow; p++, outputs++) {
        vx_int16 *raw = raw_of(s, &g->tensors[p->tensor]);
        for (size_t i = 0; raw && i < g->tensors[p->tensor].count; i++) (*outputs)[i] = raw[i] * p->factor;
        free(raw);
    }
    return s->status == VX_SUCCESS;
}

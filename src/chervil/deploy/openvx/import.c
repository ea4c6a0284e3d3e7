/* The specification leaves this name to each vendor. */
#ifndef NNEF_TYPE
#define NNEF_TYPE "nnef"
#endif

enum { INPUTS = $inputs, PARAMETERS = $parameters };

/* Drivers list a parameter's dimensions in either order, so they are asked for. */
static int add_parameter(state *s, vx_node node, vx_uint32 index, vx_size count) {
    tensor *t = &s->graphs[0].tensors[index];
    vx_parameter parameter = vxGetKernelParameterByIndex(s->kernel, index);
    const char *unknown = "the imported kernel does not describe its parameters";
    vx_meta_format meta;
    if (!made(s, parameter, unknown)) return 0;
    if (ok(s, vxQueryParameter(parameter, VX_PARAMETER_META_FORMAT, &meta, sizeof meta), unknown) &&
        ok(s, vxQueryMetaFormatAttribute(meta, VX_TENSOR_NUMBER_OF_DIMS, &t->rank, sizeof t->rank), unknown) &&
        ok(s, t->rank <= MAX_DIMS ? VX_SUCCESS : VX_ERROR_INVALID_DIMENSION, unknown))
        ok(s, vxQueryMetaFormatAttribute(meta, VX_TENSOR_DIMS, t->dims, t->rank * sizeof(vx_size)), unknown);
    vxReleaseParameter(&parameter);
    return s->status == VX_SUCCESS && create_tensor(s, t, NULL, VX_TYPE_FLOAT32, 0) &&
           ok(s, t->count == count ? VX_SUCCESS : VX_ERROR_INVALID_DIMENSION, "the folder holds another model") &&
           ok(s, vxSetParameterByIndex(node, index, (vx_reference)t->handle), "vxSetParameterByIndex failed");
}

static int build_all(state *s, const char *folder) {
    static const vx_size counts[PARAMETERS] = {$counts};
    vx_kernel kernel = vxImportKernelFromURL(s->context, NNEF_TYPE, folder ? folder : ".");
    graph *g = &s->graphs[0];
    vx_node node;
    if (!made(s, kernel, "vxImportKernelFromURL cannot import graph.nnef from the folder")) return 0;
    s->kernel = kernel;
    if (!start_graph(s, g, PARAMETERS)) return 0;
    if (!made(s, node = vxCreateGenericNode(g->handle, kernel), "vxCreateGenericNode failed")) return 0;
    for (vx_uint32 n = 0; n < PARAMETERS && add_parameter(s, node, n, counts[n]); n++) continue;
    vxReleaseNode(&node);
    return s->status == VX_SUCCESS && ok(s, vxVerifyGraph(g->handle), "vxVerifyGraph failed");
}

static int process(state *s, size_t number, const float *const *inputs, float **outputs) {
    graph *g = &s->graphs[number];
    for (size_t n = 0; n < INPUTS; n++) copy(s, &g->tensors[n], inputs[n], sizeof(float), VX_WRITE_ONLY);
    if (s->status == VX_SUCCESS) ok(s, vxProcessGraph(g->handle), "vxProcessGraph failed");
    for (size_t n = INPUTS; n < PARAMETERS; n++) copy(s, &g->tensors[n], outputs[n - INPUTS], sizeof(float), VX_READ_ONLY);
    return s->status == VX_SUCCESS;
}

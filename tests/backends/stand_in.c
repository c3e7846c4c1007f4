/* Stands in for libcuda and cuBLAS, so that the real bindings can be called without a GPU.
 *
 * It aborts when a rule of NVIDIA's documentation is broken. Work is done only when somebody waits for it, so a
 * missing wait shows. It runs no device code: the one kernel that a module has is the tests' `add`.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, NOT_FOUND = 500, NOT_READY = 600 };
typedef enum { DEAD, DEVICE, HOST, STREAM, EVENT, MODULE, GRAPH, EXEC, BLAS } Kind;

typedef struct Object Object;
typedef struct Work {
    void (*run)(const struct Work *);
    struct Work *next;
    Object *object;
    char *to;
    const char *from, *other;
    int64_t count, amount, ta, tb, m, n, k, lda, ldb, ldc, sa, sb, sc;
    float alpha, beta;
} Work;
struct Object {
    Kind kind;
    Object *older, *stream;
    char *bytes;
    size_t size;
    Work *work;
    double time;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Object *newest;
static int context;
static __thread int pushes;

/* For the tests to read and set. */
int live[BLAS + 1], direct_launches, graph_launches, last_priority, last_compute_type;
int contexts_on_this_thread(void) { return pushes; }

#define REQUIRE(rule) ((rule) ? (void)0 : (fprintf(stderr, "%s needs %s\n", __func__, #rule), abort()))
static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define IN_CONTEXT \
    REQUIRE(pushes > 0); \
    __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)

static Object *create(Kind kind) {
    Object *object = calloc(1, sizeof *object);
    *object = (Object){kind, newest};
    live[kind]++;
    return newest = object;
}
static int destroy(Object *object, Kind kind) {
    REQUIRE(object->kind == kind);
    live[kind]--;
    object->kind = DEAD;
    return OK;
}
static Object *holding(Kind kind, const void *start, size_t size) {
    for (Object *o = newest; o; o = o->older)
        if (o->kind == kind && o->bytes <= (char *)start && (char *)start + size <= o->bytes + o->size) return o;
    return NULL;
}
static int enqueue(Object *stream, Work work) {
    REQUIRE(stream->kind == STREAM || stream->kind == GRAPH);
    Work **end = &stream->work;
    while (*end) end = &(*end)->next;
    *end = memcpy(malloc(sizeof work), &work, sizeof work);
    return OK;
}
static void finish(Object *stream) {
    for (Work *work; (work = stream->work); free(work)) work->run(work), stream->work = work->next;
}
static void finish_all(void) {
    for (Object *o = newest; o; o = o->older)
        if (o->kind == STREAM) finish(o);
}

/* The device and its context */
int cuInit(unsigned flags) { return flags ? INVALID_VALUE : OK; }
int driver_version = 13000;
int cuDriverGetVersion(int *version) { return *version = driver_version, OK; }
int cuGetErrorString(int status, const char **text) { return *text = "the stand-in refused", OK; }
int cuGetExportTable(void **table, void *id) { return NOT_FOUND; } /* NVRTC looks for a cache there */
int cuDeviceGetCount(int *count) { return *count = 1, OK; }
int cuDeviceGet(int *device, int index) { return *device = index, OK; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Stand-in"), OK; }
int cuDeviceTotalMem(size_t *size, int device) { return *size = 1 << 30, OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    REQUIRE(attribute == 75 || attribute == 76);
    return *value = attribute == 75 ? 8 : 6, OK;
}
int cuDevicePrimaryCtxRetain(void **handle, int device) { return *handle = &context, OK; }
int cuCtxPushCurrent(void *handle) { return REQUIRE(handle == &context), pushes++, OK; }
int cuCtxPopCurrent(void **handle) { return REQUIRE(pushes > 0), pushes--, *handle = &context, OK; }

int cuCtxSynchronize(void) {
    IN_CONTEXT;
    return finish_all(), OK;
}

/* Memory */
static int allocate(Kind kind, char **address, size_t size) {
    IN_CONTEXT;
    if (!size) return INVALID_VALUE;
    if (size > 1 << 30 || posix_memalign((void **)address, 256, size)) return OUT_OF_MEMORY;
    create(kind)->bytes = memset(*address, 0xff, size);
    newest->size = size;
    return OK;
}
static int release(Kind kind, char *address) {
    IN_CONTEXT;
    finish_all();
    Object *memory = holding(kind, address, 1);
    REQUIRE(memory && memory->bytes == address);
    free(address);
    return destroy(memory, kind);
}
int cuMemAlloc(char **address, size_t size) { return allocate(DEVICE, address, size); }
int cuMemHostAlloc(char **address, size_t size, unsigned flags) { return allocate(HOST, address, size); }
int cuMemFree(char *address) { return release(DEVICE, address); }
int cuMemFreeHost(char *address) { return release(HOST, address); }

static void run_copy(const Work *w) { memcpy(w->to, w->from, w->count); }
static void run_fill(const Work *w) { memset(w->to, w->amount, w->count); }
static int copy(Kind to_kind, char *to, Kind from_kind, const char *from, size_t size, Object *stream) {
    IN_CONTEXT;
    REQUIRE(holding(to_kind, to, size) && holding(from_kind, from, size));
    return enqueue(stream, (Work){run_copy, .to = to, .from = from, .count = size});
}
int cuMemcpyHtoDAsync(char *to, char *from, size_t n, Object *s) { return copy(DEVICE, to, HOST, from, n, s); }
int cuMemcpyDtoHAsync(char *to, char *from, size_t n, Object *s) { return copy(HOST, to, DEVICE, from, n, s); }
int cuMemcpyDtoDAsync(char *to, char *from, size_t n, Object *s) { return copy(DEVICE, to, DEVICE, from, n, s); }
int cuMemsetD8Async(char *to, unsigned char value, size_t size, Object *stream) {
    IN_CONTEXT;
    REQUIRE(holding(DEVICE, to, size));
    return enqueue(stream, (Work){run_fill, .to = to, .count = size, .amount = value});
}

/* Streams and events */
int cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    IN_CONTEXT;
    return *least = 0, *greatest = -5, OK;
}
int cuStreamCreateWithPriority(Object **stream, unsigned flags, int priority) {
    IN_CONTEXT;
    REQUIRE(flags == 1); /* non-blocking: or the default stream's work would spoil its captures */
    return last_priority = priority, *stream = create(STREAM), OK;
}
int cuStreamDestroy(Object *stream) {
    IN_CONTEXT;
    return finish(stream), destroy(stream, STREAM);
}
static void run_record(const Work *w) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    w->object->time = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}
static void run_wait(const Work *w) { finish(w->object); }
int cuEventCreate(Object **event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(!(flags & 2)); /* which turns timing off */
    return *event = create(EVENT), OK;
}
int cuEventRecord(Object *event, Object *stream) {
    IN_CONTEXT;
    REQUIRE(event->kind == EVENT);
    event->stream = stream;
    return enqueue(stream, (Work){run_record, .object = event});
}
int cuEventQuery(Object *event) {
    IN_CONTEXT;
    REQUIRE(event->kind == EVENT);
    return event->time ? OK : (finish(event->stream), NOT_READY);
}
int cuEventSynchronize(Object *event) {
    IN_CONTEXT;
    REQUIRE(event->kind == EVENT);
    return finish(event->stream), OK;
}
int cuEventElapsedTime(float *milliseconds, Object *start, Object *end) {
    IN_CONTEXT;
    REQUIRE(start->kind == EVENT && end->kind == EVENT);
    return start->time && end->time ? (*milliseconds = end->time - start->time, OK) : NOT_READY;
}
int cuStreamWaitEvent(Object *stream, Object *event, unsigned flags) {
    IN_CONTEXT;
    return enqueue(stream, (Work){run_wait, .object = event->stream});
}
int cuEventDestroy(Object *event) {
    IN_CONTEXT;
    return destroy(event, EVENT);
}

/* Modules. The handle of a function is its module's. */
int cuModuleLoadData(Object **module, const char *image) {
    IN_CONTEXT;
    return strncmp(image, "\177ELF", 4) ? INVALID_IMAGE : (*module = create(MODULE), OK);
}
int cuModuleGetFunction(Object **function, Object *module, const char *name) {
    IN_CONTEXT;
    REQUIRE(module->kind == MODULE);
    return strcmp(name, "add") ? NOT_FOUND : (*function = module, OK);
}
int cuModuleUnload(Object *module) {
    IN_CONTEXT;
    finish_all();
    for (Object *o = newest; o; o = o->older)
        for (Work *w = o->kind == EXEC ? o->work : NULL; w; w = w->next) REQUIRE(w->object != module);
    return destroy(module, MODULE);
}
static void run_add(const Work *w) {
    for (int64_t i = 0; i < w->count; i++) ((int64_t *)w->to)[i] = ((int64_t *)w->from)[i] + w->amount;
}
int cuLaunchKernel(Object *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, Object *stream, void **arguments, void **extra) {
    IN_CONTEXT;
    REQUIRE(function->kind == MODULE && gy * gz * by * bz == 1 && !shared && !extra);
    if (!gx || !bx || bx > 1024) return INVALID_VALUE;
    Work work = {run_add, .object = function, .count = (int64_t)gx * bx, .to = *(char **)arguments[0],
                 .from = *(char **)arguments[1], .amount = *(int64_t *)arguments[2]};
    REQUIRE(holding(DEVICE, work.to, work.count * 8) && holding(DEVICE, work.from, work.count * 8));
    direct_launches += stream->kind == STREAM;
    return enqueue(stream, work);
}

/* Graphs */
/* There is no capture, during which another thread's wait for the device would fail. A node is its number. */
typedef struct {
    Object *function;
    unsigned gx, gy, gz, bx, by, bz, shared;
    void **arguments, **extra, *kernel, *context;
} Node;
int cuGraphCreate(Object **graph, unsigned flags) {
    IN_CONTEXT;
    return REQUIRE(!flags), *graph = create(GRAPH), OK;
}
int cuGraphAddKernelNode(size_t *node, Object *graph, const size_t *earlier, size_t count, const Node *n) {
    REQUIRE(graph->kind == GRAPH && !n->kernel && !n->context);
    REQUIRE(graph->size ? count == 1 && *earlier == graph->size : !count); /* or kernels would run at once */
    *node = ++graph->size;
    return cuLaunchKernel(n->function, n->gx, n->gy, n->gz, n->bx, n->by, n->bz, n->shared, graph, n->arguments,
                          n->extra);
}
int cuGraphInstantiateWithFlags(Object **exec, Object *graph, unsigned long long flags) {
    IN_CONTEXT;
    REQUIRE(graph->kind == GRAPH && !flags);
    return *exec = create(EXEC), newest->work = graph->work, OK;
}
static void run_graph(const Work *w) {
    for (w = w->object->work; w; w = w->next) w->run(w);
}
int cuGraphLaunch(Object *exec, Object *stream) {
    IN_CONTEXT;
    REQUIRE(exec->kind == EXEC);
    return graph_launches++, enqueue(stream, (Work){run_graph, .object = exec});
}
int cuGraphDestroy(Object *graph) {
    IN_CONTEXT;
    return destroy(graph, GRAPH);
}
int cuGraphExecDestroy(Object *exec) {
    IN_CONTEXT;
    return destroy(exec, EXEC);
}

/* The bindings ask for every function by its name without a version. */
void *dlopen(const char *, int), *dlsym(void *, const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = dlsym(dlopen("libcuda.so.1", 1), name);
    if (status) *status = !*function;
    return OK;
}

/* cuBLAS, which is column-major */
const char *cublasGetStatusName(int status) { return "CUBLAS_STATUS_INVALID_VALUE"; }
int cublasCreate_v2(Object **handle) {
    IN_CONTEXT;
    return *handle = create(BLAS), OK;
}
int cublasDestroy_v2(Object *handle) {
    IN_CONTEXT;
    return finish_all(), destroy(handle, BLAS);
}
int cublasSetStream_v2(Object *handle, Object *stream) {
    IN_CONTEXT;
    REQUIRE(handle->kind == BLAS && stream->kind == STREAM);
    return handle->stream = stream, handle->bytes = NULL, OK; /* it resets the workspace */
}
int cublasSetWorkspace_v2(Object *handle, char *workspace, size_t size) {
    IN_CONTEXT;
    REQUIRE(handle->kind == BLAS && holding(DEVICE, workspace, size) && (uintptr_t)workspace % 256 == 0);
    return handle->bytes = workspace, handle->size = size, OK;
}
static void run_gemm(const Work *w) {
    for (int64_t batch = 0; batch < w->count; batch++) {
        const float *a = (float *)w->from + batch * w->sa, *b = (float *)w->other + batch * w->sb;
        for (int64_t j = 0; j < w->n; j++)
            for (int64_t i = 0; i < w->m; i++) {
                float sum = 0, *c = (float *)w->to + batch * w->sc + i + j * w->ldc;
                for (int64_t l = 0; l < w->k; l++)
                    sum += a[w->ta ? l + i * w->lda : i + l * w->lda] * b[w->tb ? j + l * w->ldb : l + j * w->ldb];
                *c = w->alpha * sum + (w->beta ? w->beta * *c : 0);
            }
    }
}
int cublasGemmStridedBatchedEx_64(Object *handle, int ta, int tb, int64_t m, int64_t n, int64_t k,
                                  const float *alpha, const char *a, int a_type, int64_t lda, long long sa,
                                  const char *b, int b_type, int64_t ldb, long long sb, const float *beta, char *c,
                                  int c_type, int64_t ldc, long long sc, int64_t batch, int compute, int algorithm) {
    IN_CONTEXT;
    REQUIRE(handle->kind == BLAS && holding(DEVICE, handle->bytes, handle->size));
    REQUIRE(!a_type && !b_type && !c_type && algorithm == -1 && (ta | tb) < 2);
    if (m < 0 || n < 0 || k < 0 || lda < (ta ? k : m) || ldb < (tb ? n : k) || ldc < m) return 7;
    REQUIRE(lda && ldb && ldc && holding(DEVICE, c, 4 * ((batch - 1) * sc + (n - 1) * ldc + m)));
    last_compute_type = compute;
    return enqueue(handle->stream, (Work){run_gemm, NULL, NULL, c, a, b, batch, 0, ta, tb, m, n, k, lda, ldb, ldc,
                                          sa, sb, sc, *alpha, *beta});
}

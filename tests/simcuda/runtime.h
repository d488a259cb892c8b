/* The CUDA runtime and driver. A function names only the leading arguments that it needs. */
#include <dlfcn.h>
#include <driver_types.h>

#define SUCCEEDS(name) int name(void) { return 0; }
#define GIVES(name, type, value) int name(type *out) { return *out = (value), 0; }
#define STARTED if (start()) return start()

enum { CONTEXT_BYTES = 520 << 20, MAX_BLOCKS = 1 << 14, MAX_KERNELS = 1 << 18, SMS = 132, HOST = -1 };

/* Devices and contexts. An ordinal is CUDA's number for a device, and a `gpu` is the board's. */

static int visible[MAX_GPUS], visible_count, is_forked, has_context[MAX_GPUS];
static int64_t allocated[MAX_GPUS];
static Stream default_stream[MAX_GPUS];
static __thread int ordinal, is_bound;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

static void note_fork(void) { is_forked = 1; }

static void start_once(void) {
    if (open_boards("nvidia")) return;
    shared = map_file("timeline", sizeof(Shared));
    pthread_atfork(0, 0, note_fork);
    char *list = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7"), *end;
    for (char *name; (name = strsep(&list, ",")) && *name && visible_count < MAX_GPUS;) {
        unsigned long gpu = strtoul(name, &end, 10);
        if (end == name) gpu = strncmp(name, "GPU-a", 5) ? MAX_GPUS : name[5] - '0';
        if (gpu >= board_count) break;
        visible[visible_count++] = default_stream[gpu].gpu = gpu;
    }
}

static int start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
    return is_forked ? cudaErrorInitializationError : visible_count ? 0 : cudaErrorNoDevice;
}

static void use_memory(int gpu, int64_t bytes) {
    Board *b = &boards[gpu];
    lock_boards();
    allocated[gpu] += bytes, b->memory_used += bytes;
    if (bytes > 0 && b->pid != getpid()) { /* A board lists two processes, of which `pid` holds the memory. */
        if (b->pid && 2 * allocated[gpu] <= b->memory_used) b->other_pid = getpid();
        else b->other_pid = b->pid ?: b->other_pid, b->pid = getpid();
    }
    unlock_boards();
}

/* The current GPU. Like the real runtime, most calls make a context there if there is none. */
#define context() context_for(__func__)
static int context_for(const char *call) {
    if (start()) fprintf(stderr, "simcuda: %s with no device, or in a forked process\n", call), abort();
    int gpu = visible[ordinal];
    is_bound = 1;
    if (!has_context[gpu] && !__atomic_exchange_n(&has_context[gpu], 1, __ATOMIC_SEQ_CST)) {
        char path[4096];
        snprintf(path, sizeof path, "%s/contexts", getenv("SIMCUDA_STATE"));
        FILE *log = fopen(path, "a");
        fprintf(log, "%d %d %s %s\n", gpu, getpid(), getenv("RANK") ?: "-", call), fclose(log);
        usleep(300000);
        use_memory(gpu, CONTEXT_BYTES);
    }
    return gpu;
}

__attribute__((destructor)) static void close_contexts(void) {
    for (int gpu = 0; gpu < MAX_GPUS && !is_forked; gpu++)
        if (has_context[gpu]) use_memory(gpu, -allocated[gpu]);
}

int cuInit(void) { return start(); }
int cudaGetDeviceCount(int *out) { *out = start() ? 0 : visible_count; return start(); }
int cudaGetDevice(int *out) { STARTED; return *out = ordinal, 0; }
int cudaSetDevice(int to) { STARTED; return to < 0 || to >= visible_count ? cudaErrorInvalidDevice : (ordinal = to, context(), 0); }
int cudaDeviceGetPCIBusId(char *out, int size, int of) { return snprintf(out, size, "0000:%02X:00.0", pci_bus(&boards[visible[of]])), 0; }
int cuDeviceGet(int *out, int of) { return *out = of, start(); }
int cuDeviceGetCount(int *out) { return cudaGetDeviceCount(out); }
int cuDevicePrimaryCtxGetState(int of, unsigned *flags, int *is_active) { return *flags = 0, *is_active = has_context[visible[of]], 0; }
int cuDevicePrimaryCtxRetain(intptr_t *out, int of) { return *out = of + 1, 0; }
int cuCtxSetCurrent(intptr_t handle) { return handle ? cudaSetDevice(handle - 1) : (is_bound = 0); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return context(), *least = 0, *greatest = -5, 0; }
int cuGetErrorString(int code, const char **out) { return *out = "simulated CUDA error", 0; }
const char *cudaGetErrorName(int code) { return "cudaErrorSimulated"; }
const char *cudaGetErrorString(int code) {
    if (code == cudaErrorStreamCaptureUnsupported) return "operation not permitted when stream is capturing";
    if (code == cudaErrorStreamCaptureInvalidated) return "operation failed due to a previous error during capture";
    return code == cudaErrorMemoryAllocation ? "out of memory" : "simulated CUDA error";
}
int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, uint64_t flags, int *status) {
    *out = strstr(name, "cuLogs") ? 0 : dlsym(RTLD_DEFAULT, name);
    return status && (*status = !*out), 0;
}
GIVES(cuCtxGetCurrent, intptr_t, is_bound ? ordinal + 1 : 0) GIVES(cuCtxGetDevice, int, ordinal)
GIVES(cudaDriverGetVersion, int, 13000) GIVES(cudaRuntimeGetVersion, int, 13000) GIVES(cuDriverGetVersion, int, 13000)
GIVES(cudaDeviceCanAccessPeer, int, 1)
SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError) SUCCEEDS(cudaDeviceEnablePeerAccess)
SUCCEEDS(cudaProfilerStart) SUCCEEDS(cudaProfilerStop)

int cudaGetDeviceProperties(struct cudaDeviceProp *p, int of) {
    STARTED;
    if (of < 0 || of >= visible_count) return cudaErrorInvalidDevice;
    int gpu = visible[of];
    *p = (struct cudaDeviceProp){
        .uuid = {{0xa0 + gpu, 0, 0, 0, 0x51, 0x57, 0x4e, 0x56, 0x80, 0, 0, 0, 0, 0, 0, gpu}}, .pciBusID = pci_bus(&boards[gpu]),
        .major = 9, .totalGlobalMem = MEMORY_BYTES, .multiProcessorCount = SMS, .warpSize = 32, .l2CacheSize = 50 << 20,
        .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT_MAX, 65535, 65535},
        .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32, .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10,
        .sharedMemPerMultiprocessor = 228 << 10, .memoryBusWidth = 5120, .unifiedAddressing = 1, .cooperativeLaunch = 1};
    return strcpy(p->name, boards[gpu].name), 0;
}

int cudaDeviceGetAttribute(int *out, int attribute, int of) {
    static const int values[256] = {
        [cudaDevAttrMaxThreadsPerBlock] = 1024, [cudaDevAttrMaxGridDimX] = INT_MAX, [cudaDevAttrWarpSize] = 32,
        [cudaDevAttrMaxSharedMemoryPerBlock] = 48 << 10, [cudaDevAttrMaxSharedMemoryPerBlockOptin] = 227 << 10,
        [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = 228 << 10, [cudaDevAttrMaxRegistersPerBlock] = 65536,
        [cudaDevAttrMultiProcessorCount] = SMS, [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
        [cudaDevAttrComputeCapabilityMajor] = 9, [cudaDevAttrClockRate] = 1980000,
        [cudaDevAttrMemoryClockRate] = 2619000, [cudaDevAttrGlobalMemoryBusWidth] = 5120};
    return *out = values[attribute & 255], start();
}
int cuDeviceGetAttribute(int *out, int attribute, int of) { return cudaDeviceGetAttribute(out, attribute, of); }

/* Streams, events and graphs. */

static Stream *stream_of(Stream *handle) { return (uintptr_t)handle > 2 ? handle : &default_stream[context()]; }
static void *copy_of(const void *from, size_t bytes) { return memcpy(malloc(bytes), from, bytes); }

/* A query or a wait fails, and spoils the capture, in the capturing thread. In the default mode it does so in any thread. */
enum { MAX_CAPTURES = 64 };
static Graph *captures[MAX_CAPTURES]; /* the latest ones */
static __thread int capture_mode = cudaStreamCaptureModeGlobal;

static int spoils_capture(void) {
    int has_spoilt = 0;
    for (int i = 0; i < MAX_CAPTURES && capture_mode != cudaStreamCaptureModeRelaxed; i++) {
        Graph *graph = captures[i];
        if (!graph || !graph->is_open || graph->mode == cudaStreamCaptureModeRelaxed) continue;
        int is_global = graph->mode == cudaStreamCaptureModeGlobal && capture_mode == cudaStreamCaptureModeGlobal;
        if (is_global || pthread_equal(graph->thread, pthread_self())) has_spoilt = graph->is_spoilt = 1;
    }
    return has_spoilt;
}
#define OUTSIDE_CAPTURE if (spoils_capture()) return cudaErrorStreamCaptureUnsupported

int cudaThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    return capture_mode = *mode, *mode = before, 0;
}

int cudaStreamCreateWithPriority(Stream **out, unsigned flags, int priority) { return *out = copy_of(&(Stream){context(), priority}, sizeof **out), 0; }
int cudaStreamCreateWithFlags(Stream **out) { return cudaStreamCreateWithPriority(out, 0, 0); }
int cudaStreamCreate(Stream **out) { return cudaStreamCreateWithFlags(out); }
int cudaStreamGetPriority(Stream *s, int *out) { return *out = stream_of(s)->priority, 0; }
int cudaStreamQuery(Stream *s) { OUTSIDE_CAPTURE; return has_passed(stream_of(s)->last) ? 0 : cudaErrorNotReady; }
int cudaStreamSynchronize(Stream *s) {
    OUTSIDE_CAPTURE;
    return capture_of(s = stream_of(s)) ? cudaErrorStreamCaptureUnsupported : (wait_for(s->last), 0);
}
int cudaDeviceSynchronize(void) {
    OUTSIDE_CAPTURE;
    int gpu = context();
    for (int64_t last = next_id, id = last > QUEUE_DEPTH ? last - QUEUE_DEPTH : 1; id < last; id++)
        if (ring[id % RING].gpu == gpu) wait_for(id);
    return 0;
}

static double stamp(Op *op, double start) {
    Event *event = op->owner;
    if (op->id >= event->op) event->time = start;
    return start;
}
int cudaEventCreateWithFlags(Event **out) { return *out = copy_of(&(Event){context()}, sizeof **out), 0; }
int cudaEventCreate(Event **out) { return cudaEventCreateWithFlags(out); }
int cudaEventDestroy(Event *event) { return has_passed(event->op) ? free(event) : (void)0, 0; }
int cudaEventRecord(Event *event, Stream *s) {
    if ((s = stream_of(s))->gpu != event->gpu) return cudaErrorInvalidResourceHandle;
    return event->graph = capture_of(s), event->op = enqueue(s, (Op){.run = stamp, .owner = event}), 0;
}
int cudaEventRecordWithFlags(Event *event, Stream *s) { return cudaEventRecord(event, s); }
int cudaEventQuery(Event *event) { OUTSIDE_CAPTURE; return has_passed(event->op) ? 0 : cudaErrorNotReady; }
int cudaEventSynchronize(Event *event) { OUTSIDE_CAPTURE; return wait_for(event->op), 0; }
int cudaEventElapsedTime(float *ms, Event *from, Event *to) {
    if (from->gpu != to->gpu) return cudaErrorInvalidResourceHandle;
    return *ms = (to->time - from->time) * 1e3, cudaEventQuery(from) ?: cudaEventQuery(to);
}
int cudaStreamWaitEvent(Stream *s, Event *event) {
    if (event->graph && event->graph->is_open) stream_of(s)->graph = event->graph;
    return enqueue(stream_of(s), (Op){.also_after = event->op}), 0;
}

int cudaStreamBeginCapture(Stream *s, int mode) {
    static unsigned long long last_id;
    Graph graph = {.id = ++last_id, .is_open = 1, .mode = mode, .thread = pthread_self()};
    return stream_of(s)->graph = captures[graph.id % MAX_CAPTURES] = copy_of(&graph, sizeof graph), 0;
}
int cudaStreamEndCapture(Stream *s, Graph **out) {
    Graph *graph = stream_of(s)->graph;
    graph->is_open = 0;
    *out = graph->is_spoilt ? 0 : graph;
    return graph->is_spoilt ? cudaErrorStreamCaptureInvalidated : 0;
}
int cudaStreamGetCaptureInfo(Stream *s, int *status, unsigned long long *id, Graph **out) {
    Graph *graph = capture_of(stream_of(s));
    if (graph && id) *id = graph->id;
    if (graph && out) *out = graph;
    return *status = !!graph, 0;
}
int cudaStreamIsCapturing(Stream *s, int *status) { return cudaStreamGetCaptureInfo(s, status, 0, 0); }
int cudaGraphGetNodes(Graph *graph, void **nodes, size_t *count) { return *count = !nodes && graph->work.seconds > 0, 0; }
int cudaGraphInstantiateWithFlags(Graph **out, Graph *graph) { return *out = graph, 0; }
int cudaGraphLaunch(Graph *graph, Stream *s) { return launch_work(stream_of(s), graph->work); }
SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy)

/* Memory is the host's, mapped lazily. Only copies of up to REAL_BYTES move data. */

typedef struct { char *base; size_t bytes; int gpu, ordinal; } Block;
static Block blocks[MAX_BLOCKS];
static int block_count;

static int add_block(void *base, size_t bytes, int gpu) {
    pthread_mutex_lock(&table_lock);
    int is_full = base == MAP_FAILED || block_count == MAX_BLOCKS;
    if (!is_full) blocks[block_count++] = (Block){base, bytes, gpu, ordinal};
    pthread_mutex_unlock(&table_lock);
    return is_full ? cudaErrorMemoryAllocation : 0;
}

static Block find_block(const void *address, int removes) {
    Block found = {0};
    pthread_mutex_lock(&table_lock);
    for (Block *each = blocks; each < blocks + block_count && !found.base; each++)
        if ((size_t)((char *)address - each->base) < each->bytes) {
            found = *each;
            if (removes) *each = blocks[--block_count];
        }
    pthread_mutex_unlock(&table_lock);
    return found;
}

static int allocate(void **out, size_t bytes, int gpu) {
    *out = mmap(0, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise(*out, bytes + 1, MADV_DONTFORK);
    return add_block(*out, bytes + 1, gpu);
}

int cudaMemGetInfo(size_t *left, size_t *total) { return *total = MEMORY_BYTES, *left = *total - boards[context()].memory_used, 0; }
int cudaHostAlloc(void **out, size_t bytes) { STARTED; return context(), allocate(out, bytes, HOST); }
int cudaHostRegister(void *base, size_t bytes) { return context(), add_block(base, bytes, HOST); }
int cudaHostUnregister(void *base) { return find_block(base, 1), 0; }
int cudaMalloc(void **out, size_t bytes) {
    STARTED;
    int gpu = context();
    if (boards[gpu].memory_used + bytes > MEMORY_BYTES || allocate(out, bytes, gpu)) return cudaErrorMemoryAllocation;
    return use_memory(gpu, bytes), 0;
}
int cudaFree(void *base) {
    STARTED;
    cudaDeviceSynchronize();
    Block block = find_block(base, 1);
    if (block.base && block.gpu != HOST) use_memory(block.gpu, 1 - block.bytes);
    return block.base ? munmap(base, block.bytes) : 0;
}
int cudaFreeHost(void *base) { return cudaFree(base); }
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *address) {
    Block block = find_block(address, 0);
    int type = !block.base ? cudaMemoryTypeUnregistered : block.gpu == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    return *out = (struct cudaPointerAttributes){type, block.ordinal, address, address}, start();
}
int cuPointerGetAttribute(void **out, int attribute, void *address) { return *out = address, attribute != 3; } /* the device's address */

static double move(Op *op, double start) {
    if (op->bytes <= REAL_BYTES) memmove(op->to, op->from, op->bytes);
    free(op->owner);
    return start + op->work.seconds;
}

static double fill(Op *op, double start) {
    for (size_t at = 0; at < op->bytes && op->bytes <= REAL_BYTES / 64; at += op->type) memcpy((char *)op->to + at, &op->value, op->type);
    return start + op->work.seconds;
}

/* A copy over PCIe is no kernel, and does not count as busy. With pageable memory it blocks the host, unless it is a small upload. */
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, Stream *s) {
    Block source = find_block(from, 0), target = find_block(to, 0);
    int is_pageable = !source.base || !target.base, is_staged = !source.base && bytes <= 65536;
    Op op = {.run = move, .to = to, .from = from, .bytes = bytes};
    s = stream_of(s);
    if (is_staged) op.from = op.owner = copy_of(from, bytes);
    if (!is_pageable && source.gpu != HOST && target.gpu != HOST) op.is_kernel = 1, op.work = work_of(s->gpu, 0, 1, 2.0 * bytes);
    else op.work.seconds = (5e-6 + bytes / (is_pageable ? 12e9 : 50e9)) / shared->speed;
    int64_t id = enqueue(s, op);
    if (is_pageable && !is_staged) wait_for(id);
    return 0;
}
int cudaMemcpy(void *to, const void *from, size_t bytes, int kind) { return cudaMemcpyAsync(to, from, bytes, kind, 0), cudaStreamSynchronize(0); }
int cudaMemcpyPeerAsync(void *to, int a, const void *from, int b, size_t bytes, Stream *s) { return cudaMemcpyAsync(to, from, bytes, 0, s); }
int cudaMemcpy2DAsync(void *to, size_t a, void *from, size_t b, size_t width, size_t height, int kind, Stream *s) {
    return launch_work(stream_of(s), work_of(stream_of(s)->gpu, 0, 1, 2.0 * width * height));
}
int cudaMemsetAsync(void *to, int value, size_t bytes, Stream *s) {
    s = stream_of(s);
    return enqueue(s, (Op){.is_kernel = 1, .work = work_of(s->gpu, 0, 1, bytes), .run = fill, .to = to, .bytes = bytes, .value = value, .type = 1}), 0;
}
int cudaMemset(void *to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, 0); }

/* Kernels are timed by their launch dimensions. Only those are run whose results torch needs to go on: small fills
 * (GradScaler's flags), and sums and comparisons of one int64 (the sizes in collectives of Python objects). */

enum { UNSEEN, PLAIN, FILL, ADD_CONSTANT, ADD, COMPARE, SUM, REDUCE, ELEMENTWISE, FOREACH, ATTENTION, SPIN };
typedef struct { const void *address; const char *name; int kind, width; } Kernel;
static Kernel kernels[MAX_KERNELS], compiled_kernel = {.kind = PLAIN};

static Kernel *kernel_at(const void *address) {
    size_t slot = (uintptr_t)address * 0x9E3779B97F4A7C15ULL >> 46;
    while (kernels[slot].address && kernels[slot].address != address) slot = (slot + 1) % MAX_KERNELS;
    return &kernels[slot];
}

static int kind_of(Kernel *kernel) {
    const char *name = kernel->name ?: "", *filled = strstr(name, "FillFunctorI");
    if (strstr(name, "vectorized_elementwise_kernel") || strstr(name, "unrolled_elementwise_kernel")) {
        kernel->width = !filled ? 0 : strchr("dl", filled[12]) ? 8 : strchr("fi", filled[12]) ? 4 : strchr("bha", filled[12]) ? 1 : 2;
        return filled ? FILL : strstr(name, "CUDAFunctorOnSelf_addIlE") ? ADD_CONSTANT : strstr(name, "CUDAFunctor_addIlE") ? ADD
               : strstr(name, "CompareFunctorIlE") ? COMPARE : ELEMENTWISE;
    }
    if (strstr(name, "native13reduce_kernel")) return strstr(name, "sum_functorIlllE") ? SUM : REDUCE;
    return strstr(name, "multi_tensor_apply") ? FOREACH : strstr(name, "spin_kernel") ? SPIN
           : strstr(name, "flash_fwd_kernel") || strstr(name, "flash_bwd_dq_dk_dv") || strstr(name, "fmha_") ? ATTENTION : PLAIN;
}

static double calculate(Op *op, double start) {
    int64_t a = *(int64_t *)op->from, b = op->from_too ? *(int64_t *)op->from_too : 1;
    if (op->kind == COMPARE) *(char *)op->to = (int[]){a >= b, a > b, a <= b, a < b}[op->value & 3];
    else *(int64_t *)op->to = a + op->value * b;
    return start + op->work.seconds;
}

static int launch(Kernel *kernel, dim3 grid, dim3 block, void **args, Stream *s) {
    int kind = kernel->kind ?: (kernel->kind = kind_of(kernel)), gpu = (s = stream_of(s))->gpu;
    double count = (double)grid.x * grid.y * grid.z, flops = 0, bytes = 32 * count * block.x * block.y * block.z;
    Op op = {.is_kernel = 1, .kind = kind};
    if (kind == ELEMENTWISE) bytes = 8.0 * *(int *)args[0];
    if (kind == FOREACH) bytes = 12 * 65536 * count;
    if (kind == ATTENTION) flops = (strstr(kernel->name, "bwd") ? 5 : 2) * count * grid.x * 128 * 128 * 64;
    if (kind == FILL) {
        op.run = fill, op.to = *(void **)args[2], op.type = kernel->width, bytes = op.bytes = op.type * *(int *)args[0];
        memcpy(&op.value, args[1], op.type);
    }
    if ((kind == ADD_CONSTANT || kind == ADD || kind == COMPARE) && *(int *)args[0] == 1) {
        void **data = args[2];
        int64_t *functor = args[1];
        op.run = calculate, op.to = data[0], op.from = data[1], op.from_too = kind == ADD_CONSTANT ? 0 : data[2];
        op.value = kind == COMPARE ? *(int *)functor : kind == ADD ? functor[0] : functor[0] * functor[1];
    }
    if (kind == SUM && ((int *)args[0])[5] == 1 && ((int *)args[0])[6] == 1) /* ReduceOp in torch's Reduce.cuh */
        op.run = calculate, op.from = ((void **)args[0])[124], op.to = ((void **)args[0])[125];
    op.work = work_of(gpu, flops, FP16 / 2, bytes);
    if (kind == SPIN) op.work.seconds = *(int64_t *)args[0] / 1.98e9, op.work.joules = 0.2 * boards[gpu].card.idle_watts * op.work.seconds;
    return enqueue(s, op), 0;
}

typedef struct { dim3 grid, block; size_t shared_bytes; Stream *stream; } Launch;
static __thread Launch pushed[8];
static __thread int pushes;

void *__cudaRegisterFatBinary(void *binary) { return binary; }
void __cudaRegisterFunction(void *binary, const void *address, char *stub, const char *name) { *kernel_at(address) = (Kernel){address, name}; }
int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t bytes, Stream *s) { return pushed[pushes++] = (Launch){grid, block, bytes, s}, 0; }
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *bytes, Stream **s) {
    Launch top = pushed[--pushes];
    return *grid = top.grid, *block = top.block, *bytes = top.shared_bytes, *s = top.stream, 0;
}
int __cudaGetKernel(Kernel **out, const void *address) { return *out = kernel_at(address), 0; }
int __cudaLaunchKernel(Kernel *kernel, dim3 grid, dim3 block, void **args, size_t bytes, Stream *s) { return launch(kernel, grid, block, args, s); }
int cudaLaunchKernel(void *address, dim3 grid, dim3 block, void **args, size_t bytes, Stream *s) { return launch(kernel_at(address), grid, block, args, s); }
int cudaLaunchKernelExC(const Launch *l, void *address, void **args) { return launch(kernel_at(address), l->grid, l->block, args, l->stream); }
int cuLaunchKernel(void *f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned bytes, Stream *s) {
    return launch(&compiled_kernel, (dim3){gx, gy, gz}, (dim3){bx, by, bz}, 0, s);
}
int cuLaunchKernelEx(const Launch *l) { return launch(&compiled_kernel, l->grid, l->block, 0, l->stream); }
int cuFuncGetAttribute(int *out, int attribute) { return *out = attribute == 0 ? 1024 : attribute == 4 ? 32 : 0, 0; } /* threads, registers */
GIVES(cudaFuncGetAttributes, struct cudaFuncAttributes, ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90}))
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2) GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cuModuleLoadData, void *, &compiled_kernel) GIVES(cuModuleLoad, void *, &compiled_kernel) GIVES(cuModuleGetFunction, void *, &compiled_kernel)
SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaRegisterVar) SUCCEEDS(__cudaInitModule)
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload)

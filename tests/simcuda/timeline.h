/* The GPUs' timelines: queued work gets a start and an end, and is added to the simulated boards. */
#include <math.h>
#include <pthread.h>

#include "board.h"

enum { MAX_GPUS = 8, QUEUE_DEPTH = 1024, RING = 4 * QUEUE_DEPTH, REAL_BYTES = 1 << 20 };

/* What all processes share. simcuda.py makes the file, and has the same layout. */
typedef struct { double compute_s, collective_s, joules; } Bin; /* joules above idle power */
typedef struct {
    double origin, bin_s, speed;
    int64_t communicators;
    pthread_mutex_t lock;
    _Alignas(128) Bin bin[MAX_GPUS][MAX_STEPS];
    double tensor_s[MAX_GPUS][MAX_STEPS];
} Shared;

typedef struct { double seconds, joules, tensor_s; } Work;
typedef struct { Work work; unsigned long long id; int is_open, is_spoilt, mode; pthread_t thread; } Graph;
typedef struct { int gpu, priority; int64_t last; Graph *graph; } Stream;
typedef struct { int gpu; int64_t op; double time; Graph *graph; } Event;

/* One entry of a stream. Its end is infinite until all that it follows is known. */
typedef struct Op {
    int64_t id, previous, also_after;
    int gpu, is_kernel, has_arrived;
    double queued, end, charged_to;
    Work work;
    double (*run)(struct Op *, double start); /* moves the data and gives the end, or infinity to be asked again */
    void *to, *owner;
    const void *from, *from_too;
    size_t bytes;
    int64_t value, kind, type;
} Op;

static Shared *shared;
static Op ring[RING];
static int64_t next_id = 1, first_open = 1;
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;

static void *map_file(const char *name, size_t bytes) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("SIMCUDA_STATE"), name);
    int fd = open(path, O_RDWR | O_CREAT, 0600);
    void *map = fd < 0 || ftruncate(fd, bytes) ? MAP_FAILED : mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (map == MAP_FAILED) perror(path), abort();
    close(fd);
    return map;
}

static void lock_boards(void) { if (pthread_mutex_lock(&shared->lock)) pthread_mutex_consistent(&shared->lock); }
static void unlock_boards(void) { pthread_mutex_unlock(&shared->lock); }

/* Bin i becomes step i + 1, and is shown one bin late, so that no reader sees its past change. */
static void charge(int gpu, double start, double end, double compute, double collective, double watts, double tensor) {
    Board *b = &boards[gpu];
    double width = shared->bin_s, from = (start - shared->origin) / width, to = (end - shared->origin) / width;
    int64_t first = from, last = to;
    if (last + 3 > MAX_STEPS) fputs("simcuda: the board is full; give a larger --bin-ms\n", stderr), abort();
    lock_boards();
    for (int64_t i = first; i <= last; i++) {
        double seconds = (fmin(to, i + 1) - fmax(from, i)) * width;
        Bin *bin = &shared->bin[gpu][i];
        bin->compute_s += compute * seconds, bin->collective_s += collective * seconds, bin->joules += watts * seconds;
        shared->tensor_s[gpu][i] += tensor * seconds;
    }
    int64_t steps = b->steps > last + 3 ? b->steps : last + 3;
    for (int64_t i = b->steps < first + 1 ? b->steps : first + 1; i < steps; i++) {
        const Bin *bin = &shared->bin[gpu][i - 1];
        const Step *before = &b->step[i - 1];
        double at = shared->origin + i * width, since = at - before->start;
        b->step[i] = (Step){at, fmin(b->card.idle_watts + bin->joules / width, b->limit_watts),
                            100 * fmin((bin->compute_s + bin->collective_s) / width, 1),
                            before->joules_before + before->watts * since, before->util_before + before->util * since,
                            100 * shared->tensor_s[gpu][i - 1] / width, before->tensor_before + before->tensor * since};
    }
    b->steps = steps;
    unlock_boards();
}

/* An H100 at 60% of its peak. The launch's own 2.5 us count as busy, and draw almost nothing. */
static const double FP32 = 40e12, TF32 = 300e12, FP16 = 600e12, MEMORY_BYTES_PER_S = 2.4e12;
static Work work_of(int gpu, double flops, double flops_per_s, double bytes) {
    const Card *card = &boards[gpu].card;
    double math_s = flops / flops_per_s, memory_s = bytes / MEMORY_BYTES_PER_S, seconds = fmax(math_s, memory_s);
    double watts = (math_s > memory_s ? 0.9 : 0.6) * card->default_limit_watts - card->idle_watts;
    return (Work){(seconds + 2.5e-6) / shared->speed, (seconds * watts + 2.5e-6 * 0.15 * card->idle_watts) / shared->speed,
                  flops_per_s > FP32 ? 0.6 * math_s / shared->speed : 0};
}

static double end_of(int64_t id) { return id > 0 && ring[id % RING].id == id ? ring[id % RING].end : 0; }

static void schedule(Op *op) {
    double start = fmax(op->queued, fmax(end_of(op->previous), end_of(op->also_after)));
    if (isinf(start)) return;
    op->end = op->run ? op->run(op, start) : start + op->work.seconds;
    if (op->is_kernel && op->end > start) charge(op->gpu, start, op->end, 1, 0, op->work.joules / op->work.seconds, op->work.tensor_s / op->work.seconds);
}

static void advance(void) {
    for (int64_t id = first_open; id < next_id; id++) {
        if (isinf(ring[id % RING].end)) schedule(&ring[id % RING]);
        if (id == first_open && !isinf(ring[id % RING].end)) first_open++;
    }
}

/* Sleeps, where the real runtime spins, since cores are scarce. SIMCUDA_SPIN=1 spins. */
static void wait_for(int64_t id) {
    static int spins = -1;
    if (spins < 0) spins = !!getenv("SIMCUDA_SPIN");
    for (;;) {
        pthread_mutex_lock(&queue_lock);
        if (isinf(end_of(id))) advance();
        double left = end_of(id) - now();
        pthread_mutex_unlock(&queue_lock);
        if (left <= 0) return;
        if (!spins && left > 100e-6) usleep(isinf(left) ? 200 : (left - 80e-6) * 1e6);
    }
}

static int has_passed(int64_t id) {
    pthread_mutex_lock(&queue_lock);
    int passed = end_of(id) <= now();
    pthread_mutex_unlock(&queue_lock);
    return passed;
}

static Graph *capture_of(const Stream *s) { return s->graph && s->graph->is_open ? s->graph : 0; }

/* Blocks while the queue is full. A stream that is being captured only adds the work to its graph. */
static int64_t enqueue(Stream *s, Op op) {
    if (capture_of(s)) {
        s->graph->work.seconds += op.work.seconds, s->graph->work.joules += op.work.joules, s->graph->work.tensor_s += op.work.tensor_s;
        return 0;
    }
    wait_for(next_id - QUEUE_DEPTH);
    pthread_mutex_lock(&queue_lock);
    op.id = next_id++, op.previous = s->last, op.gpu = s->gpu, op.queued = now(), op.end = INFINITY;
    ring[op.id % RING] = op, s->last = op.id;
    schedule(&ring[op.id % RING]);
    if (op.id == first_open && !isinf(end_of(op.id))) first_open++;
    pthread_mutex_unlock(&queue_lock);
    return op.id;
}

static int launch_work(Stream *s, Work work) { return enqueue(s, (Op){.is_kernel = 1, .work = work}), 0; }

/* Puts a program's weights on the card: stored ones through pinned buffers, which several threads
 * fill from the mapped files, and seeded ones by a kernel. */
#include <pthread.h>

#include "backend/cuda/device.h"

enum {
    SLICE_BYTES = 4 << 20,
    MOST_CARRIERS = 16,
    CODED_ROWS = 32, /* read at once */
};

/* What the carriers share. */
typedef struct upload {
    const tn_cuda_device *device;
    size_t buffer_bytes;
    pthread_mutex_t lock; /* over the rest */
    int32_t weight;       /* the next slice's */
    int32_t row;
    tine_error failure;
} upload;

typedef struct carrier {
    upload *job;
    void *buffer;
    char *room;   /* for reading rows, and for their codes and factors before they are packed */
    bool reports; /* progress, which only the caller's thread may */
    pthread_t thread;
} carrier;

typedef struct slice {
    int32_t weight;
    int32_t first_row;
    int32_t rows;
} slice;

static bool is_vector(const tn_weight *weight) {
    return weight->uses & TN_USE_VECTOR;
}

static size_t lay_out(tn_cuda_device *device) {
    tn_cuda_carver carver = {device->weight_memory, 0};
    for (int32_t i = 0; i < device->program->weight_count; i++) {
        const tn_weight *weight = &device->program->weights[i];
        const bool vector = is_vector(weight);
        /* Rows of zeros make up a whole chunk, since cuBLASLt is many times slower without. */
        device->weights[i] = vector ? tn_cuda_carve_matrix(&carver, 1, weight->rows, TN_F32)
                                    : tn_cuda_carve_matrix(&carver, tn_cuda_pitch(weight->rows),
                                                           weight->columns, weight->format);
    }
    return carver.used;
}

/* False once all are taken, or one has failed. */
static bool take_slice(slice *out, upload *job) {
    const tn_program *program = job->device->program;
    pthread_mutex_lock(&job->lock);
    while (job->weight < program->weight_count &&
           (program->weights[job->weight].part_count == 0 ||
            job->row == program->weights[job->weight].rows)) {
        job->weight++;
        job->row = 0;
    }
    const bool taken = job->weight < program->weight_count && job->failure.status == TINE_OK;
    if (taken) {
        const tn_weight *weight = &program->weights[job->weight];
        const tn_format format = job->device->weights[job->weight].format;
        const size_t fitting = job->buffer_bytes / tn_cuda_row_bytes(format, weight->columns);
        *out = (slice){job->weight, job->row, TN_MIN(fitting, (size_t)(weight->rows - job->row))};
        job->row += out->rows;
    }
    pthread_mutex_unlock(&job->lock);
    return taken;
}

static size_t room_for(const tn_weight *weight) {
    const size_t coded =
        tn_is_quantised(weight->format)
            ? weight->columns + tn_groups_in(weight->format, weight->columns) * sizeof(tn_factors)
            : 0;
    return TN_ROUND_UP(tn_weight_room(weight->columns), 16) + CODED_ROWS * coded;
}

/* Inlined for each kind of code, so that no choice is left in the loop. */
__attribute__((always_inline)) static inline void
pack_blocks(char *row, tn_codes codes, const uint8_t *given, int32_t columns) {
    for (int32_t block = 0; block < columns / TN_CODE_BLOCK; block++) {
        tn_cuda_pack_codes(row, codes, block, given + block * TN_CODE_BLOCK);
    }
}

static void pack_codes(char *row, tn_codes codes, const uint8_t *given, int32_t columns) {
#pragma GCC unroll 16
    for (int kind = 0; kind < TN_CODES_COUNT; kind++) {
        if (kind == (int)codes) {
            pack_blocks(row, (tn_codes)kind, given, columns);
        }
    }
}

static void pack_rows(const carrier *own, const tn_weight *weight, slice part) {
    const tn_format format = weight->format;
    const tn_cuda_coding coding = tn_cuda_coding_of(format, weight->columns);
    const int32_t groups = tn_groups_in(format, weight->columns);
    tn_coded coded = {(uint8_t *)own->room + TN_ROUND_UP(tn_weight_room(weight->columns), 16),
                      NULL};
    coded.factors = (tn_factors *)(coded.codes + (size_t)CODED_ROWS * weight->columns);
    for (int32_t row = 0; row < part.rows; row++) {
        const size_t index = row % CODED_ROWS;
        char *to = (char *)own->buffer + (size_t)row * coding.row_bytes;
        if (index == 0) {
            tn_weight_read_codes(coded, weight, part.first_row + row,
                                 TN_MIN(part.rows - row, CODED_ROWS), own->room);
        }
        pack_codes(to, tn_codes_of(format), coded.codes + index * weight->columns, weight->columns);
        for (int32_t group = 0; group < groups; group++) {
            tn_cuda_pack_factors(to, format, &coding, group, coded.factors[index * groups + group]);
        }
    }
}

static tine_status carry_slice(const carrier *own, slice part, tine_error *error) {
    const tn_cuda_device *device = own->job->device;
    const tn_weight *weight = &device->program->weights[part.weight];
    const tn_cuda_matrix *matrix = &device->weights[part.weight];
    const size_t row_bytes = tn_cuda_row_bytes(matrix->format, weight->columns);
    const size_t pitch =
        is_vector(weight) ? row_bytes : tn_cuda_row_bytes(matrix->format, matrix->pitch);
    char *to = (char *)matrix->data + part.first_row * pitch;
    if (tn_is_quantised(matrix->format)) {
        pack_rows(own, weight, part);
    } else {
        tn_weight_read(own->buffer, matrix->format, weight, part.first_row, part.rows, own->room);
    }
    tn_weight_release(weight, part.first_row, part.rows);
    if (pitch == row_bytes) {
        TN_CUDA_TRY(cudaMemcpyAsync(to, own->buffer, part.rows * row_bytes, cudaMemcpyHostToDevice,
                                    cudaStreamPerThread));
    } else {
        TN_CUDA_TRY(cudaMemcpy2DAsync(to, pitch, own->buffer, row_bytes, row_bytes, part.rows,
                                      cudaMemcpyHostToDevice, cudaStreamPerThread));
    }
    TN_CUDA_TRY(cudaStreamSynchronize(cudaStreamPerThread));
    const double fraction = (double)(to - device->weight_memory) / (double)device->weight_bytes;
    return own->reports ? tn_report_progress(device->listener, fraction, error) : TINE_OK;
}

static void *carry(void *state) {
    carrier *own = state;
    upload *job = own->job;
    tine_error error;
    tine_status status = tn_cuda_enter(&error);
    for (slice part; status == TINE_OK && take_slice(&part, job);) {
        status = carry_slice(own, part, &error);
    }
    pthread_mutex_lock(&job->lock);
    if (status != TINE_OK && job->failure.status == TINE_OK) {
        job->failure = error;
    }
    pthread_mutex_unlock(&job->lock);
    return NULL;
}

static tine_status upload_stored(const tn_cuda_device *device, tine_error *error) {
    upload job = {device, SLICE_BYTES, .lock = PTHREAD_MUTEX_INITIALIZER};
    size_t stored_bytes = 0;
    size_t room_bytes = 0;
    for (int32_t i = 0; i < device->program->weight_count; i++) {
        const tn_weight *weight = &device->program->weights[i];
        stored_bytes += weight->part_count > 0 ? tn_weight_bytes(weight) : 0;
        job.buffer_bytes = TN_MAX(job.buffer_bytes, tn_format_bytes(TN_F32, weight->columns));
        room_bytes = TN_MAX(room_bytes, TN_ROUND_UP(room_for(weight), 64));
    }
    if (stored_bytes == 0) {
        return TINE_OK;
    }
    const size_t count = TN_MIN(TN_DIVIDE_UP(stored_bytes, (size_t)8 * SLICE_BYTES),
                                (size_t)TN_MIN(device->threads, MOST_CARRIERS));
    char *buffers = NULL;
    TN_CUDA_TRY(cudaMallocHost((void **)&buffers, count * (job.buffer_bytes + room_bytes)));
    char *rooms = buffers + count * job.buffer_bytes;
    carrier carriers[MOST_CARRIERS] = {{&job, buffers, rooms, .reports = true}};
    size_t started = 1;
    for (; started < count; started++) { /* fewer only make it slower */
        carrier *next = &carriers[started];
        *next = (carrier){&job, buffers + started * job.buffer_bytes,
                          .room = rooms + started * room_bytes};
        if (pthread_create(&next->thread, NULL, carry, next) != 0) {
            break;
        }
    }
    carry(&carriers[0]);
    for (size_t i = 1; i < started; i++) {
        pthread_join(carriers[i].thread, NULL);
    }
    const cudaError_t freed = cudaFreeHost(buffers);
    if (job.failure.status != TINE_OK) {
        return TN_FAIL(error, job.failure.status, "%s", job.failure.message);
    }
    return tn_cuda_check(freed, "cudaFreeHost", error);
}

tine_status tn_cuda_load_weights(tn_cuda_device *device, tine_error *error) {
    const tn_program *program = device->program;
    device->weights = tn_arena_alloc(&device->arena, program->weight_count, sizeof(tn_cuda_matrix));
    if (!device->weights) {
        return TN_FAIL_MEMORY(error);
    }
    device->weight_bytes = lay_out(device);
    TN_TRY(tn_cuda_allocate(&device->weight_memory, device, device->weight_bytes, "the weights",
                            error));
    lay_out(device);
    TN_CUDA_TRY(
        cudaMemsetAsync(device->weight_memory, 0, device->weight_bytes, device->queue.stream));
    for (int32_t i = 0; i < program->weight_count; i++) {
        const tn_weight *weight = &program->weights[i];
        const bool vector = is_vector(weight);
        const tn_cuda_seed seed = {device->weights[i],
                                   vector ? 1 : weight->rows,
                                   vector ? weight->rows : weight->columns,
                                   weight->format,
                                   weight->seeded,
                                   tn_cuda_weight_coding(device, i)};
        if (weight->part_count == 0) {
            TN_CUDA_TRY(tn_cuda_launch_seed(&device->queue, &seed));
        }
    }
    TN_CUDA_TRY(cudaStreamSynchronize(device->queue.stream));
    TN_TRY(upload_stored(device, error));
    return tn_report_progress(device->listener, 1, error);
}

tn_format tn_cuda_matrix_format(const tn_program *program) {
    for (int32_t i = 0; i < program->weight_count; i++) {
        if (program->weights[i].uses & TN_USE_MATRIX) {
            return tn_cuda_blas_format(program->weights[i].format);
        }
    }
    return TN_BF16;
}

tn_cuda_coding tn_cuda_weight_coding(const tn_cuda_device *device, int32_t weight) {
    const tn_cuda_matrix *matrix = &device->weights[weight];
    const tn_codes codes = tn_codes_of(matrix->format);
    tn_cuda_coding coding = tn_cuda_coding_of(matrix->format, matrix->pitch);
    for (int i = 0; tn_has_code_table(matrix->format) && i < 16; i++) {
        const uint32_t value = tn_bf16_from_float(tn_code_table(codes)[i]);
        coding.table[i / 4] |= (value & 0xff) << i % 4 * 8;
        coding.table[4 + i / 4] |= value >> 8 << i % 4 * 8;
    }
    return coding;
}

const float *tn_cuda_vector(const tn_cuda_device *device, int32_t weight) {
    return weight == TN_NONE ? NULL : device->weights[weight].data;
}

tn_cuda_norm tn_cuda_norm_of(const tn_cuda_device *device, const tn_norm *norm) {
    return (tn_cuda_norm){
        .kind = norm->kind,
        .epsilon = norm->epsilon,
        .weight = tn_cuda_vector(device, norm->kind != TN_NORM_NONE ? norm->weight : TN_NONE),
        .bias = tn_cuda_vector(device, norm->kind == TN_NORM_LAYER ? norm->bias : TN_NONE),
    };
}

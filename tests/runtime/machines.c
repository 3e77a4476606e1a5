/* The card that stands in for a real one. */
#include "runtime/machines.h"

#include "backend/engine.h"
#include "support/unit.h"

enum {
    PITCH_UNIT = 8,
    POISON = 0xff, /* NaN in either format */
};

typedef struct card {
    struct card *next;
    void *device;
    const tn_program *program;
    tn_arena arena;
    tn_port *ports; /* by value */
    size_t rows;
} card;

static card *cards; /* those that are prepared */

static card **find(const void *device) {
    card **link = &cards;
    while (*link && (*link)->device != device) {
        link = &(*link)->next;
    }
    return link;
}

static void poison(const card *own, int32_t value) {
    const tn_port port = own->ports[value];
    memset(port.data, POISON, own->rows * tn_format_bytes(port.format, port.pitch));
}

static tine_status prepare(void *device, const tn_program *program, const tn_limits *limits,
                           size_t scratch_bytes, tine_error *error) {
    card *own = calloc(1, sizeof *own);
    require(own);
    *own = (card){cards, device, program, .rows = limits->tokens};
    cards = own;
    own->ports = tn_arena_alloc(&own->arena, program->value_count, sizeof *own->ports);
    for (int32_t i = 0; i < program->value_count; i++) {
        const int32_t pitch = TN_ROUND_UP(program->values[i].width, PITCH_UNIT);
        own->ports[i] = (tn_port){tn_arena_alloc(&own->arena, own->rows * pitch, sizeof(float)),
                                  pitch, program->values[i].precise ? TN_F32 : TN_BF16};
        poison(own, i);
    }
    return tn_cpu_backend.prepare(device, program, limits, scratch_bytes, error);
}

static void close_card(void *device) {
    card **link = find(device);
    card *own = *link;
    if (own) {
        *link = own->next;
        tn_arena_free(&own->arena);
        free(own);
    }
    tn_cpu_backend.close(device);
}

static tn_port port_of(void *device, int32_t value) {
    const card *own = *find(device);
    require(own);
    return own->ports[value];
}

static size_t rows_of(const card *own, int32_t value, const tn_step *step) {
    return own->program->values[value].per_output ? step->output_count : step->token_count;
}

static void take(const card *own, int32_t value, const tn_step *step) {
    const tn_port from = own->ports[value];
    const tn_port to = tn_cpu_backend.port(own->device, value);
    for (size_t i = 0; i < rows_of(own, value, step) * from.pitch; i++) {
        const float number = from.format == TN_F32 ? ((float *)from.data)[i]
                                                   : tn_float_from_bf16(((uint16_t *)from.data)[i]);
        if (i % from.pitch < (size_t)to.pitch) {
            ((float *)to.data)[i / from.pitch * to.pitch + i % from.pitch] = number;
        } else {
            require(number == 0);
        }
    }
    poison(own, value);
}

static void give(const card *own, int32_t value, const tn_step *step) {
    const tn_port from = tn_cpu_backend.port(own->device, value);
    const tn_port to = own->ports[value];
    for (size_t i = 0; i < rows_of(own, value, step) * from.pitch; i++) {
        const size_t place = i / from.pitch * to.pitch + i % from.pitch;
        if (to.format == TN_F32) {
            ((float *)to.data)[place] = ((float *)from.data)[i];
        } else {
            ((uint16_t *)to.data)[place] = tn_bf16_from_float(((float *)from.data)[i]);
        }
    }
}

static tine_status run_segment(void *device, const tn_plan *plan, const tn_step *step,
                               int32_t index, tine_error *error) {
    const card *own = *find(device);
    require(own);
    const tn_segment *segment = &own->program->segments[index];
    for (int32_t i = 0; i < segment->takes.count; i++) {
        take(own, segment->takes.values[i], step);
    }
    TN_TRY(tn_cpu_backend.run_segment(device, plan, step, index, error));
    for (int32_t i = 0; i < segment->gives.count; i++) {
        give(own, segment->gives.values[i], step);
    }
    return TINE_OK;
}

tn_machine machine_for(tine_device device) {
    static tn_backend stand_in;
    if (device == TINE_DEVICE_CUDA) {
        return (tn_machine){tn_backend_for(device), .host = &tn_cpu_backend};
    }
    stand_in = *tn_backend_for(device);
    stand_in.name = "card";
    if (device == TINE_DEVICE_CPU) {
        stand_in.prepare = prepare;
        stand_in.close = close_card;
        stand_in.port = port_of;
        stand_in.run_segment = run_segment;
    }
    return (tn_machine){&stand_in, .host = tn_backend_for(device)};
}

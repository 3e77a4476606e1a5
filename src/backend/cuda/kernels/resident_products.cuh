/* The resident kernel's products: the warp that fetches their weights, and those that multiply. */
#ifndef TN_CUDA_RESIDENT_PRODUCTS_CUH
#define TN_CUDA_RESIDENT_PRODUCTS_CUH

#include "backend/cuda/kernels/resident.cuh"

/* ---- Fetching ---- */

TN_DEVICE void route(const Product &product) {
    const tn_cuda_router &router = product.router;
    const int lane = threadIdx.x % WARP;
    for (int first = 4 * lane; first < router.routed; first += 4 * WARP) {
        *(float4 *)(desk().scores + first) = receive(product.scores, first, true);
    }
    __syncwarp();
    const auto scores = [&](int expert) { return desk().scores[expert]; };
    const Route own = router.routed <= 4 * WARP
                          ? pick_among<4>(router, scores)
                          : pick_among<TN_RESIDENT_SCORES / WARP>(router, scores);
    desk().routes[lane] = {own.expert, scaled_weight(router, own)};
    __syncwarp();
    if (lane == 0) {
        desk().routed.arrive();
    }
}

TN_DEVICE void fetch_product(Filler &filler, const tn_cuda_resident &job, const Product &product) {
    const Share share(product);
    const uint32_t row_bytes = product.linear.coding.row_bytes;
    const int runs = product.runs;
    const int flying = product.flying_stages;
    const int cuts = product.cuts;
    const char *weight = (const char *)product.linear.weight.data;
    const int lane = threadIdx.x % WARP;
    const uint32_t own_start = lane < runs && share.outputs > 0 ? share.start_of(product, lane) : 0;
    filler.expect(job.ring_bytes, PIECE_ROWS * row_bytes, share.outputs * runs * row_bytes);
    for (int first = 0; first < share.outputs; first += PIECE_ROWS) {
        const uint32_t bytes = min(PIECE_ROWS, share.outputs - first) * row_bytes;
        for (int run = 0; run < runs; run++) {
            const size_t row = __shfl_sync(ALL_LANES, own_start, run) + first;
            const uint32_t offset = filler.claim(desk().ring, job.ring_bytes, flying, bytes, cuts);
            if (lane == 0) {
                copy_bulk(desk().stages(job) + offset, weight + row * row_bytes, bytes,
                          filler.last_gate(desk().ring));
            }
        }
    }
}

/* Memory would idle until the router has begun, so a later weight goes to the L2 cache meanwhile,
 * no faster than memory gives it. */
TN_DEVICE void fill_time(const Product &later, int router_end) {
    constexpr uint32_t BYTES = 8 << 10;
    constexpr uint32_t CYCLES = 500;
    const Share share(later);
    const char *from = row_of(later.linear, share.first);
    const uint32_t bytes =
        later.routing == TN_UNROUTED ? share.outputs * later.linear.coding.row_bytes : 0;
    for (uint32_t done = 0; done < bytes && !desk().has_begun(router_end); done += BYTES) {
        if (threadIdx.x % WARP == 0) {
            prefetch_to_l2(from + done, min(BYTES, bytes - done));
        }
        pause(CYCLES);
    }
}

/* It runs as far ahead as the ring has room, and waits for nothing else but routes. */
TN_PHASE void fetch_products() {
    const tn_cuda_resident &job = desk().job;
    Agenda &agenda = desk().fetching;
    Filler filler;
    agenda.start(job);
    for (int index = 0; index < job.product_count; index++) {
        const Product &product = agenda[index];
        agenda.fetch(job, index + Agenda::AHEAD);
        if (blockIdx.x % 16 == 0 && threadIdx.x % WARP == 0) {
            if (product.linear.norm.weight) {
                prefetch_to_l2(product.linear.norm.weight, product.in * sizeof(float));
            }
            prefetch_to_l2(job.products + min(index + 2 * Agenda::AHEAD, job.product_count - 1),
                           sizeof product);
        }
        if (product.routing == TN_SPREADS) {
            if (index + 2 < job.product_count) {
                wait_for_copy_groups<1>();
                __syncwarp();
                fill_time(agenda[index + 2], index);
            }
            desk().await_begun(index);
            route(product);
        }
        fetch_product(filler, job, product);
        agenda.await_next();
    }
}

/* ---- Multiplying ---- */

TN_DEVICE int multiplier() {
    return threadIdx.x - ATTENDERS;
}

TN_DEVICE void meet_multipliers() {
    meet<MULTIPLIERS>(1);
}

/* Makes the operand of the input, and returns the sum of this thread's squares. Its padding keeps
 * earlier numbers, which meet only zeros. */
template <int BATCH, bool NORMS>
TN_DEVICE float take_input(uint2 *operand, const Product &product) {
    const int width = product.in;
    const int padding = product.padding;
    const float gain = product.gain;
    float squares = 0;
#pragma unroll 1
    for (int first = 4 * multiplier(); first < width; first += 4 * BATCH * MULTIPLIERS) {
        const auto column = [&](int i) { return first + 4 * i * MULTIPLIERS; };
        const auto wanted = [&](int i) { return column(i) < width; };
        float4 factors[BATCH];
#pragma unroll
        for (int i = 0; NORMS && i < BATCH; i++) {
            const uint4 bits = load_streaming(product.linear.norm.weight + column(i), wanted(i));
            factors[i] = *(const float4 *)&bits;
        }
        float4 numbers[BATCH];
        receive(numbers, product.input, column, wanted);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            float4 x = numbers[i];
            int place = column(i);
            if (NORMS) {
                squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
                x = {x.x * factors[i].x, x.y * factors[i].y, x.z * factors[i].z,
                     x.w * factors[i].w};
            } else if (padding > 0) {
                place += quotient(place, product.per_route_columns) * padding;
            }
            if (wanted(i)) {
                operand[(unsigned)place / 4] = {pack_bf16(gain * x.x, gain * x.y),
                                                pack_bf16(gain * x.z, gain * x.w)};
            }
        }
    }
    return squares;
}

/* A thread asks for all its numbers at once, and spends no instructions on more than it has. */
TN_DEVICE void make_operand(uint2 *operand, float *warp_squares, const Product &product) {
    const int batch = TN_DIVIDE_UP(product.in, 4 * MULTIPLIERS);
    if (product.patient) { /* with every thread asking, they would be in the way of the work */
        receive(product.input, 4 * multiplier(),
                multiplier() % WARP == 0 && 4 * multiplier() < product.in);
        __syncwarp();
    }
    if (product.linear.norm.weight) {
        const float squares =
            warp_reduce<Sum>(batch == 1   ? take_input<1, true>(operand, product)
                             : batch == 2 ? take_input<2, true>(operand, product)
                             : batch == 3 ? take_input<3, true>(operand, product)
                                          : take_input<5, true>(operand, product));
        if (multiplier() % WARP == 0) {
            warp_squares[multiplier() / WARP] = squares;
        }
    } else if (batch <= 3) {
        take_input<3, false>(operand, product);
    } else if (batch <= 5) {
        take_input<5, false>(operand, product);
    } else if (batch <= 7) {
        take_input<7, false>(operand, product);
    } else {
        take_input<13, false>(operand, product);
    }
}

/* Warps take the stages' cuts in turn. Leaves the sums as [outputs, runs, cuts]. */
template <typename Reader>
TN_PHASE void multiply() {
    const int number = own_index();
    const tn_cuda_resident &job = desk().job;
    const Product &product = desk().multiplying[number];
    const Share share(product);
    const uint32_t first_stage = desk().first_stages[number % 2];
    const tn_cuda_linear &linear = product.linear;
    const char *stages = desk().stages(job);
    const uint4 *operand = (const uint4 *)desk().operand(job);
    float *sums = (float *)desk().sums(job);
    const int slabs = product.slabs;
    const uint32_t cuts = product.cuts;
    const uint32_t runs = product.runs;
    const bool joins = product.routing == TN_JOINS;
    const uint32_t places = runs * cuts;
    with_staged_dot<Reader>(linear, [&](auto dot) {
#pragma unroll 1
        for (uint32_t index = multiplier() / WARP; index < share.groups() * places;
             index += MULTIPLYING_WARPS) {
            const uint32_t stage = index * product.per_cuts >> TN_RECIPROCAL_BITS;
            const uint32_t group = stage * product.per_runs >> TN_RECIPROCAL_BITS;
            const uint32_t route = joins ? stage - group * runs : 0;
            const uint32_t row =
                min(threadIdx.x % WARP / 4, share.outputs - 1 - group * PIECE_ROWS);
            const int first = (index - stage * cuts) * product.cut_slabs;
            const float weight = joins ? desk().routes[route].weight : 1;
            StagedRow staged = {stages + row * linear.coding.row_bytes,
                                operand + route * slabs * (Piece<Reader>::COLUMNS / CHUNK), first,
                                min(first + product.cut_slabs, slabs)};
            staged.start += desk().ring.await(first_stage + stage);
            const float sum = dot(staged);
            if (threadIdx.x % WARP == 4 * row + row % 2) {
                sums[(group * (PIECE_ROWS - 1) + row) * places + index] = sum * weight;
            }
            desk().ring.release(first_stage + stage);
        }
    });
}

/* Two lanes finish an output, from the last warp back, as the first ones have most pieces. */
TN_DEVICE int finisher() {
    return (MULTIPLYING_WARPS - 1 - multiplier() / WARP) * WARP + multiplier() % WARP;
}

TN_DEVICE Addends load_biases(const Product &product, const Share &share) {
    const int output = finisher() / 2;
    Addends addends = {};
    if (!product.linear.bias || output >= share.outputs) {
        return addends;
    }
    const auto bias = [&](int run) {
        return __ldg(product.linear.bias + share.start_of(product, run) + output);
    };
    if (product.routing == TN_JOINS) {
#pragma unroll 4
        for (int route = 0; route < product.runs; route++) {
            addends.bias += desk().routes[route].weight * bias(route);
        }
        return addends;
    }
    return {bias(0), product.linear.gated ? bias(1) : 0};
}

/* All that finishing needs but the sums, gathered while other warps are still making those. */
struct Finishing {
    tn_cuda_linear linear;
    tn_cuda_mail mail;
    const float *sums; /* the lane's: those of the gate or the up, or half of the output's */
    int count;
    int word; /* or -1 */
    float per_columns;
    bool adds;

    __device__ Finishing(const tn_cuda_resident &job, const Product &product, const Share &share)
        : linear(product.linear), mail(product.output), per_columns(product.per_route_columns),
          adds(product.adds) {
        const unsigned all = product.runs * product.cuts;
        const int output = finisher() / 2;
        const int first = finisher() % 2 * (all / 2);
        sums = (const float *)desk().sums(job) + output * all + first;
        count = output >= share.outputs ? 0 : finisher() % 2 ? all - first : all / 2;
        word = output < share.outputs && finisher() % 2 == 0
                   ? share.route * linear.out + share.first + output
                   : -1;
    }

    __device__ float result(const float *warp_squares, Addends addends) const {
        float squares = 0;
#pragma unroll
        for (int warp = 0; warp < MULTIPLYING_WARPS; warp++) {
            squares += warp_squares[warp];
        }
        const float scale =
            linear.norm.weight ? rsqrtf(squares * per_columns + linear.norm.epsilon) : 1;
        constexpr int BATCH = 4;
        float own = 0;
#pragma unroll 1
        for (int first = 0; first < count; first += BATCH) {
#pragma unroll
            for (int i = first; i < first + BATCH; i++) {
                own += i < count ? sums[i] : 0;
            }
        }
        own *= scale;
        const float other = __shfl_xor_sync(ALL_LANES, own, 1);
        const auto with = [&](tn_activation activation) {
            return finish(linear, activation, linear.gated ? own : own + other, other, addends);
        };
        return linear.activation == TN_ACTIVATION_NONE   ? with(TN_ACTIVATION_NONE)
               : linear.activation == TN_ACTIVATION_SILU ? with(TN_ACTIVATION_SILU)
                                                         : with(linear.activation);
    }
};

/* Every product that adds to the stream shares it out alike, so each number of that stays with one
 * block, whole. */
TN_PHASE void start_products() {
    static_assert(2 * TN_RESIDENT_BLOCK_OUTPUTS <= MULTIPLIERS);
    const tn_cuda_resident &job = desk().job;
    const int each = job.stream_width / gridDim.x;
    const int first = blockIdx.x * each + min(blockIdx.x, job.stream_width % gridDim.x);
    if (multiplier() < TN_RESIDENT_BLOCK_OUTPUTS) {
        desk().addends[multiplier()].residual =
            job.stream[min(first + multiplier(), job.stream_width - 1)];
    }
    for (int i = multiplier(); i < job.room.operand / (int)sizeof(uint4); i += MULTIPLIERS) {
        ((uint4 *)desk().operand(job))[i] = {};
    }
    if (finisher() < WARP) {
        desk().first_stages[0] = 0;
        desk().multiplying.start(job);
    }
    meet_multipliers();
}

/* Returns the weight's format. */
TN_PHASE tn_format begin_product() {
    const int index = take_next_index();
    const tn_cuda_resident &job = desk().job;
    const Product &product = desk().multiplying[index];
    const Share share(product);
    const bool spreads = product.routing == TN_SPREADS;
    Addends biases = spreads ? Addends{} : load_biases(product, share);
    if (share.outputs > 0) {
        make_operand((uint2 *)desk().operand(job), desk().warp_squares[index % 2], product);
    }
    meet_multipliers();
    if (finisher() < WARP) {
        *(volatile int *)&desk().begun = index + 1;
        desk().first_stages[(index + 1) % 2] =
            desk().first_stages[index % 2] + share.groups() * product.runs;
        desk().multiplying.fetch(job, index + Agenda::AHEAD);
    }
    if (spreads) {
        desk().routed.await(product.routings_before);
        biases = load_biases(product, share);
    }
    if (finisher() % 2 == 0) {
        desk().addends[finisher() / 2].bias = biases.bias;
        desk().addends[finisher() / 2].up_bias = biases.up_bias;
    }
    return product.linear.weight.format;
}

/* False after the last. */
TN_PHASE bool end_product() {
    const int index = own_index();
    const bool more = index + 1 < desk().job.product_count;
    const Product &product = desk().multiplying[index];
    const Share share(product);
    if (finisher() / WARP * (WARP / 2) >= share.outputs && finisher() >= WARP) {
        meet_multipliers();
        return more;
    }
    const Finishing finishing(desk().job, product, share);
    Addends &kept = desk().addends[finisher() / 2];
    const Addends addends =
        finisher() % 2 ? Addends{}
                       : Addends{kept.bias, kept.up_bias, finishing.adds ? kept.residual : 0};
    Agenda::await_next();
    meet_multipliers();
    const float result = finishing.result(desk().warp_squares[index % 2], addends);
    if (finishing.word >= 0) {
        post(finishing.mail, finishing.word, result);
        if (finishing.adds) {
            kept.residual = result;
        }
        if (finishing.linear.output.data) {
            ((float *)finishing.linear.output.data)[finishing.word] = result;
        }
    }
    return more;
}

TN_DEVICE void run_products() {
    start_products();
    do {
        const auto with = [](auto reader) { multiply<decltype(reader)>(); };
        const tn_format format = begin_product();
        if (format == TN_BF16) {
            with(Bf16{});
        } else if (format == TN_F16) {
            with(F16{});
        } else {
            with_coded_reader(format, with);
        }
    } while (end_product());
}

#endif

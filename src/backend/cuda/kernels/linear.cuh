/* What comes before and after the product in every kernel of the linear op. */
#ifndef TN_CUDA_LINEAR_CUH
#define TN_CUDA_LINEAR_CUH

#include "backend/cuda/kernels/formats.cuh"
#include "backend/cuda/kernels/together.cuh"

/* The row of the input and the residual that an output row comes from. */
TN_DEVICE int source_row(const tn_cuda_linear &linear, int row) {
    if (!linear.gathers) {
        return row;
    }
    return row < linear.step.header->output_count ? linear.step.outputs[row].row : 0;
}

/* A whole block norms one row, each thread the chunks from its own number on, a block apart.
 * `load(chunk)` gives the input, and `store(chunk, floats)` takes the result, padded with zeros. */
template <typename Load, typename Store>
TN_DEVICE void norm_row(const tn_cuda_norm &norm, const Floats *weight, int width, Load load,
                        Store store) {
    const auto for_each_chunk = [&](float mean, auto use) {
#pragma unroll 1
        for (int chunk = threadIdx.x; chunk * CHUNK < width; chunk += blockDim.x) {
            Floats x = load(chunk);
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                x.at[i] = chunk * CHUNK + i < width ? x.at[i] - mean : 0;
            }
            use(chunk, x);
        }
    };
    const auto average = [&](float mean, bool squares) {
        float sum = 0;
        for_each_chunk(mean, [&](int, const Floats &x) {
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                sum += squares ? x.at[i] * x.at[i] : x.at[i];
            }
        });
        return __fdividef(block_reduce<Sum>(sum, 0.0f), (float)width);
    };
    if (norm.kind == TN_NORM_NONE) {
        for_each_chunk(0, store);
        return;
    }
    const float mean = norm.kind == TN_NORM_LAYER ? average(0, false) : 0;
    const float scale = rsqrtf(average(mean, true) + norm.epsilon);
    for_each_chunk(mean, [&](int chunk, Floats x) {
        const Floats factors = weight[chunk];
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            x.at[i] *= scale * factors.at[i];
        }
        if (norm.bias) {
            const Floats bias = ((const Floats *)norm.bias)[chunk];
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                x.at[i] += bias.at[i];
            }
        }
        store(chunk, x);
    });
}

TN_DEVICE float times_sigmoid(float x, float argument) {
    return __fdividef(x, 1 + __expf(-argument));
}

TN_DEVICE float activate(tn_activation activation, float limit, float x) {
    switch (activation) {
    case TN_ACTIVATION_SILU:
        return times_sigmoid(x, x);
    case TN_ACTIVATION_GELU:
        return 0.5f * x * (1 + erff(x * (float)M_SQRT1_2));
    case TN_ACTIVATION_GELU_TANH: /* (1 + tanh(u)) / 2 is sigmoid(2u) */
        return times_sigmoid(x, (float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715f * x * x * x));
    case TN_ACTIVATION_RELU:
        return x < 0 ? 0 : x;
    case TN_ACTIVATION_SIGMOID:
        return times_sigmoid(1, x);
    case TN_ACTIVATION_SOFT_CAP:
        return limit * fast_tanh(__fdividef(x, limit));
    case TN_ACTIVATION_CLAMPED_SILU:
        x = x > limit ? limit : x;
        return times_sigmoid(x, 1.702f * x);
    default:
        return x;
    }
}

/* All that one output needs besides its products. */
struct Addends {
    float bias;
    float up_bias;
    float residual;
};

TN_DEVICE float finish(const tn_cuda_linear &linear, tn_activation activation, float product,
                       float up, Addends addends) {
    const float active = activate(activation, linear.limit, product + addends.bias);
    up += addends.up_bias;
    if (activation == TN_ACTIVATION_CLAMPED_SILU) {
        up = fminf(fmaxf(up, -linear.limit), linear.limit) + 1;
    }
    return addends.residual + (linear.gated ? active * up : active);
}

TN_DEVICE Floats finish_numbers(const tn_cuda_linear &linear, Floats y, const Floats &up,
                                const Floats &bias, const Floats &up_bias, const Floats &residual) {
    const auto apply = [&](tn_activation activation) {
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            y.at[i] = finish(linear, activation, y.at[i], up.at[i],
                             {bias.at[i], up_bias.at[i], residual.at[i]});
        }
    };
    /* The common cases are spared a choice for each element. */
    if (linear.activation == TN_ACTIVATION_NONE) {
        apply(TN_ACTIVATION_NONE);
    } else if (linear.activation == TN_ACTIVATION_SILU) {
        apply(TN_ACTIVATION_SILU);
    } else if (linear.activation == TN_ACTIVATION_GELU_TANH) {
        apply(TN_ACTIVATION_GELU_TANH);
    } else if (linear.activation == TN_ACTIVATION_CLAMPED_SILU) {
        apply(TN_ACTIVATION_CLAMPED_SILU);
    } else {
        apply(linear.activation);
    }
    return y;
}

/* Makes and stores a chunk of the output. */
TN_DEVICE void finish_chunk(const tn_cuda_linear &linear, int row, int chunk, const Floats &y,
                            const Floats &up) {
    const Floats residual =
        linear.residual.data ? *F32::at(linear.residual, source_row(linear, row), chunk) : Floats{};
    const Floats bias = linear.bias ? ((const Floats *)linear.bias)[chunk] : Floats{};
    Floats up_bias = {};
    if (linear.bias && linear.gated) {
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            up_bias.at[i] = linear.bias[linear.out + min(chunk * CHUNK + i, linear.out - 1)];
        }
    }
    store_chunk(linear.output, row, chunk, finish_numbers(linear, y, up, bias, up_bias, residual));
}

/* A block's weight rows are those of its outputs in turn, with each up row after its gate row. */
TN_DEVICE int weight_row(const tn_cuda_linear &linear, int first_output, int block_row) {
    return first_output + (block_row >> linear.gated) + (block_row & linear.gated) * linear.out;
}

/* A thread for each chunk of a row, as far as a block goes. */
static inline tn_cuda_grid row_grid(int rows, int width) {
    return {{rows}, TN_MIN(TN_DIVIDE_UP(width, CHUNK * WARP) * WARP, 512), 0};
}

#endif

/* The rotary types. Frequencies are worked out in float32, as the models were trained: at position
 * 100,000 their last bit is worth a hundredth of a radian. */
#include "models/rotary.h"

#include <math.h>

#define MOST_FACTOR 1e6

typedef struct rotary_source {
    tn_loader *loader;
    tn_fields parameters;
    double theta;
    double part; /* of a head that turns */
    int32_t original_context;
} rotary_source;

static float period(const rotary_source *source, const tn_rotary *rotary, int32_t pair) {
    return powf((float)source->theta, (float)(2 * pair) / (float)rotary->size);
}

static double read_factor(const rotary_source *source, double fallback) {
    return tn_field_real(&source->parameters, "factor", fallback, 1 / MOST_FACTOR, MOST_FACTOR);
}

static double stretch(const rotary_source *source) {
    return (double)source->loader->context / source->original_context;
}

static void scale_linear(tn_rotary *rotary, const rotary_source *source) {
    const float factor = (float)read_factor(source, TN_REQUIRED);
    for (int32_t pair = 0; pair < rotary->size / 2; pair++) {
        rotary->frequencies[0][pair] /= factor;
    }
}

/* The pairs span the whole head, but only the first part of them turn. */
static void scale_proportional(tn_rotary *rotary, const rotary_source *source) {
    const float factor = (float)read_factor(source, 1);
    const int32_t turning = (int32_t)(source->part * rotary->size / 2);
    for (int32_t pair = 0; pair < rotary->size / 2; pair++) {
        rotary->frequencies[0][pair] = pair < turning ? rotary->frequencies[0][pair] / factor : 0;
    }
}

/* Pairs that turn few times within the original context are slowed; those that turn often are not;
 * and those between are blended. */
static void scale_llama3(tn_rotary *rotary, const rotary_source *source) {
    const tn_fields *parameters = &source->parameters;
    const float factor = (float)read_factor(source, TN_REQUIRED);
    const float low = (float)tn_field_real(parameters, "low_freq_factor", TN_REQUIRED, 1e-6, 1e6);
    const float high = (float)tn_field_real(parameters, "high_freq_factor", TN_REQUIRED, low, 1e6);
    for (int32_t pair = 0; pair < rotary->size / 2; pair++) {
        float *frequency = &rotary->frequencies[0][pair];
        const float turns = (float)source->original_context / ((float)(2 * M_PI) / *frequency);
        if (turns <= low) {
            *frequency /= factor;
        } else if (turns < high) {
            const float kept = (turns - low) / (high - low);
            *frequency = (1 - kept) * *frequency / factor + kept * *frequency;
        }
    }
}

static double yarn_magnitude(double factor, double weight) {
    return factor > 1 ? 1 + 0.1 * weight * log(factor) : 1;
}

/* The pair that turns as often within the original context as the field says. */
static double pair_with_turns(const rotary_source *source, int32_t size, const char *key,
                              double fallback) {
    double turns = tn_field_real(&source->parameters, key, 0, 0, 1e6);
    turns = turns > 0 ? turns : fallback;
    return size * log(source->original_context / (turns * 2 * M_PI)) / (2 * log(source->theta));
}

static void scale_yarn(tn_rotary *rotary, const rotary_source *source) {
    const tn_fields *parameters = &source->parameters;
    const double factor = read_factor(source, stretch(source));
    const double weight = tn_field_real(parameters, "mscale", 0, 0, 100);
    const double shared_weight = tn_field_real(parameters, "mscale_all_dim", 0, 0, 100);
    const double magnitude =
        weight > 0 && shared_weight > 0
            ? yarn_magnitude(factor, weight) / yarn_magnitude(factor, shared_weight)
            : yarn_magnitude(factor, 1);
    rotary->scale = (float)tn_field_real(parameters, "attention_factor", magnitude, 0, 100);

    double first = pair_with_turns(source, rotary->size, "beta_fast", 32);
    double last = pair_with_turns(source, rotary->size, "beta_slow", 1);
    if (tn_field_boolean(parameters, "truncate", true)) {
        first = floor(first);
        last = ceil(last);
    }
    first = fmax(first, 0);
    last = fmin(last, rotary->size - 1);
    const float span = first == last ? 0.001f : (float)(last - first);
    for (int32_t pair = 0; pair < rotary->size / 2; pair++) {
        const float kept = 1 - fminf(fmaxf(((float)pair - (float)first) / span, 0), 1);
        const float slowed = 1 / ((float)factor * period(source, rotary, pair));
        rotary->frequencies[0][pair] = slowed * (1 - kept) + rotary->frequencies[0][pair] * kept;
    }
    /* Model cards have users add YaRN to a config and leave max_position_embeddings as it was. */
    if (tn_field_is_set(parameters, "original_max_position_embeddings")) {
        const double reach = fmin(factor * source->original_context, TN_MAX_CONTEXT);
        source->loader->context = TN_MAX(source->loader->context, (int32_t)reach);
    }
}

static void scale_longrope(tn_rotary *rotary, const rotary_source *source) {
    static const char *const keys[] = {"short_factor", "long_factor"};
    const tn_fields *parameters = &source->parameters;
    const int32_t pairs = rotary->size / 2;
    for (int table = 0; table < 2; table++) {
        const tn_json *factors = tn_field_array(parameters, keys[table], TN_JSON_REAL);
        bool valid = factors && factors->count == (uint32_t)pairs;
        for (int32_t pair = 0; valid && pair < pairs; pair++) {
            double factor = 0;
            tn_json_number(&factor, &factors->items[pair]);
            valid = factor >= 1 / MOST_FACTOR && factor <= MOST_FACTOR;
            rotary->frequencies[table][pair] = 1 / ((float)factor * period(source, rotary, pair));
        }
        if (!valid) {
            tn_field_fail(parameters, TINE_BAD_FILE, keys[table], "must be %d positive numbers",
                          pairs);
        }
    }
    const double factor = read_factor(source, stretch(source));
    const double magnitude = factor > 1 ? sqrt(1 + log(factor) / log(source->original_context)) : 1;
    rotary->scale = (float)tn_field_real(parameters, "attention_factor", magnitude, 0, 100);
    int32_t *rotary_switch = &source->loader->builder.program.rotary_switch;
    if (*rotary_switch != 0 && *rotary_switch != source->original_context) {
        tn_field_fail(parameters, TINE_UNSUPPORTED, "original_max_position_embeddings",
                      "differs between layer types");
    }
    *rotary_switch = source->original_context;
}

/* Pair i is slowed by factor ^ (((i + 1) / pairs) ^ mixed_b), at every length. With no mixed_b the
 * power is 1, and is worked out by way of theta. */
static void scale_ntk(tn_rotary *rotary, rotary_source source) {
    const double factor = fmax(read_factor(&source, TN_REQUIRED), 1);
    const bool mixed = tn_field_is_set(&source.parameters, "mixed_b");
    const double power = tn_field_real(&source.parameters, "mixed_b", 1, 0, 100);
    const int32_t pairs = rotary->size / 2;
    source.theta *= mixed ? 1 : factor;
    for (int32_t pair = 0; pair < pairs; pair++) {
        const double share = pow((mixed ? pair + 1.0 : 1.0) / pairs, power);
        rotary->frequencies[0][pair] =
            1 / period(&source, rotary, pair) / (float)pow(factor, share);
    }
}

/* A field of the rotary parameters, which older configs keep beside them instead. */
static double inner_or_outer(const rotary_source *source, const char *key, const char *outer_key,
                             double fallback, double lowest, double highest) {
    const double outer =
        tn_field_real(&source->loader->config, outer_key, fallback, lowest, highest);
    return tn_field_real(&source->parameters, key, outer, lowest, highest);
}

static tn_fields stated_parameters(const tn_fields *config, bool is_local) {
    const tn_fields scaling = tn_field_object(config, "rope_scaling");
    const tn_fields parameters = tn_field_object(config, "rope_parameters");
    if (!scaling.object || scaling.object->count == 0 || (is_local && parameters.object)) {
        return parameters;
    }
    if (parameters.object && !tn_field_is_set(config, "rope_theta") &&
        !tn_field_is_set(&scaling, "rope_theta")) {
        /* transformers would drop rope_parameters, and its theta with it. */
        tn_field_fail(config, TINE_BAD_FILE, "rope_scaling",
                      "hides rope_parameters and its rope_theta; move its fields into that");
    }
    return scaling;
}

static tn_fields find_parameters(tn_loader *loader, const tn_rotary_request *request) {
    tn_fields parameters = stated_parameters(&loader->config, request->is_local);
    if (!parameters.object && request->usual_parameters && !tn_builder_failed(&loader->builder)) {
        (void)tn_json_parse(&parameters.object, &loader->checkpoint->arena,
                            tn_str_of(request->usual_parameters), parameters.failure);
    }
    bool by_layer_type = false;
    for (uint32_t i = 0; parameters.object && i < parameters.object->count; i++) {
        by_layer_type = by_layer_type || parameters.object->items[i].kind == TN_JSON_OBJECT;
    }
    if (!by_layer_type) {
        parameters.object = request->is_local ? NULL : parameters.object;
        return parameters;
    }
    const char *layer_type = tn_layer_type_name(request->layer_type);
    if (!tn_field_is_set(&parameters, layer_type)) {
        tn_field_fail(&parameters, TINE_BAD_FILE, layer_type, "is missing");
    }
    return tn_field_object(&parameters, layer_type);
}

static void apply_type(tn_rotary *rotary, const rotary_source *source, const char *key,
                       const char *name) {
    static const struct {
        const char *name;
        void (*scale)(tn_rotary *rotary, const rotary_source *source);
    } types[] = {
        {"linear", scale_linear},
        {"llama3", scale_llama3},
        {"yarn", scale_yarn},
        {"longrope", scale_longrope},
        {"proportional", scale_proportional},
    };
    const tn_fields *parameters = &source->parameters;
    bool known = strcmp(name, "default") == 0;
    for (size_t i = 0; i < TN_COUNT(types); i++) {
        if (strcmp(name, types[i].name) == 0) {
            types[i].scale(rotary, source);
            known = true;
        }
    }
    if (!known) {
        tn_field_fail(parameters, TINE_UNSUPPORTED, key,
                      "\"%.100s\" is not a supported rotary type; those are default, linear, "
                      "llama3, yarn, longrope and proportional",
                      name);
    }
    if (strcmp(name, "longrope") != 0) {
        memcpy(rotary->frequencies[1], rotary->frequencies[0], sizeof rotary->frequencies[0]);
    }
}

int32_t tn_read_rotary(tn_loader *loader, tn_rotary_request request) {
    const tn_fields *config = &loader->config;
    rotary_source source = {.loader = loader};
    source.parameters = find_parameters(loader, &request);
    const char *theta_key = request.is_local ? "rope_local_base_freq" : "rope_theta";
    source.theta =
        inner_or_outer(&source, "rope_theta", request.theta_key ? request.theta_key : theta_key,
                       request.theta != 0 ? request.theta : 10000, 1.001, 1e15);
    /* Here the outer field wins, as it does in transformers. */
    const char *original = "original_max_position_embeddings";
    const int32_t inner =
        tn_field_integer(&source.parameters, original, loader->context, 2, TN_MAX_CONTEXT);
    source.original_context = tn_field_integer(
        config, original, request.original_context ? request.original_context : inner, 2,
        TN_MAX_CONTEXT);
    const char *type_key = tn_field_spelling(&source.parameters, "type", "rope_type");
    const char *type = tn_field_string(&source.parameters, type_key, "default");
    if (request.old_longrope_names && (strcmp(type, "su") == 0 || strcmp(type, "yarn") == 0)) {
        type = "longrope";
    }
    const char *part_key = "partial_rotary_factor";
    source.part =
        inner_or_outer(&source, part_key, part_key, request.part != 0 ? request.part : 1, 0, 1);
    const double part = strcmp(type, "proportional") == 0 ? 1 : source.part;
    tn_rotary rotary = {.size = (int32_t)(request.head_size * part), .scale = 1};
    if (rotary.size == 0 || rotary.size % 2 != 0 || (part != 1 && request.part == 0)) {
        tn_field_fail(config, TINE_UNSUPPORTED, part_key,
                      "is %g, which this family cannot apply to heads of size %d", part,
                      request.head_size);
    }
    if (tn_builder_failed(&loader->builder)) {
        return TN_NONE;
    }
    for (int32_t pair = 0; pair < rotary.size / 2; pair++) {
        rotary.frequencies[0][pair] = 1 / period(&source, &rotary, pair);
    }
    if (request.has_ntk && strcmp(type, "ntk") == 0) {
        scale_ntk(&rotary, source);
        type = "default";
    }
    apply_type(&rotary, &source, type_key, type);
    return tn_build_rotary(&loader->builder, &rotary);
}
